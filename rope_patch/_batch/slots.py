"""Which placeholder tokens hold which image, and which are only text that a model wrote."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rope_patch._batch.host import Array
from rope_patch._batch.media import AUDIO, IMAGE, VIDEO, Blocks, Modality, Scheme
from rope_patch._errors import RopePatchError

_SPLIT_ADVICE = "rope_patch.split_batch(batch, n) cuts a batch by its grids."


@dataclass
class Tokens:
    """A batch on the host. Every array is [batch, seq]."""

    ids: Array
    attention_mask: Array | None = None
    # What the caller says of the tokens. Neither is believed unless it agrees with the ids and the grids.
    types: Array | None = None
    prompt_length: int | None = None


@dataclass
class Placed:
    blocks: Blocks
    # [batch, seq]: the tokens that take a feature of the tower.
    slots: Array
    # Where each block begins in the flattened batch, and where the next token is. Only a video and its soundtrack
    # have other tokens in between: each other's.
    first: Array
    end: Array
    # How many placeholders are plain text.
    as_text: int

    def item_starts(self) -> tuple[Array, Array]:
        """The row and the column in which each image or video begins."""
        leading = self.blocks.items.searchsorted(np.arange(len(self.blocks.grids)))
        return np.divmod(self.first[leading], self.slots.shape[1])

    def interleaved(self) -> Array:
        """How many tokens of another modality lie in each block."""
        return self.end - self.first - self.blocks.sizes


def place(tokens: Tokens, blocks: Blocks, scheme: Scheme) -> Placed:
    """Give each block its run of placeholders, or raise `RopePatchError`."""
    if (placed := try_to_place(tokens, blocks, scheme)) is None:
        raise RopePatchError(_describe_misfit(tokens, blocks, scheme))
    return placed


def try_to_place(tokens: Tokens, blocks: Blocks, scheme: Scheme) -> Placed | None:
    placeholders = tokens.ids == scheme.token(blocks.modality)
    others = _may_interleave(tokens, blocks.modality, scheme)
    for slots in _readings(tokens, placeholders, blocks, scheme):
        if (edges := _fit(slots, blocks.sizes, others)) is not None and _masked_whole(
            tokens.attention_mask, slots, blocks.sizes
        ):
            return Placed(blocks, slots, *edges, int(np.count_nonzero(placeholders) - np.count_nonzero(slots)))
    return None


def marked_run(tokens: Tokens, modality: Modality, scheme: Scheme) -> tuple[int, int] | None:
    """The row and column of the first placeholders between two markers that the caller has not called text."""
    live = tokens.ids == scheme.token(modality)
    if not np.count_nonzero(live[:, : tokens.prompt_length]):
        return None
    if tokens.types is not None and tokens.types.shape == live.shape:
        live &= tokens.types != 0
    live = (live if tokens.attention_mask is None else live & tokens.attention_mask)[:, : tokens.prompt_length]
    rows, columns, _, opened, closed = _runs_and_markers(tokens, live, modality, scheme)
    return next(zip(rows[opened & closed], columns[opened & closed], strict=True), None)


def check_pixels(pixels: Any, modality: Modality, grids: Array, placed: Placed | None = None) -> None:
    """Raise unless there is one pixel row for each patch of the grids."""
    if modality is AUDIO:
        if len(pixels) != len(grids):
            raise RopePatchError(
                f"{AUDIO.pixels} has {len(pixels)} audios, but {AUDIO.grids} has {len(grids)}. {_SPLIT_ADVICE}"
            )
        return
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


def check_unbroken(placed: Placed, starts: Array) -> None:
    """Raise if one of the ``[batch, seq]`` starts of packed samples lies inside a block."""
    at = np.append(starts.ravel().nonzero()[0], starts.size)
    following = at[at.searchsorted(placed.first, side="right")]
    if (broken := (following < placed.end).nonzero()[0]).size:
        block, first = broken[0], placed.first[broken[0]]
        raise RopePatchError(
            f"In row {first // starts.shape[1]}, position_ids start a new sample after {following[block] - first} of "
            f"the {placed.end[block] - first} tokens of {placed.blocks.modality.name} {placed.blocks.items[block]}. "
            "2-D position_ids count every token of a sample: pack whole samples, or pass 4-row ids (text, t, h, w)."
        )


def runs(marked: Array) -> tuple[Array, Array, Array]:
    """The row, first column and length of each unbroken run of True."""
    rows, columns = np.diff(marked, axis=1, prepend=False, append=False).nonzero()
    return rows[::2], columns[::2], columns[1::2] - columns[::2]


def _readings(tokens: Tokens, placeholders: Array, blocks: Blocks, scheme: Scheme) -> Iterator[Array]:
    """Sets of placeholders that may be the slots, the best founded first. A clean batch needs only the first."""
    live = placeholders if tokens.attention_mask is None else placeholders & tokens.attention_mask
    yield live
    if tokens.prompt_length is not None:
        yield live & (np.arange(live.shape[1]) < tokens.prompt_length)
    if tokens.types is not None and tokens.types.shape == live.shape:
        typed = tokens.types == blocks.modality.token_type
        # Types that have drifted off the placeholders say nothing about them.
        if typed.any() and not (typed & ~live).any():
            yield typed
    _, _, lengths, opened, closed = _runs_and_markers(tokens, live, blocks.modality, scheme)
    # A longer run between both markers is never called text: that is what a lost image looks like.
    for kept in (opened & closed, opened & closed & (lengths > 1)):
        slots = np.zeros_like(live)
        slots[live] = kept.repeat(lengths)
        yield slots
    # The mask may hide an image, which still takes its features.
    yield placeholders


def _masked_whole(attention_mask: Array | None, slots: Array, sizes: Array) -> bool:
    """Whether the mask hides each block wholly or not at all."""
    if attention_mask is None or (shown := attention_mask[slots]).all():
        return True
    return not (np.add.reduceat(shown.astype(np.int64), sizes.cumsum() - sizes) % sizes).any()


def _may_interleave(tokens: Tokens, modality: Modality, scheme: Scheme) -> Array | None:
    """The tokens that may lie within this modality's blocks."""
    if scheme.audio is None or modality is IMAGE:
        return None
    return tokens.ids == scheme.token(VIDEO if modality is AUDIO else AUDIO)


