"""Precomputes a tower's rotary ids, interpolation indices, windows and `cu_seqlens` from the grids on the host.

transformers' own helpers loop over the images and sync with the device, but each accepts a precomputed result.
"""

import inspect
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.host import Array, is_traced, to_host
from rope_patch._forward import context
from rope_patch._integrations.transformers.vision import tower
from rope_patch._models import Family
from rope_patch._patching import Ledger, NotNeeded, Unsupported
from rope_patch._patching.ledger import Function

Indices = dict[str, Tensor]


def _patch_coordinates(grids: Array, merge: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each patch's row and column, and its frame's height and width. Each token's patches are consecutive."""
    counts = grids.prod(1)
    items = np.stack([counts, counts.cumsum() - counts, grids[:, 1], grids[:, 2]], 1)
    table, total = torch.from_numpy(items).long().to(device, non_blocking=True), int(counts.sum())
    # With `output_size`, this needs no host sync.
    per_patch = table[:, 1:].repeat_interleave(table[:, 0], 0, output_size=total)
    index = (torch.arange(total, device=device) - per_patch[:, 0]) % (per_patch[:, 1] * per_patch[:, 2])
    band, within = index // (per_patch[:, 2] * merge), index % (per_patch[:, 2] * merge)
    rows, columns = band * merge + within // merge % merge, within // merge**2 * merge + within % merge
    return torch.stack([rows, columns], 1), per_patch[:, 1:]


def _window_order(grids: Array, merge: int, side: int) -> tuple[Array, Array]:
    """The permutation that sorts tokens by attention window, ``side`` tokens square, and each window's token count."""
    window_ids, before = [], 0
    for frames, height, width in (grids // (1, merge, merge)).tolist():
        down, across = np.arange(height) // side, np.arange(width) // side
        bands = np.arange(frames)[:, None] * (down[-1] + 1) + down
        window_ids.append((before + bands[..., None] * (across[-1] + 1) + across).ravel())
        before = window_ids[-1][-1] + 1
    window = np.concatenate(window_ids)
    return window.argsort(kind="stable"), np.bincount(window)


def _boundaries(grids: Array, device: torch.device, config: Any) -> Indices:
    return {"cu_seqlens": tower.boundaries(np.repeat(grids[:, 1] * grids[:, 2], grids[:, 0]), device)}


def _rotary_ids(grids: Array, device: torch.device, spatial_merge_size: int) -> Indices:
    return {"position_ids": _patch_coordinates(grids, spatial_merge_size, device)[0]}


def _windows(grids: Array, device: torch.device, spatial_merge_size: int, window_size: int, patch_size: int) -> Indices:
    order, tokens = _window_order(grids, spatial_merge_size, window_size // spatial_merge_size // patch_size)
    # On the host, the order can index a tower that is spread over several devices.
    return {
        "window_index": torch.from_numpy(order),
        "cu_window_seqlens": tower.boundaries(tokens * spatial_merge_size**2, device),
    }


def _interpolation(
    grids: Array, device: torch.device, num_grid_per_side: int, mode: str, align_corners: bool, spatial_merge_size: int
) -> Indices:
    coordinates, sides = _patch_coordinates(grids, spatial_merge_size, device)
    taps_and_weights = sys.modules["transformers.vision_utils"]._interpolation_axis_taps_weights
    found = taps_and_weights(coordinates.flatten(), sides.flatten(), num_grid_per_side, mode, align_corners)
    taps, weights = (value.unflatten(0, (-1, 2)) for value in found)
    return {
        "interp_indices": (taps[:, 0, :, None] * num_grid_per_side + taps[:, 1, None]).flatten(1),
        "interp_weights": (weights[:, 0, :, None] * weights[:, 1, None]).flatten(1),
    }


# For each helper: the function that precomputes its result, and example arguments on which the two must agree.
_HELPERS: dict[str, tuple[Callable[..., Indices], tuple[Any, ...]]] = {
    "get_vision_attention_seqlens": (_boundaries, (SimpleNamespace(_attn_implementation="sdpa"),)),
    "get_vision_position_ids": (_rotary_ids, (2,)),
    "get_vision_window_index": (_windows, (2, 12, 2)),
    "get_vision_interpolation_indices_and_weights": (_interpolation, (5, "bilinear", True, 2)),
}
_RESULT_KEYS = ("cu_seqlens", "position_ids", "window_index", "cu_window_seqlens", "interp_indices", "interp_weights")


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    if not (used := [name for name in _HELPERS if name in vars(module)]):
        raise NotNeeded("this release's tower does not accept precomputed indices")
    for name in used:
        _compare(name, getattr(module, name))
        ledger.wrap(module, name, partial(_with_precomputed, _HELPERS[name][0]))


# All families share the helpers.
@lru_cache(16)
def _compare(name: str, helper: Function) -> None:
    compute, examples = _HELPERS[name]
    grids = torch.tensor([[2, 8, 6], [1, 2, 14]], device="cpu")
    precomputed = compute(grids.numpy(), grids.device, *examples)
    own, given = helper(grids, *examples), helper(grids, *examples, kwargs=precomputed)
    pairs = zip(own, given, strict=True) if isinstance(own, tuple) else [(own, given)]
    # The helper pops the results that it uses.
    if precomputed or not all(ours is theirs or torch.equal(ours, theirs) for ours, theirs in pairs):
        raise Unsupported(f"{name} now gives other indices, or no longer accepts precomputed ones")


def _with_precomputed(compute: Callable[..., Indices], original: Function) -> Function:
    known = list(inspect.signature(compute).parameters)[2:]

    def helper(grid_thw: Tensor, *args: Any, kwargs: Any = None, **options: Any) -> Any:
        plain = len(args) <= len(known) and options.keys() == set(known[len(args) :]) and kwargs is not None
        # A registered family may give each image a merge size of its own.
        plain = plain and not any(isinstance(value, Tensor) for value in (*args, *options.values()))
        if plain and not is_traced(grid_thw) and len(grid_thw) and not any(name in kwargs for name in _RESULT_KEYS):
            kwargs.update(compute(_on_host(grid_thw), grid_thw.device, *args, **options))
        return original(grid_thw, *args, kwargs=kwargs, **options)

    return helper


def _on_host(grid_thw: Tensor) -> Array:
    for tensor, grids in getattr(context.current().media, "grids", ()):
        if tensor is grid_thw:
            return grids
    return to_host([grid_thw])[0]
