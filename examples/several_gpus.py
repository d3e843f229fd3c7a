"""Vision SFT on several ranks, where some micro-batches have no image. See docs/several-gpus.md.

    torchrun --nproc-per-node 2 -m rope_patch run examples/several_gpus.py

This is an ordinary TRL script: it takes only its tiny random model from rope_patch, and `run` applies the patches.
Without GPUs, the ranks run on the CPU.
"""

import tempfile

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from rope_patch.testing import tiny_image, tiny_model, tiny_processor


def sample(number):
    """One sample in four has an image."""
    messages = [{"role": "user", "content": "Which sample?"}, {"role": "assistant", "content": str(number)}]
    return {"messages": messages, "image": None if number % 4 else tiny_image("qwen3_vl", 2, 3, seed=number)}


def main():
    config = SFTConfig(
        tempfile.mkdtemp(),
        per_device_train_batch_size=1,
        num_train_epochs=1,
        ddp_find_unused_parameters=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        model=tiny_model("qwen3_vl"),
        processing_class=tiny_processor("qwen3_vl"),
        args=config,
        train_dataset=Dataset.from_list([sample(number) for number in range(8)]),
    )
    trainer.train()
    if trainer.is_world_process_zero():
        print(f"{config.world_size} ranks took {trainer.state.global_step} steps")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
