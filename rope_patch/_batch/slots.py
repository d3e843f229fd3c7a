"""Which placeholder tokens hold which image, and which are only text that a model wrote."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rope_patch._batch.host import Array
from rope_patch._batch.media import Blocks, Modality, Scheme
from rope_patch._errors import RopePatchError

_SPLIT_ADVICE = "rope_patch.split_batch(batch, n) cuts a batch by its grids."


@dataclass
class Tokens:
    """A batch on the host. Every array is [batch, seq]."""

    ids: Array
    real: Array | None = None
    # What the caller says of the tokens. Neither is believed unless it agrees with the ids and the grids.
    types: Array | None = None
    prompt_columns: int | None = None


@dataclass
class Placed:
    blocks: Blocks
    # [batch, seq]: the tokens that take a feature of the tower.
    slots: Array
    # Where each block begins in the flattened batch.
    first: Array
    # How many placeholders are plain text.
    as_text: int

    def item_starts(self) -> tuple[Array, Array]:
        """The row and the column in which each image or video begins."""
        leading = self.blocks.items.searchsorted(np.arange(len(self.blocks.grids)))
        return np.divmod(self.first[leading], self.slots.shape[1])


def place(tokens: Tokens, blocks: Blocks, scheme: Scheme) -> Placed:
    """Give each block its run of placeholders, or raise `RopePatchError`."""
    if (placed := try_to_place(tokens, blocks, scheme)) is None:
        raise RopePatchError(_describe_misfit(tokens, blocks, scheme))
    return placed


def try_to_place(tokens: Tokens, blocks: Blocks, scheme: Scheme) -> Placed | None:
    placeholders = tokens.ids == scheme.token(blocks.modality)
    for slots in _readings(tokens, placeholders, blocks, scheme):
        if (first := _fit(slots, blocks.sizes)) is not None and _masked_whole(tokens.real, slots, blocks.sizes):
            return Placed(blocks, slots, first, int(np.count_nonzero(placeholders) - np.count_nonzero(slots)))
    return None


def check_pixels(pixels: Any, modality: Modality, grids: Array, placed: Placed | None = None) -> None:
    """Raise unless there is one pixel row for each patch of the grids."""
    patches = grids.reshape(-1, 3).prod(1)
    rows, wanted = pixels.shape[:-1].numel() if pixels.numel() else 0, int(patches.sum())
    if rows == wanted:
        return
    where = ""
    if wanted:
        item = min(int(patches.cumsum().searchsorted(rows, side="right")), len(patches) - 1)
        fate = "run out in" if rows < wanted else "go on past"
        where = f": they {fate} {modality.name} {item}, of {patches[item]} patches"
        where += "" if placed is None else f", in row {placed.item_starts()[0][item]} of the batch"
    raise RopePatchError(
        f"{modality.pixels} has {rows} rows, but {modality.grids} describes {wanted} patches{where}. Most likely "
        f"{modality.pixels} was split evenly among samples, though it has a row for each patch and {modality.name}s "
        f"differ in size. {_SPLIT_ADVICE}"
    )


def runs(marked: Array) -> tuple[Array, Array, Array]:
    """The row, first column and length of each unbroken run of True."""
    rows, columns = np.diff(marked, axis=1, prepend=False, append=False).nonzero()
    return rows[::2], columns[::2], columns[1::2] - columns[::2]


def _readings(tokens: Tokens, placeholders: Array, blocks: Blocks, scheme: Scheme) -> Iterator[Array]:
    """Sets of placeholders that may be the slots, the best founded first. A clean batch needs only the first."""
    live = placeholders if tokens.real is None else placeholders & tokens.real
    yield live
    if tokens.prompt_columns is not None:
        yield live & (np.arange(live.shape[1]) < tokens.prompt_columns)
    if tokens.types is not None and tokens.types.shape == live.shape:
        typed = tokens.types == blocks.modality.token_type
        # Types that have drifted off the placeholders say nothing about them.
        if typed.any() and not (typed & ~live).any():
            yield typed
    rows, columns, lengths = runs(live)
    opened, closed = _markers(tokens.ids, rows, columns, lengths, scheme)
    # A longer run between both markers is never called text: that is what a lost image looks like.
    for kept in (opened & closed, opened & closed & (lengths > 1)):
        slots = np.zeros_like(live)
        slots[live] = kept.repeat(lengths)
        yield slots
    # The mask may hide an image, which still takes its features.
    yield placeholders


def _masked_whole(real: Array | None, slots: Array, sizes: Array) -> bool:
    """Whether the mask hides each block wholly or not at all."""
    if real is None or (shown := real[slots]).all():
        return True
    return not (np.add.reduceat(shown.astype(np.int64), sizes.cumsum() - sizes) % sizes).any()


def _markers(ids: Array, rows: Array, columns: Array, lengths: Array, scheme: Scheme) -> tuple[Array, Array]:
    """Whether each run follows a vision-start token, and whether a vision-end token follows it."""
    before, after = ids[rows, np.maximum(columns - 1, 0)], ids[rows, np.minimum(columns + lengths, ids.shape[1] - 1)]
    return before == scheme.start_token, after == scheme.end_token


def _fit(slots: Array, sizes: Array) -> Array | None:
    """Where each block begins, if the blocks fill the slots exactly and none has a gap or spans two rows."""
    at, ends = slots.ravel().nonzero()[0], sizes.cumsum()
    if len(at) != (ends[-1] if len(ends) else 0):
        return None
    first = at[ends - sizes]
    broken = (at[ends - 1] - first >= sizes) | (first % slots.shape[1] + sizes > slots.shape[1])
    return None if np.count_nonzero(broken) else first


def _describe_misfit(tokens: Tokens, blocks: Blocks, scheme: Scheme) -> str:
    name, grids, sizes = blocks.modality.name, blocks.modality.grids, blocks.sizes
    real = np.ones(tokens.ids.shape, bool) if tokens.real is None else tokens.real
    live = ((tokens.ids == scheme.token(blocks.modality)) & real)[:, : tokens.prompt_columns]
    found = runs(live)
    marked = np.logical_or(*_markers(tokens.ids, *found, scheme))
    totals = f"In all there are {live.sum()} {name} placeholders, and {grids} calls for {sizes.sum()}."
    truncation = (
        f"Most likely truncation cut into the {name}: raise max_length (SFTConfig, the processor) or "
        f"max_prompt_length (GRPOConfig) or set it to None, or use smaller {name}s."
    )
    mix_up = f"the grids are not those of these rows. {_SPLIT_ADVICE}"
    block = 0
    for row, column, length in zip(*(part[marked] if marked.any() else part for part in found), strict=True):
        start = f"Row {row} has {length} {name} placeholders from column {column}"
        left = length
        while block < len(sizes) and left >= sizes[block]:
            left, block = left - sizes[block], block + 1
        if left == 0:
            continue
        if left < length:
            block -= 1
        elif block == len(sizes):
            return f"{start}, but 0 are left to fill: no {name} remains for them. {totals} Most likely {mix_up}"
        item = blocks.items[block]
        start += f", but {grids}[{item}] = {blocks.grids[item].tolist()} needs {sizes[block]}. {totals}"
        return f"{start} {truncation} Otherwise {mix_up}" if left == length else f"{start} Most likely {mix_up}"
    # Only a row that reaches the full length can have been truncated.
    lengths = real[:, : tokens.prompt_columns].sum(1)
    suspects = ", ".join(f"row {row} has {live[row].sum()}" for row in np.flatnonzero(lengths == lengths.max()))
    return (
        f"The placeholders cannot be matched to the {name}s. {totals} Of the longest rows, with {lengths.max()} "
        f"tokens, {suspects}. {truncation} Otherwise {mix_up}"
    )
