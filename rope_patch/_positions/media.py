"""Images and videos as a batch holds them: a grid each, and one run of pixel rows for them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rope_patch._errors import RopePatchError

Array = NDArray[Any]
SECONDS = "second_per_grid_ts"


class Modality(NamedTuple):
    name: str
    token_type: int
    pixels: str
    grids: str


IMAGE = Modality("image", 1, "pixel_values", "image_grid_thw")
VIDEO = Modality("video", 2, "pixel_values_videos", "video_grid_thw")
MODALITIES = (IMAGE, VIDEO)


class Vision(NamedTuple):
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


def to_host(values: Sequence[Any]) -> list[Any]:
    """Tensors and lists as NumPy arrays, for one host sync in all. None stays None."""
    on_gpu = [index for index, value in enumerate(values) if getattr(value, "is_cuda", False)]
    copies = list(values)
    for index in on_gpu:
        # The last copy blocks, and so waits for those queued before it on its device.
        queued = index != on_gpu[-1] and values[index].device == values[on_gpu[-1]].device
        copies[index] = values[index].to("cpu", non_blocking=queued)
    return [None if value is None else _as_array(value) for value in copies]


def _as_array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=not value.is_cpu)
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        return _as_array(torch.stack(list(value)))
    return np.asarray(value)


def blocks_of(modality: Modality, grids: Array, vision: Vision, seconds: Array | None = None) -> Blocks:
    grids = grids.reshape(0, 3) if grids.size == 0 else grids
    if grids.ndim != 2 or grids.shape[1] != 3:
        raise RopePatchError(
            f"{modality.grids} has shape {list(grids.shape)}, not [{modality.name}s, 3]. Concatenate the samples' "
            "grids and pixel rows; do not stack or pad them."
        )
    shapes, rest = np.divmod(grids.astype(np.int64, copy=False), (1, vision.merge, vision.merge))
    if np.count_nonzero(rest) or np.count_nonzero(shapes <= 0):
        item = int((rest.any(1) | (shapes <= 0).any(1)).argmax())
        raise RopePatchError(
            f"{modality.grids}[{item}] is {grids[item].tolist()}, but a grid is positive, with a height and width that "
            f"the merge size {vision.merge} divides. Use this model's own processor, and do not pad the grids."
        )
    items, intervals = np.arange(len(grids)), None
    if modality is VIDEO and vision.video_time == "timestamps":
        items = items.repeat(shapes[:, 0])
        shapes = shapes[items]
        shapes[:, 0] = 1
    elif modality is VIDEO and vision.video_time == "seconds":
        intervals = (_checked_seconds(seconds, len(grids)) * vision.tokens_per_second).astype(np.float32)
    return Blocks(modality, grids, shapes, np.multiply.reduce(shapes, 1), items, intervals)


def _checked_seconds(seconds: Array | None, videos: int) -> Array:
    if seconds is None:
        return np.ones(videos)
    seconds = seconds.reshape(-1)
    if len(seconds) != videos or not (np.isfinite(seconds) & (seconds >= 0)).all():
        raise RopePatchError(
            f"{SECONDS} is {seconds.tolist()}, but it needs one finite, non-negative entry for each of the {videos} "
            "videos. If you cut the batch yourself, use rope_patch.split_batch(batch, n)."
        )
    return seconds


def take(batch: Mapping[str, Any], modality: Modality, grids: Array, items: Sequence[int]) -> dict[str, Any]:
    """The batch's entries for this modality, cut down to the given images or videos, in that order."""
    taken = {}
    for key in (modality.grids, SECONDS) if modality is VIDEO else (modality.grids,):
        if (value := batch.get(key)) is not None:
            taken[key] = value[list(items)] if isinstance(value, torch.Tensor) else [value[item] for item in items]
    if (pixels := batch.get(modality.pixels)) is not None:
        pieces = pixels.split(grids.prod(1).tolist())
        taken[modality.pixels] = torch.cat([pixels[:0], *(pieces[item] for item in items)])
    return taken
