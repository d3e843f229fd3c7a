"""Takes a batch's pixel tensors apart into items, which are its images or tiles, and assigns those to rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.arguments import Arguments
from rope_patch._batch.host import Array, to_host
from rope_patch._batch.media import IMAGE
from rope_patch._batch.placement import rows_by_counts

# One image or tile, as the model's arguments for it alone.
Item = dict[str, Tensor]

# These give each item's size, on which its number of tokens depends.
_SIZES = (IMAGE.grids, "image_sizes", "image_position_ids", "spatial_shapes", "image_merge_sizes")
_PIXEL_MASK, _IMAGES_PER_ROW = "pixel_attention_mask", "batch_num_images"
KEYS = (IMAGE.pixels, "high_res_pixel_values", "pixel_mask", _PIXEL_MASK, _IMAGES_PER_ROW, *_SIZES)


def split(arguments: Arguments, padded_rows: bool = False) -> list[Item] | None:
    """The items in the order of their placeholders, or None if the tensors are laid out in an unknown way.

    Args:
        padded_rows: The pixels are ``[rows, tiles, ...]``, and rows with fewer tiles are padded with tiles of zeros.
    """
    tensors = {key: value for key in KEYS if (value := arguments.get(key)) is not None}
    if IMAGE.pixels not in tensors or not all(isinstance(value, Tensor) for value in tensors.values()):
        return None
    pixels = tensors[IMAGE.pixels]
    if padded_rows:
        if pixels.ndim != 5 or any(value.shape[:2] != pixels.shape[:2] for value in tensors.values()):
            return None
        tiles = zip(*_filled_tiles(pixels).nonzero(), strict=True)
        return [{key: value[row, tile][None, None] for key, value in tensors.items()} for row, tile in tiles]
    # LLaVA-OneVision cuts an image into tiles only if it is alone in its row, which is also its default.
    if _IMAGES_PER_ROW in tensors and tensors.pop(_IMAGES_PER_ROW).max() > 1:
        return None
    pieces = {key: value.split(1) for key, value in tensors.items() if key != IMAGE.pixels}
    patches = tensors[IMAGE.grids].prod(-1).tolist() if IMAGE.grids in tensors else [1] * len(pixels)
    if sum(patches) != len(pixels) or any(len(parts) != len(patches) for parts in pieces.values()):
        return None
    pieces[IMAGE.pixels] = pixels.split(patches)
    return [dict(zip(pieces, parts, strict=True)) for parts in zip(*pieces.values(), strict=True)]


def join(items: Sequence[Item]) -> Item:
    """The model's arguments for these items. No items give no arguments."""
    return {key: torch.cat([item[key] for item in items]) for key in (items[0] if items else ())}


def by_row(
    arguments: Arguments, padded_rows: bool, placeholders: Array | None, images: Sequence[int] | None = None
) -> list[list[Item]] | None:
    """Each row's items, or None if that would take a guess.

    Args:
        placeholders: How many image placeholders each row has, if that is known.
        images: How many images each row has, if that is known.
    """
    if (items := split(arguments, padded_rows)) is None:
        return None
    counts: Any = images if placeholders is None else placeholders
    if counts is None and padded_rows:
        counts = images = _filled_tiles(arguments[IMAGE.pixels]).sum(1).tolist()
    rows = None
    if images is not None and sum(images) == len(items):
        rows = np.arange(len(images)).repeat(images)
    elif counts is not None and np.count_nonzero(counts) in (1, len(items)):
        rows = np.broadcast_to(np.flatnonzero(counts), len(items))
    elif placeholders is not None and items and placeholders.any() and _have_one_size(items):
        rows = rows_by_counts(placeholders * len(items), np.full(len(items), placeholders.sum()))
    if rows is None:
        return None
    return [[items[index] for index in np.flatnonzero(rows == row)] for row in range(len(counts))]


def first_equals(items: Sequence[Item], labels: Sequence[Any] | None = None) -> Array:
    """For each item, the first that has the same tensors and the same label. Costs up to two host syncs."""
    firsts = np.arange(len(items))
    shapes = [(*(value.shape for value in item.values()), labels and labels[index]) for index, item in enumerate(items)]
    if len(set(shapes)) == len(items):
        return firsts
    sums = iter(to_host([value.sum(-1, dtype=torch.float32) for item in items for value in item.values()]))
    seen: dict[Any, int] = {}
    for index, item in enumerate(items):
        firsts[index] = seen.setdefault((shapes[index], *(next(sums).tobytes() for _ in item)), index)
    # Equal sums only name the candidates.
    if (copies := np.flatnonzero(firsts != np.arange(len(items)))).size:
        pairs = [(items[copy][key] == items[firsts[copy]][key]).all() for copy in copies.tolist() for key in items[0]]
        equal = np.array(to_host(pairs)).reshape(len(copies), -1).all(1)
        firsts[copies[~equal]] = copies[~equal]
    return firsts


def _filled_tiles(pixels: Tensor) -> Array:
    return to_host([pixels.flatten(2).any(2)])[0]


def _have_one_size(items: Sequence[Item]) -> bool:
    return all(torch.equal(item[key], items[0][key]) for item in items for key in _SIZES if key in item)
