"""LoRA steps on packed and plain text, at Qwen3-0.6B's shape under sdpa."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import hub, models
from benchmarks.harness import Contender, Results, patched, wall_times

BOUNDARY_PATCHES = ["packing", "varlen_packing", "varlen_padding"]


def step(model: Any, rows: int, length: int, **inputs: torch.Tensor) -> Callable[[], None]:
    """Logits are kept for one token, so that the vocabulary does not hide the layers."""
    ids = torch.randint(1000, (rows, length), device="cuda")
    return lambda: model(input_ids=ids, logits_to_keep=1, **inputs).logits.float().mean().backward()


def packed(model: Any, samples: int, length: int = 1024) -> Callable[[], None]:
    return step(model, 1, samples * length, position_ids=torch.arange(length, device="cuda").repeat(samples)[None])


def main() -> None:
    results, model = Results("packing"), models.with_lora(hub.bind(models.build(models.qwen3_small())))
    run = packed(model, 16)
    results.add("packed, 16 x 1,024", wall_times({"stock": Contender(run), "rope_patch": Contender(run, patched)}, 3))
    for samples in (8, 32):
        results.add(
            f"packed, {samples} x 1,024", wall_times({"rope_patch": Contender(packed(model, samples), patched)}, 2)
        )
    ones = torch.ones(4, 2048, dtype=torch.long, device="cuda")
    plain = step(model, 4, 2048, attention_mask=ones, position_ids=ones.cumsum(1) - 1)
    contenders = {
        "rope_patch, kernels only": Contender(plain, partial(patched, skip=BOUNDARY_PATCHES)),
        "rope_patch": Contender(plain, patched),
    }
    results.add("neither, 4 x 2,048, with a mask and position ids", wall_times(contenders, 21))


if __name__ == "__main__":
    main()
