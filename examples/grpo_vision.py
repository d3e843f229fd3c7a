"""GRPO on a vision model, which is rewarded for answering in digits. See docs/grpo.md.

By default it trains a tiny random Qwen3-VL, offline and in seconds on a CPU.
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForImageTextToText, AutoProcessor, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

import rope_patch
from rope_patch.testing import tiny_image, tiny_model, tiny_processor

# Each question, and the height and width of its image in tokens.
QUESTIONS = {
    "How many?": (4, 5),
    "How many bars are red?": (3, 3),
    "Which year?": (2, 6),
    "What is the top value?": (5, 4),
}


def share_of_digits(completions, **_):
    texts = [completion[0]["content"] for completion in completions]
    return [sum(character in "0123456789" for character in text) / max(len(text), 1) for text in texts]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a checkpoint, such as Qwen/Qwen3-VL-2B-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--unpatched", action="store_true", help="show the error that this run has without rope_patch")
    options = parser.parse_args(arguments)

    if options.model:
        model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
        processor = AutoProcessor.from_pretrained(options.model)
    else:
        model, processor = tiny_model("qwen3_vl"), tiny_processor("qwen3_vl", padding_side="right")
    dataset = Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": question}], "image": tiny_image("qwen3_vl", *shape)}
            for question, shape in QUESTIONS.items()
        ]
    )

    if not options.unpatched:
        rope_patch.apply()
    config = GRPOConfig(
        tempfile.mkdtemp(),
        num_generations=4,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        max_completion_length=8,
        max_steps=options.steps,
        learning_rate=1e-5 if options.model else 1e-2,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        model=model,
        processing_class=processor,
        args=config,
        train_dataset=dataset,
        reward_funcs=share_of_digits,
        callbacks=[] if options.unpatched else [rope_patch.RopePatchCallback()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()

    logs = [log for log in trainer.state.log_history if "reward" in log]
    print("Reward by step:", " ".join(f"{log['reward']:.2f}" for log in logs))
    print("Last step:", {name: value for name, value in logs[-1].items() if name.startswith("rope_patch/")})
    return logs


if __name__ == "__main__":
    main()
