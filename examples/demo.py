"""Three things on a small Llama: stock's losses, the tokens that are saved, and a silent fault found and repaired."""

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


def preferences():
    def pair(number):
        question = {"role": "user", "content": f"What is {number} times 7?"}
        answers = {"chosen": f"{number} times 7 is {7 * number}.", "rejected": "Many, " * (number % 4) + "I think."}
        answers = {name: [{"role": "assistant", "content": text}] for name, text in answers.items()}
        return {"prompt": [{"role": "system", "content": RULES}, question], **answers}

    return datasets.Dataset.from_list([pair(number) for number in range(2, 34)])


def load(checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(checkpoint)


def fine_tune(checkpoint, steps, *callbacks):
    """An ordinary DPO script with LoRA. Returns each step's log."""
    transformers.set_seed(0)
    model, tokenizer = load(checkpoint)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = trl.DPOTrainer(
            model=model,
            processing_class=tokenizer,
            train_dataset=preferences(),
            peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=list(callbacks),
            args=trl.DPOConfig(
                folder, max_steps=steps, per_device_train_batch_size=2, learning_rate=2e-4, bf16=False,
                use_cpu=not ON_GPU, logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True,
            ),
        )  # fmt: skip
        trainer.train()
    return [log for log in trainer.state.log_history if "loss" in log]


def packed(tokenizer, *texts):
    """One row, whose position ids begin again with each sample."""
    samples = [torch.tensor(tokenizer(text)["input_ids"]) for text in texts]
    positions = [torch.arange(len(sample)) for sample in samples]
    return {"input_ids": torch.cat(samples)[None], "position_ids": torch.cat(positions)[None]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("rope_patch").setLevel(logging.ERROR)

    print(f"1. Where stock is right, you get its numbers. DPO on {arguments.model}:", flush=True)
    stock = fine_tune(arguments.model, arguments.steps)
    rope_patch.apply()
    patched = fine_tune(arguments.model, arguments.steps, rope_patch.RopePatchCallback())
    print(f"  {'':<14}{'stock':>10}{'patched':>10}")
    for step, (theirs, ours) in enumerate(zip(stock, patched, strict=True), 1):
        print(f"  {f'loss, step {step}':<14}{theirs['loss']:>10.4f}{ours['loss']:>10.4f}")

    saved = sum(log["rope_patch/tokens_saved"] for log in patched) / len(patched)
    print(f"\n2. The patched run left out {saved:.0%} of the tokens: each prompt's second copy, and the padding.")

    print("\n3. A silent fault: two samples packed into one row. Does each score as it does alone?")
    model, tokenizer = load(arguments.model)
    batch = packed(tokenizer, "The secret word is marmalade.", "The secret word is not known to me.")
    print(rope_patch.check(model, batch))


if __name__ == "__main__":
    main()
