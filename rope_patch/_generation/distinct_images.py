"""Sends each distinct image or video of a batch of prompts through the vision tower once."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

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
    """Runs in place of the tower of a model with M-RoPE."""
    grid_thw = options.get("grid_thw")
    # Any other tensor, such as precomputed indices, would describe all the images.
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
    """Runs in place of `get_image_features` in a model without M-RoPE."""
    # Where `generate` encodes the images before the prefill, it expects the features of padded tiles by row.
    found = (adapters.DEFAULT if _encodes_ahead() else adapter).split(arguments) or []
    has_other_tensors = any(isinstance(arguments[key], Tensor) for key in arguments.keys() - adapters.IMAGE_KEYS)
    if not has_other_tensors and (distinct := distinct_media.without_duplicates(arguments, found)) and not obstacle():
        with contextlib.suppress(distinct_media.FeaturesNotByItem):
            return distinct_media.repeat_items(call(**distinct[0]), distinct[1])[0]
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
