"""Packed rows with images, each split across two GPUs by DeepSpeed's Ulysses. Needs `pip install deepspeed`.

    accelerate launch --config_file examples/sequence_parallel.yaml examples/sequence_parallel.py

It trains a tiny random Qwen3-VL on made-up data. Put your own model, processor and dataset in their place.
"""

import tempfile

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import rope_patch
from rope_patch.testing import tiny_image, tiny_model, tiny_processor

FAMILY = "qwen3_vl"
ROW_LENGTH = 256


def make_dataset():
    messages = [{"role": "user", "content": "What is this?"}, {"role": "assistant", "content": "Noise."}]
    images = [tiny_image(FAMILY, 1 + seed % 4, 2 + seed % 3, seed) for seed in range(48)]
    return Dataset.from_list([{"messages": messages, "images": [image]} for image in images])


def main():
    rope_patch.apply()
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            packing=True,
            max_length=ROW_LENGTH,
            # Ulysses needs rows whose length the sp_size divides. Any multiple of the sp_size will do here.
            pad_to_multiple_of=ROW_LENGTH,
            per_device_train_batch_size=1,
            num_train_epochs=1,
            learning_rate=3e-3,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        # The sp_size must divide the number of attention heads too.
        model = tiny_model(FAMILY, num_attention_heads=4, num_key_value_heads=2)
        trainer = SFTTrainer(model, settings, train_dataset=make_dataset(), processing_class=tiny_processor(FAMILY))
        trainer.train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


if __name__ == "__main__":
    main()