def _runs_and_markers(tokens: Tokens, live: Array, modality: Modality, scheme: Scheme) -> tuple[Array, ...]:
    """Each run's row, column and number of placeholders, and whether a marker opens it and whether one closes it."""
    ids, others = tokens.ids, _may_interleave(tokens, modality, scheme)
    rows, columns, lengths = runs(live if others is None else live | others[:, : live.shape[1]])
    before, after = ids[rows, np.maximum(columns - 1, 0)], ids[rows, np.minimum(columns + lengths, ids.shape[1] - 1)]
    opened = np.any([before == start for start, _ in scheme.markers()], 0)
    closed = np.any([after == end for _, end in scheme.markers()], 0)
    if others is not None:
        count = live.cumsum(1)
        lengths = count[rows, columns + lengths - 1] - count[rows, columns] + live[rows, columns]
    return tuple(part[lengths > 0] for part in (rows, columns, lengths, opened, closed))


def _fit(slots: Array, sizes: Array, others: Array | None) -> tuple[Array, Array] | None:
    """Where each block begins and ends, if they fill the slots exactly and none has a gap or spans two rows."""
    kept = None if others is None else (~others).ravel().nonzero()[0]
    at, ends = (slots.ravel() if kept is None else slots.ravel()[kept]).nonzero()[0], sizes.cumsum()
    if len(at) != (ends[-1] if len(ends) else 0):
        return None
    first, last, width = at[ends - sizes], at[ends - 1], slots.shape[1]
    gaps, end = last - first >= sizes, last + 1
    if kept is not None:
        first, last, end = kept[first], kept[last], np.append(kept, slots.size)[end]
    row_ends = first - first % width + width
    return None if np.count_nonzero(gaps | (last >= row_ends)) else (first, np.minimum(end, row_ends))


def _describe_misfit(tokens: Tokens, blocks: Blocks, scheme: Scheme) -> str:
    name, grids, sizes = blocks.modality.name, blocks.modality.grids, blocks.sizes
    attention_mask = np.ones(tokens.ids.shape, bool) if tokens.attention_mask is None else tokens.attention_mask
    live = ((tokens.ids == scheme.token(blocks.modality)) & attention_mask)[:, : tokens.prompt_length]
    *found, opened, closed = _runs_and_markers(tokens, live, blocks.modality, scheme)
    marked = opened | closed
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
        start += f", but {blocks.describe(blocks.items[block])} needs {sizes[block]}. {totals}"
        return f"{start} {truncation} Otherwise {mix_up}" if left == length else f"{start} Most likely {mix_up}"
    # Only a row that reaches the full length can have been truncated.
    lengths = attention_mask[:, : tokens.prompt_length].sum(1)
    suspects = ", ".join(f"row {row} has {live[row].sum()}" for row in np.flatnonzero(lengths == lengths.max()))
    return (
        f"The placeholders cannot be matched to the {name}s. {totals} Of the longest rows, with {lengths.max()} "
        f"tokens, {suspects}. {truncation} Otherwise {mix_up}"
    )
