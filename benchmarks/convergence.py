"""200 steps of a real trainer in bf16 from random weights: unpatched with eager and with sdpa, and patched.

The text is Python's own language reference, one byte to a token. All weights are trained, the q and k norms too.
"""

import argparse
import copy
import gc
import itertools
from contextlib import nullcontext
from pydoc_data.topics import topics
from typing import Any

import datasets
import torch
import transformers
import trl
from PIL import Image

from benchmarks import models, training
from benchmarks.harness import Results, patched
from rope_patch.testing import tiny_processor

STEPS, BATCH = 200, 8
SHAPES = {
    "llama": ("SmolLM2-135M", models.smollm2),
    "qwen3": ("Qwen3-0.6B, 8 layers", lambda: models.qwen3_small(8)),
    "qwen3_vl": ("Qwen3-VL-2B, 4 + 4 layers", lambda: models.qwen3_vl(4, 4)),
    "dpo": ("DPO, Qwen3-VL-2B, 3 + 4 layers", lambda: models.qwen3_vl(3, 4, vocab_size=512)),
    "grpo": ("GRPO, Qwen3-VL-2B, 3 + 4 layers", lambda: models.qwen3_vl(3, 4, vocab_size=512)),
}
RUNS = {
    "unpatched, eager": ("eager", nullcontext),
    "unpatched, sdpa": ("sdpa", nullcontext),
    "rope_patch": ("sdpa", patched),
}
COLOURS = ("red", "green", "blue", "yellow", "white")


def dataset(kind: str) -> Any:
    text, rows = " ".join(" ".join(topics.values()).split()), []
    for index, length in zip(range(STEPS * BATCH), itertools.cycle(range(160, 260, 7))):
        passage, colour = text[index * 200 :][:length], COLOURS[index % 5]
        prompt, answer = [{"role": "user", "content": "Colour?"}], f"{colour}. {passage}"
        image = {"image": Image.new("RGB", (64 + 32 * (index % 4), 64 + 32 * (index % 3)), colour)}
        # A third of the pairs are the wrong way round, so that the loss does not just fall to zero.
        pair = [[{"role": "assistant", "content": text}] for text in (answer, answer[: length // 2].upper())]
        forms = {
            "qwen3_vl": {"messages": prompt + pair[0], **image},
            "dpo": {"prompt": prompt, "chosen": pair[index % 3 == 0], "rejected": pair[index % 3 != 0], **image},
            "grpo": {"prompt": prompt, **image},
        }
        rows.append(forms.get(kind, {"text": passage}))
    return datasets.Dataset.from_list(rows)


def lower_case(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(64 <= token < 90 for token in ids) / max(len(ids), 1) for ids in completion_ids]


def write_in_turn(model: Any, processor: Any) -> None:
    """A stand-in for sampling, in which one rounding would send two runs apart. Each run gets the same completions."""
    generator, tokenizer = torch.Generator().manual_seed(0), processor.tokenizer

    def write(input_ids: torch.Tensor, **_: Any) -> torch.Tensor:
        written = torch.randint(32, 96, (len(input_ids), 32), generator=generator)
        ends, columns = torch.randint(4, 32, (len(input_ids), 1), generator=generator), torch.arange(32)
        written = written.masked_fill(columns == ends, tokenizer.eos_token_id).masked_fill(
            columns > ends, tokenizer.pad_token_id
        )
        return torch.cat([input_ids, written.to(input_ids.device)], 1)

    model.generate = write


class MemoryLog(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.held_gib: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.held_gib.append(torch.cuda.memory_allocated() / 2**30)


def train(kind: str, attention: str, data: Any) -> dict[str, Any]:
    config, memory = SHAPES[kind][1](), MemoryLog()
    # With prompts padded on the right, unpatched GRPO fails.
    processor = tiny_processor(config.model_type, "left" if kind == "grpo" else "right")
    config = training.with_tiny_processors_ids(config) if config.model_type == "qwen3_vl" else config
    transformers.set_seed(0)
    model = models.build(config, torch.float32, attn_implementation=attention)
    settings = {
        **training.SETTINGS, "max_steps": STEPS, "per_device_train_batch_size": BATCH, "learning_rate": 1e-4,
        "warmup_steps": 20, "activation_checkpointing": False, "logging_strategy": "steps", "logging_steps": 1,
    }  # fmt: skip
    common = {"train_dataset": data, "processing_class": processor, "callbacks": [memory]}
    if kind == "dpo":
        trainer = trl.DPOTrainer(
            model, copy.deepcopy(model), trl.DPOConfig(**{**settings, "learning_rate": 1e-6}), **common
        )
    elif kind == "grpo":
        write_in_turn(model, processor)
        settings.update(learning_rate=1e-5, per_device_train_batch_size=BATCH // 2, gradient_accumulation_steps=2)
        # This loss, unlike the default one, is not zero whatever the weights.
        arguments = trl.GRPOConfig(**settings, num_generations=4, max_completion_length=32, loss_type="cispo")
        trainer = trl.GRPOTrainer(model, lower_case, arguments, **common)
    else:
        trainer = trl.SFTTrainer(model, trl.SFTConfig(**settings), **common)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    # The most held between steps, over the first and the last quarter of the run.
    early, late = max(memory.held_gib[: STEPS // 4]), max(memory.held_gib[-STEPS // 4 :])
    return {"loss": losses, "early_gib": early, "late_gib": late}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    for family in parser.parse_args().only:
        data, runs = dataset(family), {}
        for name, (attention, setting) in RUNS.items():
            with setting():
                runs[name] = train(family, attention, data)
            gc.collect()
        Results(f"convergence_{family}", digits=6).add(SHAPES[family][0], runs)


if __name__ == "__main__":
    main()
