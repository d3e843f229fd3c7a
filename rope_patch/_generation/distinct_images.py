"""Sends each distinct image or video of a batch of prompts through the vision tower once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.host import to_host
from rope_patch._forward.vision.distinct_media import first_equals, repeat_features
from rope_patch._patching import Function


def run(obstacle: Callable[[], str | None], tower: Any, call: Function, /, *args: Any, **options: Any) -> Any:
    grid_thw = options.get("grid_thw")
    # Any other tensor would describe all the images, as indices that were worked out ahead do.
    tensors = [value for value in (*args, *options.values()) if isinstance(value, Tensor)]
    if len(args) != 1 or len(tensors) != 2 or grid_thw is None or len(grid_thw) < 2:
        return call(*args, **options)
    (pixels,), (grids,) = args, to_host([grid_thw])
    patches = grids.prod(1)
    if len(np.unique(grids, axis=0)) == len(grids) or pixels.ndim != 2 or len(pixels) != patches.sum():
        return call(*args, **options)
    kept, order = np.unique(first_equals(pixels, grids), return_inverse=True)
    if len(kept) == len(grids) or obstacle():
        return call(*args, **options)
    images = pixels.split(patches.tolist())
    output = call(torch.cat([images[index] for index in kept]), **{**options, "grid_thw": grid_thw[kept]})
    return repeat_features(output, [patches[kept], patches[kept] // tower.spatial_merge_size**2], order)
