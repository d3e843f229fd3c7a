"""Sends each distinct image or video through the tower once. Equal placeholders do not mean equal pixels."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch import items
from rope_patch._batch.arguments import Arguments, tokens_of
from rope_patch._batch.host import Array
from rope_patch._batch.media import AUDIO, IMAGE, Modality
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
    builds_masks: bool = False

    def describes(self, arguments: Arguments) -> bool:
        """False if a hook has put other tensors in their place on the way down."""
        same_mask = self.attention_mask is arguments.get("attention_mask")
        same_shape = tokens_of(arguments).shape[:2] == (self.batch.rows, self.batch.length)
        return same_mask and same_shape and self.position_ids is arguments.get("position_ids")

    def read(self, arguments: Arguments) -> tuple[Batch, Array | None]:
        """The batch, and for each placeholder a number that only equal images or videos share."""
        if not self.batch.comparable:
            return self.batch, None
        contents = np.zeros((self.batch.rows, self.batch.length), np.int64)
        for placed in self.batch.media:
            firsts = self.same_as.get(placed.blocks.modality, np.arange(len(placed.blocks.grids)))
            contents[placed.slots] = 1 + firsts[placed.blocks.items].repeat(placed.blocks.sizes)
        return self.batch, contents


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
    times = np.zeros(len(grids)) if intervals is None else intervals
    pieces = [{IMAGE.pixels: piece} for piece in pixels.split(grids.prod(1).tolist())]
    return items.first_equals(pieces, [(*grid, time) for grid, time in zip(grids.tolist(), times, strict=True)])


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


class FeaturesNotByItem(Exception):
    """This release returns the features of all images as one run of tokens, as Gemma 4 does in transformers 5.5."""


def repeat_items(output: Any, order: Array) -> tuple[Any, list[int]]:
    """Turn `get_image_features`'s output for the distinct items into that for all, and count each item's tokens."""
    # Before transformers 5, the output is the features themselves.
    features = getattr(output, "pooler_output", output)
    if len(features) != order.max() + 1 or features[0].ndim < 2:
        raise FeaturesNotByItem
    repeated = [features[index] for index in order]
    sizes = [part.shape[:-1].numel() for part in repeated]
    features = torch.stack(repeated) if isinstance(features, Tensor) else type(features)(repeated)
    if not hasattr(output, "pooler_output"):
        return features, sizes
    output.pooler_output = features
    return output, sizes
