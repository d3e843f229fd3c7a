"""For tuning the thresholds between attention backends: the plugin's choice, beside each backend when forced."""

import argparse
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks import hub, models, packing
from benchmarks.harness import Results, patched, wall_ms
from rope_patch._integrations.transformers.vision import tower
from rope_patch.ops import _varlen

LAYERS, ROUNDS, LEAST_SECONDS = 8, 2, 0.3
# Frames and pixels a side, for each image or video.
PICTURES = {
    **{f"{count} of {side:,} px": [(1, side)] * count
       for count, side in ((64, 256), (16, 512), (8, 768), (4, 896), (4, 1024), (1, 1024), (2, 2048), (2, 3072))},
    "1 of 2,048 px among 14 of 256": [(1, 256)] * 7 + [(1, 2048)] + [(1, 256)] * 7,
    "a video, 32 frames of 448 px": [(32, 448)],
}  # fmt: skip
PACKED = ((128, 128), (16, 1024), (4, 4096), (2, 8192))
# Rows, their length, and the most padding in a row.
PADDED = (
    (32, 512, 0.5),
    (16, 1024, 0.5),
    (8, 2048, 0.02),
    (8, 2048, 0.5),
    (4, 4096, 0.5),
    (2, 8192, 0.02),
    (2, 8192, 0.5),
)


def race(run: Callable[[], object], **ways: Callable[[], Any]) -> dict[str, float]:
    """The best milliseconds of each. The calls are short, and a busy host moves a median more than a backend does."""
    times = defaultdict(list)

    def take_turns(settings: dict[str, Callable[[], Any]]) -> None:
        turns, until = 0, time.perf_counter() + LEAST_SECONDS * len(settings)
        while (turns := turns + 1) <= 2 or time.perf_counter() < until:
            for name, setting in settings.items():
                with setting():
                    times[name].append(wall_ms(run))

    for _ in range(ROUNDS):
        take_turns({"unpatched": contextlib.nullcontext})
        with patched():
            take_turns({"rope_patch": contextlib.nullcontext, **ways})
    return {name: min(values) for name, values in times.items()}


def forced(owner: Any, name: str, value: Any) -> Callable[[], Any]:
    return partial(mock.patch.object, owner, name, value)


def through(visual: Any, pictures: list[tuple[int, int]]) -> Callable[[], object]:
    patch = visual.config.patch_size
    grids = torch.tensor([[frames, *[side // (2 * patch) * 2] * 2] for frames, side in pictures], device="cuda")
    pixels = torch.randn(int(grids.prod(1).sum()), 6 * patch**2, dtype=torch.bfloat16, device="cuda")
    return torch.no_grad()(lambda: visual(pixels, grids))


def padded(model: Any, rows: int, length: int, most_padding: float) -> Callable[[], None]:
    """Prompts padded on the left and completions on the right, as in GRPO."""
    columns = torch.arange(length, device="cuda")
    padding = torch.linspace(0, most_padding * length, rows, device="cuda")[:, None]
    mask = (columns >= padding / 4) & (columns < length - padding * 3 / 4)
    return packing.step(model, rows, length, attention_mask=mask.long())


def towers() -> None:
    results, large = Results("tower_backends"), models.qwen3_vl(1, LAYERS)
    large.vision_config.update({"hidden_size": 1152, "intermediate_size": 4304})
    for name, config in (("heads of 64", models.qwen3_vl(1, LAYERS)), ("heads of 72", large)):
        visual = models.build(config).model.visual
        ways = {"all sdpa": forced(tower, "LONG", 0), "all varlen": forced(tower, "LONG", 2**31)}
        for work, pictures in PICTURES.items():
            results.add(f"{name}, {work}", race(through(visual, pictures), **ways))


def text() -> None:
    results, model = Results("text_backends"), models.with_lora(hub.bind(models.build(models.qwen3_small(LAYERS))))
    ways = {
        "dense mask": forced(_varlen, "hardware_obstacle", lambda device, dtype: "to compare"),
        "varlen": forced(_varlen, "pays_for_padding", lambda *shape: True),
    }
    for samples, length in PACKED:
        results.add(f"packed, {samples} x {length:,}", race(packing.packed(model, samples, length), **ways))
    for rows, length, most in PADDED:
        work = f"padded, {rows} x {length:,}, {most / 2:.0%} padding"
        results.add(work, race(padded(model, rows, length, most), **ways))


if __name__ == "__main__":
    parts, parser = {"towers": towers, "text": text}, argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for part in parser.parse_args().only:
        parts[part]()
