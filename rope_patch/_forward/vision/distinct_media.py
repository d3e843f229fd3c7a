"""Sends each distinct image or video through the tower once. Equal placeholders do not mean equal pixels."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.arguments import Arguments, tokens_of
from rope_patch._batch.host import Array, to_host
from rope_patch._batch.media import AUDIO, Modality
from rope_patch._batch.record import Batch
from rope_patch._patching.views import View


class MediaBatch(NamedTuple):
    """What the vision model has synced to the host. Its tower and its text model find it in the context."""

    batch: Batch
    # The arguments that `batch` describes.
    attention_mask: Any
    position_ids: Any
    # Each tensor of grids that the tower may be given, with its copy on the host.
    grids: list[tuple[Any, Array]]
    # For each image or video, the first that equals it.
    same_as: dict[Modality, Array]

    def describes(self, arguments: Arguments) -> bool:
        """False if a hook has put other tensors in their place on the way down."""
        same_mask = self.attention_mask is arguments.get("attention_mask")
        same_shape = tokens_of(arguments).shape[:2] == (self.batch.rows, self.batch.length)
        return same_mask and same_shape and self.position_ids is arguments.get("position_ids")


def find_equals(arguments: Arguments, batch: Batch) -> dict[Modality, Array]:
    """For each image or video, the first that equals it. Costs up to two syncs, and none if no two grids are equal."""
    same_as = {}
    # Audio is never compared, so a shared prefix ends where it begins.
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
        starts = blocks.items.searchsorted(np.arange(len(blocks.grids)))
        intervals = None if blocks.intervals is None else blocks.intervals[starts]
        firsts = first_equals(pixels.flatten(0, -2), blocks.grids, intervals)
        if (firsts != np.arange(len(firsts))).any():
            same_as[modality] = firsts
    return same_as


def first_equals(pixels: Tensor, grids: Array, intervals: Array | None = None) -> Array:
    """For each grid, the first with the same shape, pixels and time between frames."""
    patches = grids.prod(1)
    sums = np.split(to_host([pixels.sum(1)])[0], patches.cumsum()[:-1])
    times = np.zeros(len(patches)) if intervals is None else intervals
    seen: dict[Any, int] = {}
    keys = ((*grid, time, total.tobytes()) for grid, time, total in zip(grids.tolist(), times, sums, strict=True))
    firsts = np.array([seen.setdefault(key, item) for item, key in enumerate(keys)])
    # Equal sums only name the candidates.
    if (copies := np.flatnonzero(firsts != np.arange(len(firsts)))).size:
        pieces = pixels.split(patches.tolist())
        (equal,) = to_host([[(pieces[item] == pieces[firsts[item]]).all() for item in copies]])
        firsts[copies[~equal]] = copies[~equal]
    return firsts


class TowerForEquals(View):
    """Stands in for the tower, runs it on the distinct images, and repeats its outputs."""

    def __init__(self, tower: Any, arguments: Arguments, media: MediaBatch) -> None:
        super().__init__(tower)
        repeated = [placed.blocks for placed in media.batch.media if placed.blocks.modality in media.same_as]
        self._known = [(arguments[item.modality.grids], item, media.same_as[item.modality]) for item in repeated]
        self._grids = media.grids

    def __call__(self, pixels: Tensor, grid_thw: Tensor, **options: Any) -> Any:
        blocks, firsts = next((known[1:] for known in self._known if known[0] is grid_thw), (None, None))
        if blocks is None or firsts is None:
            return self._target(pixels, grid_thw=grid_thw, **options)
        kept, order = np.unique(firsts, return_inverse=True)
        patches, tokens = blocks.grids.prod(1), np.bincount(blocks.items, blocks.sizes).astype(np.int64)
        pieces = pixels.split(patches.tolist())
        grids = torch.stack([grid_thw[item] for item in kept])
        self._grids.append((grids, blocks.grids[kept]))
        output = self._target(torch.cat([pieces[item] for item in kept]), grid_thw=grids, **options)
        return repeat_features(output, [patches[kept], tokens[kept]], order)


def repeat_features(value: Any, sizes: list[Array], order: Array) -> Any:
    """The tower's output for all the images. Each of its tensors has a row for each patch, or for each token."""
    if isinstance(value, dict):
        value = copy.copy(value)
        for key in list(value):
            value[key] = repeat_features(value[key], sizes, order)
    elif isinstance(value, list | tuple):
        value = type(value)(repeat_features(part, sizes, order) for part in value)
    elif (
        isinstance(value, Tensor)
        and (own := next((size for size in sizes if size.sum() == len(value)), None)) is not None
    ):
        pieces = value.split(own.tolist())
        value = torch.cat([pieces[item] for item in order])
    return value
