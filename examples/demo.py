"""Fine-tunes a small Llama with TRL and LoRA twice, on stock and with rope_patch, and prints the two side by side."""

import argparse
import statistics
import tempfile
import time

import datasets
import peft
import torch
import transformers
import trl

import rope_patch

ON_GPU = torch.cuda.is_available()
BF16 = ON_GPU and torch.cuda.is_bf16_supported(including_emulation=False)


def times_tables():
    def chat(number):
        answer = " ".join(f"{number} times {n} is {number * n}." for n in range(1, 61 if ON_GPU else 5))
        question = f"Recite the {number} times table."
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}

    return datasets.Dataset.from_list([chat(number) for number in range(2, 66)])


class StepClock(transformers.TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *args, **kwargs):
        self.start = time.perf_counter()

    def on_step_end(self, *args, **kwargs):
        if ON_GPU:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.start)


def fine_tune(checkpoint, steps):
    """An ordinary script that knows nothing of rope_patch. Returns each step's loss and duration."""
    transformers.set_seed(0)
    clock = StepClock()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.bfloat16 if BF16 else torch.float32
    )
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.SFTTrainer(
            model=model,
            processing_class=transformers.AutoTokenizer.from_pretrained(checkpoint),
            train_dataset=times_tables(),
            peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[clock],
            args=trl.SFTConfig(
                folder, max_steps=steps, per_device_train_batch_size=8 if ON_GPU else 2, learning_rate=1e-3, bf16=BF16,
                use_cpu=not ON_GPU, logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True,
            ),
        )  # fmt: skip
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row], clock.seconds[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12 if ON_GPU else 5)
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, since the first step is not timed")
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print(f"Fine-tuning {arguments.model} on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}: stock ...")
    stock_losses, stock_seconds = fine_tune(arguments.model, arguments.steps)
    print("... and after rope_patch.apply()")
    rope_patch.apply()
    losses, seconds = fine_tune(arguments.model, arguments.steps)

    print(f"\n{'':<14}{'stock':>10}{'patched':>10}")
    for step, (theirs, ours) in enumerate(zip(stock_losses, losses, strict=True), 1):
        print(f"{f'loss, step {step}':<14}{theirs:>10.4f}{ours:>10.4f}")
    print(f"{'ms a step':<14}{1e3 * statistics.median(stock_seconds):>10.0f}{1e3 * statistics.median(seconds):>10.0f}")
    if not ON_GPU:
        print("The kernels need a GPU, so here both runs do the same work.")
    print(f"\n{rope_patch.status()}")


if __name__ == "__main__":
    main()
