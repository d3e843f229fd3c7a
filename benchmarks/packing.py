"""LoRA steps on packed and plain text, under sdpa."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks import hub, models
from benchmarks.harness import Contender, Results, patched, wall_times


def step(model: Any, rows: int, length: int, **inputs: torch.Tensor) -> Callable[[], None]:
    """Logits are kept for one token, so that the vocabulary does not hide the layers."""
    ids = torch.randint(1000, (rows, length), device="cuda")
    return lambda: model(input_ids=ids, logits_to_keep=1, **inputs).logits.float().mean().backward()


def packed(model: Any, samples: int, length: int = 1024) -> Callable[[], None]:
    return step(model, 1, samples * length, position_ids=torch.arange(length, device="cuda").repeat(samples)[None])


def main() -> None:
    results, model = Results("packing"), models.with_lora(hub.bind(models.build(models.qwen3_small())))

    def add(work: str, run: Callable[[], None], rounds: int = 3) -> None:
        results.add(work, wall_times({"unpatched": Contender(run), "rope_patch": Contender(run, patched)}, rounds))

    add("Qwen3-0.6B, packed, 16 x 1,024", packed(model, 16))
    ones = torch.ones(4, 2048, dtype=torch.long, device="cuda")
    plain = step(model, 4, 2048, attention_mask=ones, position_ids=ones.cumsum(1) - 1)
    add("Qwen3-0.6B, plain rows with a mask and position ids, 4 x 2,048", plain, 5)
    model = models.with_lora(models.build(models.qwen3_5(8)))
    add("Qwen3.5-0.8B, 8 layers, packed, 16 x 512", packed(model, 16, 512))
    add("Qwen3.5-0.8B, 8 layers, plain rows, 16 x 512", step(model, 16, 512), 5)


if __name__ == "__main__":
    main()
