"""Sends each distinct image or video of a batch of prompts through the vision tower once."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.host import to_host
from rope_patch._forward import context
from rope_patch._forward.vision import distinct_media
from rope_patch._models import adapters, releases
from rope_patch._models.adapters import MediaAdapter
from rope_patch._patching import Function, argument_binder

FEATURES = "get_image_features"


def run(obstacle: Callable[[], str | None], tower: Any, call: Function, /, *args: Any, **options: Any) -> Any:
    grid_thw = options.get("grid_thw")
    # Any other tensor would describe all the images, as indices that were worked out ahead do.
    tensors = [value for value in (*args, *options.values()) if isinstance(value, Tensor)]
    if len(args) != 1 or len(tensors) != 2 or grid_thw is None or len(grid_thw) < 2:
        return call(*args, **options)
    (pixels,), (grids,) = args, to_host([grid_thw])
    if pixels.ndim != 2 or (firsts := distinct_media.first_equal_grids(pixels, grids)) is None or obstacle():
        return call(*args, **options)
    tokens = grids.prod(1) // tower.spatial_merge_size**2
    return distinct_media.encode_distinct(call, pixels, grid_thw, grids, tokens, firsts, options)


def run_with_adapter(
    obstacle: Callable[[], str | None], adapter: MediaAdapter, call: Function, arguments: dict[str, Any]
) -> Any:
    """Stands in for `get_image_features` in a model without M-RoPE."""
    # A `generate` that encodes ahead expects one entry of features for each row of padded tiles.
    found = (adapters.DEFAULT if _encodes_ahead() else adapter).split(arguments) or []
    kept, order = np.unique(distinct_media.first_equals(found), return_inverse=True)
    others = {key: value for key, value in arguments.items() if key not in adapters.IMAGE_KEYS}
    if len(kept) < len(order) and not any(isinstance(value, Tensor) for value in others.values()) and not obstacle():
        with contextlib.suppress(distinct_media.FeaturesNotByItem):
            output = call(**others, **adapters.join(found[index] for index in kept))
            return distinct_media.repeat_items(output, order)[0]
    return call(**arguments)


def wrap_get_image_features(adapter: MediaAdapter, original: Function) -> Function:
    bind = argument_binder(original)

    def get_image_features(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        calls = None if torch.compiler.is_compiling() else context.current().prefill_calls
        if (stand_in := (calls or {}).get((model, FEATURES))) is None:
            return original(model, *args, **kwargs)
        return stand_in(adapter, partial(original, model), bind(args, kwargs))

    return get_image_features


def _encodes_ahead() -> bool:
    return hasattr(sys.modules["transformers.generation.utils"].GenerationMixin, releases.ENCODE_AHEAD)
