"""Vision GRPO on a tiny Qwen3-VL whose tokenizer pads on the right: stock's error, then the patched run.

The model is random, and is rewarded for writing digits. It runs offline, in seconds on a CPU.
"""

import tempfile

import torch
from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

import rope_patch
from rope_patch.testing import tiny_image, tiny_model, tiny_processor

FAMILY = "qwen3_vl"
QUESTIONS = {
    "How many?": (4, 5),
    "How many bars are red?": (3, 3),
    "Which year?": (2, 6),
    "What is the top value?": (5, 4),
}


def share_of_digits(completions, **_):
    texts = [completion[0]["content"] for completion in completions]
    return [sum(character in "0123456789" for character in text) / max(len(text), 1) for text in texts]


def train(steps):
    """Return the mean reward of each step."""
    rows = [
        {"prompt": [{"role": "user", "content": question}], "image": tiny_image(FAMILY, *shape)}
        for question, shape in QUESTIONS.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(
            folder,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            num_generations=4,
            max_completion_length=8,
            max_steps=steps,
            learning_rate=1e-2,
            logging_steps=1,
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model=tiny_model(FAMILY),
            processing_class=tiny_processor(FAMILY, padding_side="right"),
            args=args,
            train_dataset=Dataset.from_list(rows),
            reward_funcs=share_of_digits,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [log["reward"] for log in trainer.state.log_history if "reward" in log]


def main(steps=10):
    print("Vision GRPO, stock:")
    try:
        train(steps=1)
        print("  no error with these releases of transformers and TRL")
    except (RuntimeError, ValueError) as error:
        print(f"  {type(error).__name__}: {error}")

    print("Vision GRPO, after rope_patch.apply():", flush=True)
    rope_patch.apply()
    rewards = train(steps)
    print("  reward by step:", " ".join(f"{reward:.2f}" for reward in rewards))
    print("  repaired:", ", ".join(f"{kind} x{count}" for kind, count in rope_patch.status().repairs.items()))
    return rewards


if __name__ == "__main__":
    main()
