"""DPO and GRPO on a small Llama, with and without rope_patch, and a silent bug that `check` finds."""

import argparse
import contextlib
import io
import logging
import tempfile

import datasets
import peft
import torch
import transformers
import trl

import rope_patch

ON_GPU = torch.cuda.is_available()
RULES = "You are a patient teacher of arithmetic. Answer in one sentence, and give the result in digits."


def prompt(number):
    return [{"role": "system", "content": RULES}, {"role": "user", "content": f"What is {number} times 7?"}]


def load(checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(checkpoint)


def train(trainer_class, config_class, checkpoint, rows, settings, **arguments):
    """An ordinary TRL run with LoRA. Returns each step's log."""
    transformers.set_seed(0)
    model, tokenizer = load(checkpoint)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = config_class(
            folder, learning_rate=2e-4, bf16=False, use_cpu=not ON_GPU, logging_steps=1, save_strategy="no",
            report_to=[], disable_tqdm=True, **settings,
        )  # fmt: skip
        trainer = trainer_class(
            model=model,
            processing_class=tokenizer,
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[rope_patch.RopePatchCallback()] if rope_patch.status().applied else [],
            **arguments,
        )
        trainer.train()
    return [log for log in trainer.state.log_history if "loss" in log]


def dpo(checkpoint, steps):
    def pair(number):
        answers = {"chosen": f"{number} times 7 is {7 * number}.", "rejected": "Many, " * (number % 4) + "I think."}
        answers = {name: [{"role": "assistant", "content": text}] for name, text in answers.items()}
        return {"prompt": prompt(number), **answers}

    settings = {"max_steps": steps, "per_device_train_batch_size": 2}
    return train(trl.DPOTrainer, trl.DPOConfig, checkpoint, [pair(number) for number in range(2, 34)], settings)


def grpo(checkpoint):
    """One step with four completions of one prompt. Returns the completions and the step's log."""
    sampled = []

    def is_right(completions, **_):
        sampled.extend(completion[0]["content"] for completion in completions)
        return [float("42" in completion[0]["content"]) for completion in completions]

    settings = {"max_steps": 1, "num_generations": 4, "max_completion_length": 10}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    logs = train(trl.GRPOTrainer, trl.GRPOConfig, checkpoint, [{"prompt": prompt(6)}], settings, reward_funcs=is_right)
    return sampled, logs[0]


def unpatched_and_patched(run, *arguments):
    rope_patch.revert()
    unpatched = run(*arguments)
    rope_patch.apply()
    return unpatched, run(*arguments)


def packed(tokenizer, *texts):
    """One row, whose position ids begin again with each sample."""
    samples = [torch.tensor(tokenizer(text)["input_ids"]) for text in texts]
    positions = [torch.arange(len(sample)) for sample in samples]
    return {"input_ids": torch.cat(samples)[None], "position_ids": torch.cat(positions)[None]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("rope_patch").setLevel(logging.ERROR)

    print(f"1. DPO on {arguments.model} gets the same losses from fewer tokens.", flush=True)
    unpatched, patched = unpatched_and_patched(dpo, arguments.model, arguments.steps)
    print(f"  {'':<14}{'unpatched':>10}{'patched':>10}")
    for step, (before, after) in enumerate(zip(unpatched, patched, strict=True), 1):
        print(f"  {f'loss, step {step}':<14}{before['loss']:>10.4f}{after['loss']:>10.4f}")
    saved = sum(log["rope_patch/tokens_saved"] for log in patched) / len(patched)
    print(f"  The patched run left out {saved:.0%} of the tokens: each prompt's second copy, and the padding.")

    print('\n2. GRPO samples four answers to "What is 6 times 7?", and processes the prompt once.', flush=True)
    (unpatched, _), (patched, log) = unpatched_and_patched(grpo, arguments.model)
    for before, after in zip(unpatched, patched, strict=True):
        print(f"  {after!r:<52} {'same as unpatched' if after == before else f'unpatched: {before!r}'}")
    print(f"  Log-probs in sampling and in training differ by {log['rope_patch/logprob_gap']:.1e} on average.")
    if not ON_GPU:
        print("  On an NVIDIA GPU, longer answers would also be decoded by replaying a CUDA graph.")

    print("\n3. A silent bug: two samples are packed into one row. Does each score as it does alone?")
    model, tokenizer = load(arguments.model)
    batch = packed(tokenizer, "The secret word is marmalade.", "The secret word is not known to me.")
    print(rope_patch.check(model, batch))


if __name__ == "__main__":
    main()
