"""SFT with one row for each assistant turn, and each conversation's history computed once. See docs/sft.md.

By default it trains a tiny random Qwen3, offline and in seconds on a CPU.
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import rope_patch
from rope_patch.testing import tiny_model, tiny_processor


def conversation(start, turns=4):
    messages = []
    for number in range(start, start + turns):
        messages.append({"role": "user", "content": f"What follows {number}?"})
        messages.append({"role": "assistant", "content": f"It is {number + 1}."})
    return {"messages": messages}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a checkpoint, such as Qwen/Qwen3-0.6B")
    options = parser.parse_args(arguments)

    if options.model:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    else:
        model, tokenizer = tiny_model("qwen3"), tiny_processor("qwen3")
    dataset = Dataset.from_list([conversation(start) for start in (1, 20, 300)])

    rope_patch.apply()
    rows = rope_patch.expand_turns(dataset)
    config = SFTConfig(
        tempfile.mkdtemp(),
        per_device_train_batch_size=1,
        max_length=None,
        num_train_epochs=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(model=model, processing_class=tokenizer, args=config, train_dataset=rows)
    trainer.train()
    print(f"{len(dataset)} conversations became {len(rows)} rows, and took {trainer.state.global_step} steps")


if __name__ == "__main__":
    main()
