"""Sends each distinct image or video through the tower once. Equal placeholders do not mean equal pixels."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.arguments import Arguments
from rope_patch._batch.host import Array, to_host
from rope_patch._batch.media import AUDIO, Blocks, Modality
from rope_patch._batch.record import Batch
from rope_patch._forward.handoff import KEYWORD
from rope_patch._patching.views import View


def find_equals(arguments: Arguments, batch: Batch) -> dict[Modality, Array]:
    """For each image or video, the first that equals it. Costs up to two reads, and none if no two grids are equal."""
    same_as = {}
    # Audio is never compared, so rows part where it begins.
    for blocks in (placed.blocks for placed in batch.media if placed.blocks.modality is not AUDIO):
        modality, pixels = blocks.modality, arguments.get(blocks.modality.pixels)
        # Some callers work out the tower's indices ahead, for all the images.
        prepared = any(
            name.startswith(f"{modality.name}_") and name not in modality.keys and value is not None
            for name, value in arguments.items()
        )
        if (
            pixels is None
            or pixels.requires_grad
            or prepared
            or len(np.unique(blocks.grids, axis=0)) == len(blocks.grids)
        ):
            continue
        firsts = _firsts(pixels.flatten(0, -2), blocks)
        if (firsts != np.arange(len(firsts))).any():
            same_as[modality] = firsts
    return same_as


def _firsts(pixels: Tensor, blocks: Blocks) -> Array:
    patches = blocks.grids.prod(1)
    sums = np.split(to_host([pixels.sum(1)])[0], patches.cumsum()[:-1])
    times = (
        np.zeros(len(patches))
        if blocks.intervals is None
        else blocks.intervals[blocks.items.searchsorted(np.arange(len(patches)))]
    )
    seen: dict[Any, int] = {}
    keys = ((*grid, time, each.tobytes()) for grid, time, each in zip(blocks.grids.tolist(), times, sums, strict=True))
    firsts = np.array([seen.setdefault(key, item) for item, key in enumerate(keys)])
    # Equal sums only name the candidates.
    if (copies := np.flatnonzero(firsts != np.arange(len(firsts)))).size:
        pieces = pixels.split(patches.tolist())
        (equal,) = to_host([[(pieces[item] == pieces[firsts[item]]).all() for item in copies]])
        firsts[copies[~equal]] = copies[~equal]
    return firsts


class TowerForEquals(View):
    """Passes for the tower."""

    def __init__(self, tower: Any, arguments: Arguments, batch: Batch, same_as: dict[Modality, Array]) -> None:
        super().__init__(tower)
        blocks = [placed.blocks for placed in batch.media if placed.blocks.modality in same_as]
        self._known = [(arguments[each.modality.grids], each, same_as[each.modality]) for each in blocks]

    def __call__(self, pixels: Tensor, grid_thw: Tensor, **options: Any) -> Any:
        blocks, firsts = next((known[1:] for known in self._known if known[0] is grid_thw), (None, None))
        if blocks is None or firsts is None:
            return self._target(pixels, grid_thw=grid_thw, **options)
        kept, order = np.unique(firsts, return_inverse=True)
        patches, tokens = blocks.grids.prod(1), np.bincount(blocks.items, blocks.sizes).astype(np.int64)
        pieces = pixels.split(patches.tolist())
        grids = torch.stack([grid_thw[item] for item in kept])
        if KEYWORD in options:
            options[KEYWORD].grids.append((grids, blocks.grids[kept]))
        output = self._target(torch.cat([pieces[item] for item in kept]), grid_thw=grids, **options)
        return _repeated(output, [patches[kept], tokens[kept]], order)


def _repeated(value: Any, sizes: list[Array], order: Array) -> Any:
    """The tower's output for all the images. Each of its tensors has a row for each patch, or for each token."""
    if isinstance(value, dict):
        value = copy.copy(value)
        for key in list(value):
            value[key] = _repeated(value[key], sizes, order)
    elif isinstance(value, list | tuple):
        value = type(value)(_repeated(each, sizes, order) for each in value)
    elif (
        isinstance(value, Tensor)
        and (own := next((each for each in sizes if each.sum() == len(value)), None)) is not None
    ):
        pieces = value.split(own.tolist())
        value = torch.cat([pieces[item] for item in order])
    return value
