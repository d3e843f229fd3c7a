"""Images and videos as a batch holds them: a grid each, and one run of pixel rows for them all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from rope_patch._batch.host import Array
from rope_patch._errors import RopePatchError
from rope_patch._scaling import LONGEST

SECONDS = "second_per_grid_ts"


class Modality(NamedTuple):
    name: str
    token_type: int
    pixels: str
    grids: str


IMAGE = Modality("image", 1, "pixel_values", "image_grid_thw")
VIDEO = Modality("video", 2, "pixel_values_videos", "video_grid_thw")
MODALITIES = (IMAGE, VIDEO)


class Scheme(NamedTuple):
    """How a model turns a grid into tokens."""

    image_token: int
    video_token: int
    start_token: int | None
    end_token: int | None
    merge: int
    video_time: str = "timestamps"
    tokens_per_second: float = 1

    def token(self, modality: Modality) -> int:
        return self.image_token if modality is IMAGE else self.video_token


@dataclass
class Blocks:
    """The unbroken runs of tokens that one modality's grids call for: an image, a video, or one frame of a video."""

    modality: Modality
    grids: Array
    # [blocks, 3]: frames, height and width, in tokens.
    shapes: Array
    sizes: Array
    # The grid that each block comes from.
    items: Array
    # Time steps from one frame to the next; None stands for one.
    intervals: Array | None = None


def blocks_of(
    modality: Modality, grids: Array, scheme: Scheme, seconds: Array | None = None, most_tokens: float = math.inf
) -> Blocks:
    grids = grids.reshape(0, 3) if grids.size == 0 else grids
    if grids.ndim != 2 or grids.shape[1] != 3:
        raise RopePatchError(
            f"{modality.grids} has shape {list(grids.shape)}, not [{modality.name}s, 3]. Concatenate the samples' "
            "grids and pixel rows; do not stack or pad them."
        )
    shapes, rest = np.divmod(grids.astype(np.int64, copy=False), (1, scheme.merge, scheme.merge))
    if np.count_nonzero(rest) or np.count_nonzero(shapes <= 0):
        item = int((rest.any(1) | (shapes <= 0).any(1)).argmax())
        raise RopePatchError(
            f"{modality.grids}[{item}] is {grids[item].tolist()}, but a grid is positive, with a height and width that "
            f"the merge size {scheme.merge} divides. Use this model's own processor, and do not pad the grids."
        )
    # In floats, since the sizes of such a grid may overflow.
    if (tokens := shapes.prod(1, dtype=np.float64)).sum() > most_tokens:
        item = int(tokens.argmax())
        raise RopePatchError(
            f"{modality.grids}[{item}] is {grids[item].tolist()}, and the grids call for {tokens.sum():,.0f} tokens, "
            "far more than the batch has. Pass the grids that the processor made for these rows."
        )
    items, intervals = np.arange(len(grids)), None
    if modality is VIDEO and scheme.video_time == "timestamps":
        items = items.repeat(shapes[:, 0])
        shapes = shapes[items]
        shapes[:, 0] = 1
    elif modality is VIDEO and scheme.video_time == "seconds":
        intervals = _intervals(seconds, shapes[:, 0], scheme.tokens_per_second)
    return Blocks(modality, grids, shapes, np.multiply.reduce(shapes, 1), items, intervals)


def _intervals(seconds: Array | None, frames: Array, tokens_per_second: float) -> Array:
    seconds = np.ones(len(frames)) if seconds is None else seconds.reshape(-1)
    if len(seconds) != len(frames) or not (np.isfinite(seconds) & (seconds >= 0)).all():
        raise RopePatchError(
            f"{SECONDS} is {seconds.tolist()}, but it needs one finite, non-negative entry for each of the "
            f"{len(frames)} videos. If you cut the batch yourself, use rope_patch.split_batch(batch, n)."
        )
    if (seconds.astype(np.float64) * tokens_per_second * frames > LONGEST).any():
        raise RopePatchError(
            f"{SECONDS} is {seconds.tolist()}, which takes a video's positions past {LONGEST:,}. It is the time from "
            "one frame of the grid to the next, in seconds: check the video's fps."
        )
    return (seconds * tokens_per_second).astype(np.float32)


def take(batch: Mapping[str, Any], modality: Modality, grids: Array, *groups: Sequence[int]) -> list[dict[str, Any]]:
    """For each group of images or videos, the batch's entries for this modality cut down to those, in that order."""
    pixels = batch.get(modality.pixels)
    pieces = () if pixels is None else pixels.split(grids.prod(1).tolist())
    parts: list[dict[str, Any]] = [{} for _ in groups]
    for part, items in zip(parts, groups, strict=True):
        for key in (modality.grids, SECONDS) if modality is VIDEO else (modality.grids,):
            if (value := batch.get(key)) is not None:
                part[key] = value[list(items)] if isinstance(value, torch.Tensor) else [value[item] for item in items]
        if pixels is not None:
            part[modality.pixels] = torch.cat([pixels[:0], *(pieces[item] for item in items)])
    return parts
