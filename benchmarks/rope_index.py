"""`get_rope_index` beside the unpatched one: many images, long videos and one short row, on a GPU and a CPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from benchmarks.harness import Contender, Results, patched, wall_times, without_memory

# Rows, images or frames in a row, patches along a side, text tokens at the end, and whether it is a video.
WORK = {
    "16 rows x 4 images": (16, 4, 32, 500, False),
    "8 rows x 64 frames": (8, 64, 16, 500, True),
    "one short row": (1, 1, 8, 20, False),
}


def inputs(config: Any, rows: int, count: int, side: int, tail: int, video: bool, device: str) -> dict[str, Any]:
    token = config.video_token_id if video else config.image_token_id
    item = [7] * 18 + [config.vision_start_token_id] + [token] * (side * side // 4) + [config.vision_end_token_id]
    ids = torch.tensor(item * count + [7] * tail, device=device).repeat(rows, 1)
    grids = [[count, side, side]] * rows if video else [[1, side, side]] * (rows * count)
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == token) * (2 if video else 1),
        "video_grid_thw" if video else "image_grid_thw": torch.tensor(grids, device=device),
    }


@contextlib.contextmanager
def warm(run: Callable[[], object]) -> Iterator[None]:
    """The first call after `apply` fills caches of its own, which a training run does once."""
    with patched(families=["qwen3_vl"]):
        run()
        yield


def main() -> None:
    with torch.device("meta"):
        model = transformers.Qwen3VLModel(transformers.Qwen3VLConfig())
    results = Results("rope_index")

    def call(batch: dict[str, Any]) -> Any:
        return model.get_rope_index(**batch)

    for device in ("cuda", "cpu"):
        for name, (rows, *shape) in WORK.items():
            run = functools.partial(call, inputs(model.config, rows, *shape, device))
            expected = run()
            with warm(run):
                torch.testing.assert_close(run(), expected, atol=0, rtol=0)
            contenders = {"unpatched": Contender(run), "rope_patch": Contender(run, functools.partial(warm, run))}
            times = wall_times(contenders, rounds=5, calls=50 if rows == 1 else 4)
            results.add(f"{name}, {device}", without_memory(times))

    growth = Results("rope_index_growth")
    for name, (rows, *shape) in list(WORK.items())[:2]:
        figures = {}
        for scale in (1, 10, 100):
            run = functools.partial(call, inputs(model.config, scale * rows, *shape, "cuda"))
            held = torch.cuda.memory_allocated() / 2**20
            with warm(run):
                measured = wall_times({"rope_patch": Contender(run)}, calls=4)["rope_patch"]
            measured["peak_mib"] = measured.pop("peak_gib") * 1024 - held
            figures[f"{scale} x the rows"] = measured
        growth.add(name, figures)


if __name__ == "__main__":
    main()
