"""Splits a batch with images, videos or audio into micro-batches."""

from collections.abc import Iterator, Mapping
from itertools import chain, pairwise
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from rope_patch._batch.arguments import TYPES, Arguments, tokens_of
from rope_patch._batch.host import Array, to_host
from rope_patch._batch.media import AUDIO, IMAGE, MODALITIES, QWEN2_5_AUDIO, QWEN3_AUDIO, Modality, Scheme, blocks_of
from rope_patch._batch.placement import Tokens, check_pixels, runs, try_to_place
from rope_patch._errors import RopePatchError
from rope_patch._models.adapters import DEFAULT, Item, MediaAdapter, items_per_row, join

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
    media = {modality: items_by_row(batch, modality) for modality in MODALITIES}
    # Without this mask, spectrograms belong to another kind of model, which has one for each row.
    if batch.get(AUDIO.grids) is not None:
        media[AUDIO] = items_by_row(batch, AUDIO)
    media_keys = {key for kind, by_row in media.items() for key in (DEFAULT.keys(kind) if any(by_row) else kind.keys)}
    parts = []
    for start, end in pairwise(edges):
        chosen = slice(start, end)
        parts.append({key: _slice_rows(key, batch[key], rows, chosen) for key in batch if key not in media_keys})
        for by_row in media.values():
            parts[-1].update(join(chain(*by_row[chosen])))
    return parts


def items_by_row(batch: Arguments, modality: Modality) -> list[list[Item]]:
    """Return each row's items from what the batch itself says, without a model. Raises if that takes a guess."""
    name, pixels, (rows, length) = modality.name, batch.get(modality.pixels), tokens_of(batch).shape[:2]
    grids, counts, types = to_host([batch.get(key) for key in (modality.grids, f"num_{name}s", TYPES)])
    if not isinstance(pixels, Tensor | None):
        raise RopePatchError(f"split_batch needs {modality.pixels} as one tensor. Pass return_tensors='pt'.")
    if grids is None and pixels is not None and pixels.ndim > 2 and (modality is IMAGE or len(pixels)):
        if modality is not IMAGE and pixels.ndim != 5:
            raise RopePatchError(
                f"split_batch cannot take this model's videos apart: they have no grids, and {modality.pixels} is not "
                "[videos, frames, channels, height, width]. Call the processor once for each micro-batch."
            )
        padded_rows = modality is IMAGE and pixels.ndim == 5 and batch.get("pixel_attention_mask") is not None
        found = MediaAdapter(padded_rows).by_row(batch, modality, None if padded_rows else counts)
        if found is None or len(found) != rows:
            raise RopePatchError(
                f"split_batch cannot tell which rows the {len(pixels)} entries of {modality.pixels} belong to. Add "
                f"num_{name}s to the batch, with the number of those entries for each row."
            )
        return found
    grids = np.zeros((0, 3), int) if grids is None else grids
    if modality is not AUDIO and len(grids):  # This raises if a grid is malformed.
        blocks_of(modality, grids, Scheme(0, 0, None, None, 1), None, _MAX_PATCHES_PER_TOKEN * rows * length)
    if pixels is not None:
        check_pixels(pixels.flatten(1) if len(pixels) else pixels, modality, grids)
    if not len(grids):
        return [[]] * rows
    # Only each row's count of the types is used, which is right even if they are shifted against the ids.
    tokens = None if types is None or modality is AUDIO else (types == modality.token_type).sum(1)
    counts = counts if counts is not None and counts.sum() == len(grids) else None
    found = None if counts is None and tokens is None else DEFAULT.by_row(batch, modality, counts, tokens)
    if found is None and len(possible := set(_counts_from_ids(batch, modality, grids))) == 1:
        found = DEFAULT.by_row(batch, modality, possible.pop())
    if found is None or len(found) != rows:
        raise RopePatchError(
            f"split_batch cannot tell which rows the {len(grids)} {name}s belong to. If no {name} was cut by "
            f"truncation, add num_{name}s to the batch, with a count for each row."
        )
    return found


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


def _counts_from_ids(batch: Arguments, modality: Modality, grids: Array) -> Iterator[tuple[int, ...]]:
    """Yield each row's number of items, for every token that could be the placeholder. Without a model, any could."""
    ids, mask = to_host([batch.get("input_ids"), batch.get("attention_mask")])
    if ids is None:
        return
    mask = mask != 0 if mask is not None and mask.shape == ids.shape else np.ones(ids.shape, bool)
    candidates, occurrences = np.unique(ids, return_counts=True)
    for audio in (QWEN2_5_AUDIO, QWEN3_AUDIO) if modality is AUDIO else (None,):
        blocks = blocks_of(modality, grids, Scheme(0, 0, None, None, _MERGE, audio=audio))
        frequent, repeated = candidates[occurrences >= blocks.sizes.sum()], ids[:, 1:][ids[:, 1:] == ids[:, :-1]]
        for token in np.intersect1d(frequent, repeated) if blocks.sizes.max() > 1 else frequent:
            rows, columns, lengths = runs(ids == token)
            row, column, length = (part[lengths.argmax()] for part in (rows, columns, lengths))
            start, end = ids[row].take([column - 1, column + length], mode="clip")
            if placed := try_to_place(Tokens(ids, mask), blocks, Scheme(token, token, start, end, _MERGE)):
                yield tuple(np.bincount(placed.item_starts()[0], minlength=len(ids)))
            elif modality is not IMAGE and batch.get(AUDIO.grids) is not None:
                # A video and its audio track interrupt each other's runs of placeholders, so only counts are left.
                in_rows, sizes = ((ids == token) & mask).sum(1), np.bincount(blocks.items, blocks.sizes)
                if in_rows.sum() == sizes.sum() and (counts := items_per_row(in_rows, sizes)) is not None:
                    yield tuple(counts)
