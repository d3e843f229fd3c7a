"""Extend a model's context with YaRN, train it and save it. See docs/long-context.md.

By default it extends a tiny random Qwen3 from 64 to 256 tokens, offline and in seconds on a CPU.
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import rope_patch
from rope_patch.testing import tiny_model, tiny_processor


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a checkpoint, such as Qwen/Qwen3-0.6B")
    parser.add_argument("--length", type=int, default=256, help="the new context length, in tokens")
    parser.add_argument("--output", help="where to save the model; a temporary folder by default")
    options = parser.parse_args(arguments)
    length, folder = options.length, options.output or tempfile.mkdtemp()

    rope_patch.apply()
    if options.model:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    else:
        model, tokenizer = tiny_model("qwen3", max_position_embeddings=64), tiny_processor("qwen3")
    dataset = Dataset.from_dict({"text": [" ".join(map(str, range(start, start + length))) for start in (0, 500)]})

    rope_patch.apply(model, max_seq_length=length, scaling="yarn")
    config = SFTConfig(
        folder,
        max_length=length,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(model=model, processing_class=tokenizer, args=config, train_dataset=dataset)
    trainer.train()
    trainer.save_model()
    print(f"Saved to {folder} with {model.config.rope_scaling}")
    return model


if __name__ == "__main__":
    main()
