"""Whole LoRA steps and generation on random weights of real shapes, in bf16."""

from functools import partial
from typing import Any

import torch

from benchmarks import hub, models
from benchmarks.harness import Results, wall_times

SHAPES = {"Qwen3-0.6B": models.qwen3_small(), "Qwen3-8B, 12 layers": models.qwen3_large(12)}


def train_step(model: Any, ids: torch.Tensor) -> None:
    model(input_ids=ids, labels=ids).loss.backward()


def main() -> None:
    results, ids = Results("steps"), torch.randint(1000, (4, 2048), device="cuda")
    for title, shape in SHAPES.items():
        model = models.with_lora(hub.bind(models.build(shape)))
        runs = {f"{title}, LoRA step, 4 x 2,048": partial(train_step, model, ids)}
        if title == "Qwen3-0.6B":
            options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "use_cache": True}
            runs[f"{title}, generate 16 tokens"] = partial(model.generate, input_ids=ids[:, :64], **options)
        for work, run in runs.items():
            results.add(work, wall_times(hub.with_and_without(model, run), 3))
        del model, runs, run


if __name__ == "__main__":
    main()
