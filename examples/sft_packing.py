"""SFT with packing, on samples with and without images. See docs/sft.md.

By default it trains a tiny random Qwen3-VL, offline and in seconds on a CPU.
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

import rope_patch
from rope_patch.testing import tiny_model, tiny_processor

SIZES = {"red": (160, 96), "green": (64, 64), "blue": (96, 128), "gold": (32, 64)}


def sample(question, answer, image=None):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "image": image}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a checkpoint, such as Qwen/Qwen3-VL-2B-Instruct")
    options = parser.parse_args(arguments)

    if options.model:
        model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
        processor = AutoProcessor.from_pretrained(options.model)
    else:
        model, processor = tiny_model("qwen3_vl"), tiny_processor("qwen3_vl")
    rows = [sample("Which colour?", colour, Image.new("RGB", size, colour)) for colour, size in SIZES.items()]
    rows += [sample(f"What is {number} + 1?", str(number + 1)) for number in range(8)]
    dataset = Dataset.from_list(rows)

    rope_patch.apply()
    config = SFTConfig(
        tempfile.mkdtemp(),
        packing=True,
        max_length=192,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(model=model, processing_class=processor, args=config, train_dataset=dataset)
    # The check stops the run if a packed sample scores differently than it does alone.
    trainer.add_callback(rope_patch.RopePatchCallback(check=True))
    print(f"{len(dataset)} samples in {len(trainer.train_dataset)} packs")
    trainer.train()


if __name__ == "__main__":
    main()
