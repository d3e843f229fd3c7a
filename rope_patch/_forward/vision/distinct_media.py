"""Sends each distinct image or video through the tower once. Equal placeholders do not mean equal pixels."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.arguments import Arguments, tokens_of
from rope_patch._batch.host import Array, to_host
from rope_patch._batch.media import AUDIO, IMAGE, Modality
from rope_patch._batch.record import Batch
from rope_patch._forward import context
from rope_patch._models import adapters
from rope_patch._models.adapters import Item
from rope_patch._patching.views import View


class MediaBatch(NamedTuple):
    """What an M-RoPE model has synced to the host. Its tower and its text model find this in the context."""

    batch: Batch
    # The arguments that `batch` describes.
    attention_mask: Any
    position_ids: Any
    # Each tensor of grids that the tower may be given, with its copy on the host.
    grids: list[tuple[Any, Array]]
    # For each image or video, the first that equals it.
    first_copies: dict[Modality, Array]
    builds_masks: bool = False

    def describes(self, arguments: Arguments) -> bool:
        """Whether the text model was given the same tensors. A hook may have replaced them."""
        same_mask = self.attention_mask is arguments.get("attention_mask")
        same_shape = tokens_of(arguments).shape[:2] == (self.batch.rows, self.batch.length)
        return same_mask and same_shape and self.position_ids is arguments.get("position_ids")

    def read(self, arguments: Arguments) -> tuple[Batch, Array | None]:
        """Return the batch, and for each placeholder an id of its content, which equal images or videos share."""
        if not self.batch.comparable:
            return self.batch, None
        contents = np.zeros((self.batch.rows, self.batch.length), np.int64)
        for placed in self.batch.media:
            firsts = self.first_copies.get(placed.blocks.modality, np.arange(len(placed.blocks.grids)))
            contents[placed.slots] = 1 + firsts[placed.blocks.items].repeat(placed.blocks.sizes)
        return self.batch, contents


def find_duplicates(arguments: Arguments, batch: Batch) -> dict[Modality, Array]:
    """For each modality with copies among its items, the index of the first item that equals each one."""
    first_copies = {}
    # Audio is never compared, so a shared prefix ends where it begins.
    for blocks in (placed.blocks for placed in batch.media if placed.blocks.modality is not AUDIO):
        modality, pixels = blocks.modality, arguments.get(blocks.modality.pixels)
        # Some callers precompute the tower's indices, for all the images.
        names = (name for name, value in arguments.items() if value is not None and name not in modality.keys)
        if pixels is None or pixels.requires_grad or any(name.startswith(f"{modality.name}_") for name in names):
            continue
        # A video whose frames have intervals is one block, so there is an interval for each grid.
        if (firsts := first_equal_grids(pixels.flatten(0, -2), blocks.grids, blocks.intervals)) is not None:
            first_copies[modality] = firsts
    return first_copies


def first_equal_grids(pixels: Tensor, grids: Array, intervals: Array | None = None) -> Array | None:
    """For each grid, the first with the same shape, pixels and time between frames. None if there are no copies."""
    labels = list(map(tuple, (grids if intervals is None else np.column_stack([grids, intervals])).tolist()))
    if len(set(labels)) == len(labels):
        return None
    firsts = first_equal_items(adapters.DEFAULT.split({IMAGE.pixels: pixels}, IMAGE, grids) or [], labels)
    return firsts if (firsts != np.arange(len(firsts))).any() else None


def first_equal_items(items: Sequence[Item], labels: Sequence[Any] | None = None) -> Array:
    """For each item, the first that has the same tensors and the same label. Costs up to two host syncs."""
    firsts = np.arange(len(items))
    shapes = [(*(value.shape for value in item.values()), labels and labels[index]) for index, item in enumerate(items)]
    if len(set(shapes)) == len(items):
        return firsts
    sums = iter(to_host([value.sum(-1, dtype=torch.float32) for item in items for value in item.values()]))
    seen: dict[Any, int] = {}
    for index, item in enumerate(items):
        firsts[index] = seen.setdefault((shapes[index], *(next(sums).tobytes() for _ in item)), index)
    # Different tensors can have equal sums, so compare the candidates in full.
    if (copies := np.flatnonzero(firsts != np.arange(len(items)))).size:
        pairs = [(items[copy][key] == items[firsts[copy]][key]).all() for copy in copies.tolist() for key in items[0]]
        equal = np.array(to_host(pairs)).reshape(len(copies), -1).all(1)
        firsts[copies[~equal]] = copies[~equal]
    return firsts


class DeduplicatingTower(View):
    """Takes the place of the tower, runs it on the distinct images, and repeats its outputs."""

    def __init__(self, tower: Any, arguments: Arguments, media: MediaBatch) -> None:
        super().__init__(tower)
        self._arguments, self._media = arguments, media

    def __call__(self, pixels: Tensor, grid_thw: Tensor, **options: Any) -> Any:
        for blocks in (placed.blocks for placed in self._media.batch.media):
            firsts = self._media.first_copies.get(blocks.modality)
            if firsts is not None and self._arguments[blocks.modality.grids] is grid_thw:
                tokens = np.bincount(blocks.items, blocks.sizes).astype(np.int64)
                return encode_distinct(self._target, pixels, grid_thw, blocks.grids, tokens, firsts, options)
        return self._target(pixels, grid_thw=grid_thw, **options)


def encode_distinct(
    tower: Any, pixels: Tensor, grid_thw: Tensor, grids: Array, tokens: Array, firsts: Array, options: Arguments
) -> Any:
    """Return a tower's output for all items from one pass over the distinct ones. `tokens` has each item's count."""
    kept, order = np.unique(firsts, return_inverse=True)
    distinct = adapters.DEFAULT.select({IMAGE.pixels: pixels, IMAGE.grids: grid_thw}, IMAGE, kept, grids)
    if isinstance(media := context.current().media, MediaBatch):
        media.grids.append((distinct[IMAGE.grids], grids[kept]))
    output = tower(distinct[IMAGE.pixels], **{**options, "grid_thw": distinct[IMAGE.grids]})
    return _repeat_features(output, [grids[kept].prod(1), tokens[kept]], order)


def _repeat_features(value: Any, sizes: list[Array], order: Array) -> Any:
    """Repeat a tower's output for the duplicates. Each of its tensors has a row for each patch or each token."""
    if isinstance(value, dict):
        value = copy.copy(value)
        for key in list(value):
            value[key] = _repeat_features(value[key], sizes, order)
    elif isinstance(value, list | tuple):
        value = type(value)(_repeat_features(part, sizes, order) for part in value)
    elif (
        isinstance(value, Tensor)
        and (own := next((size for size in sizes if size.sum() == len(value)), None)) is not None
    ):
        pieces = value.split(own.tolist())
        value = torch.cat([pieces[item] for item in order])
    return value


def without_duplicates(arguments: Arguments, items: Sequence[Item]) -> tuple[dict[str, Any], Array] | None:
    """The arguments with only the distinct items, and each item's index among those. None if all items differ."""
    kept, order = np.unique(first_equal_items(items), return_inverse=True)
    others = {key: value for key, value in arguments.items() if key not in adapters.IMAGE_KEYS}
    return None if len(kept) == len(items) else (others | adapters.join(items[index] for index in kept), order)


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
