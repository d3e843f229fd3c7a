"""Splits a batch with images, videos or audio into micro-batches."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from rope_patch._batch import items
from rope_patch._batch.arguments import tokens_of
from rope_patch._batch.host import Array, to_host
from rope_patch._batch.media import (
    ALL_MODALITIES,
    AUDIO,
    IMAGE,
    MODALITIES,
    QWEN2_5_AUDIO,
    QWEN3_AUDIO,
    Blocks,
    Modality,
    Scheme,
    blocks_of,
    take,
)
from rope_patch._batch.placement import Tokens, check_pixels, rows_by_counts, runs, try_to_place
from rope_patch._errors import RopePatchError

# Every known tower merges 2 x 2 patches into a token. This is needed only when the batch has nothing but ids to go by.
_MERGE = 2
# Only an absurdly large grid is refused for its size. A smaller mismatch gets a message that names its cause.
_MAX_PATCHES_PER_TOKEN = 4096


def split_batch(batch: Mapping[str, Any], n: int) -> list[dict[str, Any]]:
    """Split a batch into ``n`` micro-batches of consecutive rows, each with its own images, videos and audio.

    Sizes differ by at most one row. A micro-batch with no image has no image keys. Tensors and lists with an entry for
    each row are split too, as are 3-row and 4-row ``position_ids``; anything else goes to every micro-batch as it is.

    Args:
        batch: What a processor or collator returns, as tensors.
        n: From 1 to the number of rows.
    """
    tokens = tokens_of(batch)
    if not isinstance(tokens, Tensor) or tokens.ndim < 2:
        raise RopePatchError("split_batch needs input_ids or inputs_embeds as a tensor with a row for each sample.")
    rows = len(tokens)
    if isinstance(n, bool) or not isinstance(n, Integral) or not 1 <= n <= rows:
        raise RopePatchError(f"n must be a whole number from 1 to the batch's {rows} rows, not {n!r}.")
    if n == 1:
        return [dict(batch)]
    edges = [0, *np.cumsum([len(part) for part in np.array_split(range(rows), n)]).tolist()]
    # Without this mask, spectrograms belong to another kind of model, which has one for each row.
    modalities = MODALITIES if batch.get(AUDIO.grids) is None else ALL_MODALITIES
    media_keys = {key for modality in modalities for key in modality.keys}
    by_row = _rows_without_grids(batch)
    media_keys.update(items.KEYS if by_row else ())
    parts = [
        {key: _slice_rows(key, value, rows, slice(start, end)) for key, value in batch.items() if key not in media_keys}
        for start, end in pairwise(edges)
    ]
    for part, (start, end) in zip(parts, pairwise(edges), strict=True):
        part.update(items.join([item for row in by_row[start:end] for item in row]))
    for modality in modalities:
        if (modality is IMAGE and by_row) or (grids := _checked_grids(batch, modality)) is None:
            continue
        groups = [range(*ends) for ends in pairwise(_item_rows(batch, modality, grids).searchsorted(edges))]
        for part, group, media in zip(parts, groups, take(batch, modality, grids, *groups), strict=True):
            part.update(media if group else {})
    return parts


def _rows_without_grids(batch: Mapping[str, Any]) -> list[list[items.Item]]:
    """Each row's images or tiles, if the pixels have an entry for each of those, as LLaVA's do. Otherwise no rows."""
    pixels = batch.get(IMAGE.pixels)
    if not isinstance(pixels, Tensor) or pixels.ndim < 3 or batch.get(IMAGE.grids) is not None:
        return []
    padded_rows = pixels.ndim == 5 and batch.get("pixel_attention_mask") is not None
    (images,) = to_host([None if padded_rows else batch.get("num_images")])
    if (by_row := items.by_row(batch, padded_rows, None, images)) is None or len(by_row) != len(tokens_of(batch)):
        raise RopePatchError(
            f"split_batch cannot tell which rows the {len(pixels)} entries of {IMAGE.pixels} belong to. Add num_images "
            "to the batch, with the number of those entries for each row."
        )
    return by_row


def _slice_rows(key: str, value: Any, rows: int, chosen: slice) -> Any:
    if not isinstance(value, Tensor | np.ndarray):
        return value[chosen] if isinstance(value, list | tuple) and len(value) == rows else value
    axis = 1 if key == "position_ids" and value.ndim == 3 else 0
    if value.ndim == 0 or value.shape[axis] == 1:
        return value
    if value.shape[axis] != rows:
        raise RopePatchError(
            f"{key} has {value.shape[axis]} entries and the batch has {rows} rows, so it is unclear how to split "
            "it. Take it out of the batch first."
        )
    return value[:, chosen] if axis else value[chosen]


def _checked_grids(batch: Mapping[str, Any], modality: Modality) -> Array | None:
    pixels, (grids,) = batch.get(modality.pixels), to_host([batch.get(modality.grids)])
    grids = np.zeros((0, 3), int) if grids is None else grids
    if modality is AUDIO:
        check_pixels(grids if pixels is None else pixels, AUDIO, grids)
        return grids if len(grids) else None
    max_patches = _MAX_PATCHES_PER_TOKEN * tokens_of(batch).shape[:2].numel()
    patches = blocks_of(modality, grids, Scheme(0, 0, None, None, merge=1), None, max_patches).sizes.sum()
    if pixels is not None and len(pixels) != patches:
        raise RopePatchError(
            f"{modality.pixels} has {len(pixels)} rows, but {modality.grids} describes {patches} patches. Pass the "
            "batch whole, as the processor made it."
        )
    return grids if len(grids) else None


def _item_rows(batch: Mapping[str, Any], modality: Modality, grids: Array) -> Array:
    """The row of each image, video or audio."""
    counts, types, ids, mask = to_host(
        [batch.get(key) for key in (f"num_{modality.name}s", "mm_token_type_ids", "input_ids", "attention_mask")]
    )
    if counts is not None and counts.sum() == len(grids):
        return np.arange(len(counts)).repeat(counts)
    if types is not None and modality is not AUDIO:
        # Only each row's count is used, which is right even if the types are shifted against the ids.
        typed, patches = (types == modality.token_type).sum(1), grids.prod(1)
        if (item_rows := rows_by_counts(typed * (patches.sum() // max(typed.sum(), 1)), patches)) is not None:
            return item_rows
    attention_mask = mask != 0 if ids is not None and mask is not None and mask.shape == ids.shape else None
    interleaved = modality is not IMAGE and batch.get(AUDIO.grids) is not None
    candidates = [] if ids is None else _possible_blocks(modality, grids)
    found = {
        item_rows
        for blocks in candidates
        for item_rows in _rows_by_ids(Tokens(ids, attention_mask), blocks, interleaved)
    }
    if len(found) != 1:
        types_help = "" if modality is AUDIO else " or mm_token_type_ids"
        raise RopePatchError(
            f"split_batch cannot tell which rows the {len(grids)} {modality.name}s belong to. If no {modality.name} "
            f"was cut by truncation, add num_{modality.name}s, a count for each row,{types_help} to the batch."
        )
    return np.array(found.pop())


def _possible_blocks(modality: Modality, grids: Array) -> list[Blocks]:
    kinds = (QWEN2_5_AUDIO, QWEN3_AUDIO) if modality is AUDIO else (None,)
    return [blocks_of(modality, grids, Scheme(0, 0, None, None, _MERGE, audio=audio)) for audio in kinds]


def _rows_by_ids(tokens: Tokens, blocks: Blocks, interleaved: bool) -> Iterator[tuple[int, ...]]:
    """Without a model the placeholder id is unknown, so try every token that occurs and repeats often enough."""
    candidates, occurrences = np.unique(tokens.ids, return_counts=True)
    frequent = candidates[occurrences >= blocks.sizes.sum()]
    repeated = tokens.ids[:, 1:][tokens.ids[:, 1:] == tokens.ids[:, :-1]]
    for token in np.intersect1d(frequent, repeated) if blocks.sizes.max() > 1 else frequent:
        placeholders = tokens.ids == token
        rows, columns, lengths = runs(placeholders)
        row, column, length = (part[lengths.argmax()] for part in (rows, columns, lengths))
        start, end = tokens.ids[row].take([column - 1, column + length], mode="clip")
        if (placed := try_to_place(tokens, blocks, Scheme(token, token, start, end, _MERGE))) is not None:
            yield tuple(placed.item_starts()[0].tolist())
        elif interleaved:
            # A video and its audio track interrupt each other's runs of placeholders.
            in_rows = (placeholders if tokens.attention_mask is None else placeholders & tokens.attention_mask).sum(1)
            if (item_rows := rows_by_counts(in_rows, np.bincount(blocks.items, blocks.sizes))) is not None:
                yield tuple(item_rows.tolist())
