"""Matches each image, video and audio of a call with its placeholder tokens, and raises if they do not fit.

A slot is a placeholder token that receives an encoder's feature. Any other placeholder is text, such as one that a
model generated.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rope_patch._batch.arguments import TYPES, Arguments, encoded, has_features, has_mrope_ids
from rope_patch._batch.host import Array
from rope_patch._batch.media import AUDIO, IMAGE, VIDEO, Blocks, Modality, Scheme, blocks_of
from rope_patch._errors import RopePatchError

# Grids of up to this many tokens are compared with the ids in detail, so that the error can say where they differ.
_MAX_DESCRIBED_TOKENS = 2**20
_SPLIT_ADVICE = "Keep the processor's batch whole, or split that with rope_patch.split_batch(batch, n)."


@dataclass
class Tokens:
    """A batch's tokens on the host. Every array is ``[batch, seq]``."""

    ids: Array
    attention_mask: Array | None = None
    # Hints from the caller. They are used only if they agree with the ids and the grids.
    types: Array | None = None
    prompt_length: int | None = None


@dataclass
class Placed:
    """One modality's blocks, and where they are in the batch."""

    blocks: Blocks
    # [batch, seq]: True at the tokens that receive a feature from the encoder.
    slots: Array
    # Each block's start and exclusive end in the flattened batch. Only a video and its audio track have other tokens
    # in between, namely each other's.
    first: Array
    end: Array
    # How many placeholders are plain text.
    as_text: int

    def item_starts(self) -> tuple[Array, Array]:
        """The row and the column at which each image or video starts."""
        leading = self.blocks.items.searchsorted(np.arange(len(self.blocks.grids)))
        return np.divmod(self.first[leading], self.slots.shape[1])

    def interleaved(self) -> Array:
        """For each block, the number of tokens of another modality inside it."""
        return self.end - self.first - self.blocks.sizes


def keys_to_read(scheme: Scheme) -> tuple[str, ...]:
    return TYPES, scheme.seconds_key, *(modality.grids for modality in scheme.modalities)


def place_media(
    arguments: Arguments, tokens: Tokens, host: dict[str, Any], scheme: Scheme, past: int
) -> tuple[Placed, ...]:
    """Locate each modality's blocks. `host` holds the arguments named by `keys_to_read`, synced to the host."""
    grids = {modality: grid for modality in scheme.modalities if (grid := host[modality.grids]) is not None}
    upstream_finds_them = True
    if scheme.video_markers is not None and VIDEO in grids:
        _mark_video_frames(tokens, scheme, IMAGE in grids)
        upstream_finds_them = IMAGE not in grids and arguments.get("input_ids") is not None
    # Callers that pass M-RoPE ids may lay out, prune or mask an image's tokens as they like.
    if has_mrope_ids(arguments) and upstream_finds_them:  # noqa: SIM102
        if all(_counts_agree(arguments, tokens, grids, modality, scheme) for modality in scheme.modalities):
            return ()
    if past and not has_features(arguments) and not _has_media_types(tokens):
        return ()  # This call continues a cache, and the grids belong to its prompt.
    media = []
    for modality in scheme.modalities:
        if (grid := grids.get(modality)) is None:
            if has_features(arguments, modality):
                raise RopePatchError(
                    f"The call has {modality.name} pixels or features but no {modality.grids}, and the positions "
                    "depend on it. Pass on everything that the processor returns."
                )
            continue
        if not has_features(arguments, modality) and not _find_merged_features(tokens, modality, scheme):
            if arguments.get("input_ids") is not None or not grid.size or modality is AUDIO:
                continue  # Grids with neither pixels nor placeholders are left over, and harmless.
            raise RopePatchError(
                f"inputs_embeds came with {modality.grids}, but nothing says which of its {tokens.ids.shape[1]} "
                f"columns hold the {modality.name}s. Pass {TYPES} of the same length, or position_ids from "
                "get_rope_index."
            )
        blocks = blocks_of(
            modality, grid, scheme, host[scheme.seconds_key], max(tokens.ids.size, _MAX_DESCRIBED_TOKENS)
        )
        media.append(place(tokens, blocks, scheme))
        if (pixels := arguments.get(modality.pixels)) is not None:
            check_pixels(pixels, modality, blocks.grids, media[-1])
    return tuple(placed for placed in media if len(placed.first))


def types_agree(tokens: Tokens, placed: Placed) -> bool:
    """Whether the caller's token types mark exactly this modality's slots."""
    if tokens.types is None or tokens.types.shape != tokens.ids.shape:
        return False
    differ = (tokens.types == placed.blocks.modality.token_type) != placed.slots
    return not np.count_nonzero(differ if tokens.attention_mask is None else differ & tokens.attention_mask)


def _mark_video_frames(tokens: Tokens, scheme: Scheme, has_images: bool) -> None:
    """Some families write video frames with the image placeholder. Replace it by the video placeholder there."""
    assert scheme.video_markers is not None
    frames = tokens.ids == scheme.image_token
    if has_images:
        columns = np.arange(1, frames.shape[1] + 1)
        opened, closed = (np.maximum.accumulate(columns * (tokens.ids == token), 1) for token in scheme.video_markers)
        frames &= opened > closed
    tokens.ids = np.where(frames, scheme.video_token, tokens.ids)


def _counts_agree(
    arguments: Arguments, tokens: Tokens, grids: dict[Modality, Array], modality: Modality, scheme: Scheme
) -> bool:
    placeholders = np.count_nonzero(tokens.ids == scheme.token(modality))
    if (output := encoded(arguments, modality)) is not None:
        return placeholders == sum(map(len, output.pooler_output))
    if (pixels := arguments.get(modality.pixels)) is None:
        return True
    if modality is AUDIO:
        return modality in grids and placeholders == blocks_of(modality, grids[modality], scheme).sizes.sum()
    patches = grids[modality].prod(-1).sum() if modality in grids else None
    return patches == pixels.shape[:-1].numel() == placeholders * scheme.merge**2


def _has_media_types(tokens: Tokens) -> bool:
    return tokens.types is not None and bool(tokens.types[:, -tokens.ids.shape[1] :].any())


def _find_merged_features(tokens: Tokens, modality: Modality, scheme: Scheme) -> bool:
    """Whether the modality's tokens can be found. If its features are merged already, only token types show them."""
    token = scheme.token(modality)
    if np.count_nonzero(tokens.ids == token):
        return True
    if tokens.types is None or tokens.types.shape != tokens.ids.shape:
        return False
    typed = tokens.types == modality.token_type
    tokens.ids = np.where(typed, token, tokens.ids)
    return bool(typed.any())


def place(tokens: Tokens, blocks: Blocks, scheme: Scheme) -> Placed:
    """Match each block with a run of placeholders, or raise `RopePatchError`."""
    if (placed := try_to_place(tokens, blocks, scheme)) is None:
        raise RopePatchError(_describe_mismatch(tokens, blocks, scheme))
    return placed


def try_to_place(tokens: Tokens, blocks: Blocks, scheme: Scheme) -> Placed | None:
    placeholders = tokens.ids == scheme.token(blocks.modality)
    others = _interleaved_tokens(tokens, blocks.modality, scheme)
    for slots in _candidate_slots(tokens, placeholders, blocks, scheme):
        if (edges := _fit(slots, blocks.sizes, others)) is not None and _masks_whole_blocks(
            tokens.attention_mask, slots, blocks.sizes
        ):
            return Placed(blocks, slots, *edges, int(np.count_nonzero(placeholders) - np.count_nonzero(slots)))
    return None


def unfilled_run(arguments: Arguments, tokens: Tokens, scheme: Scheme) -> tuple[Modality, int, int] | None:
    """The modality, row and column of the first run of placeholders between markers that has no data to fill it."""
    for modality in scheme.modalities if arguments.get("inputs_embeds") is None else ():
        if has_features(arguments, modality) or not (found := tokens.ids == scheme.token(modality)).any():
            continue
        if tokens.types is not None and tokens.types.shape == found.shape:
            found &= tokens.types != 0
        if tokens.attention_mask is not None:
            found &= tokens.attention_mask
        rows, columns, _, opened, closed = _runs_and_markers(tokens, found[:, : tokens.prompt_length], modality, scheme)
        if (marked := opened & closed).any():
            return modality, rows[marked][0], columns[marked][0]
    return None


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


def check_within_samples(placed: Placed, starts: Array) -> None:
    """Raise if a packed sample starts inside a block. `starts` is ``[batch, seq]``."""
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


def _candidate_slots(tokens: Tokens, placeholders: Array, blocks: Blocks, scheme: Scheme) -> Iterator[Array]:
    """Yield the sets of placeholders that could be the slots, most reliable first. A clean batch matches the first."""
    unmasked = placeholders if tokens.attention_mask is None else placeholders & tokens.attention_mask
    yield unmasked
    if tokens.prompt_length is not None:
        yield unmasked & (np.arange(unmasked.shape[1]) < tokens.prompt_length)
    if tokens.types is not None and tokens.types.shape == unmasked.shape:
        typed = tokens.types == blocks.modality.token_type
        # Token types that are misaligned with the placeholders are ignored.
        if typed.any() and not (typed & ~unmasked).any():
            yield typed
    _, _, lengths, opened, closed = _runs_and_markers(tokens, unmasked, blocks.modality, scheme)
    # A run of several placeholders between both markers is never treated as text, because a lost image looks like that.
    for kept in (opened & closed, opened & closed & (lengths > 1)):
        slots = np.zeros_like(unmasked)
        slots[unmasked] = kept.repeat(lengths)
        yield slots
    # An image that the attention mask hides still receives its features.
    yield placeholders


def _masks_whole_blocks(attention_mask: Array | None, slots: Array, sizes: Array) -> bool:
    """Whether the attention mask hides each block either completely or not at all."""
    if attention_mask is None or (visible := attention_mask[slots]).all():
        return True
    return not (np.add.reduceat(visible.astype(np.int64), sizes.cumsum() - sizes) % sizes).any()


def _interleaved_tokens(tokens: Tokens, modality: Modality, scheme: Scheme) -> Array | None:
    """The tokens that may appear inside this modality's blocks: a video and its audio track alternate."""
    if scheme.audio is None or modality is IMAGE:
        return None
    return tokens.ids == scheme.token(VIDEO if modality is AUDIO else AUDIO)


def _runs_and_markers(tokens: Tokens, unmasked: Array, modality: Modality, scheme: Scheme) -> tuple[Array, ...]:
    """Each run's row, column and number of placeholders, and whether a marker opens it and whether one closes it."""
    ids, others = tokens.ids, _interleaved_tokens(tokens, modality, scheme)
    rows, columns, lengths = runs(unmasked if others is None else unmasked | others[:, : unmasked.shape[1]])
    before, after = ids[rows, np.maximum(columns - 1, 0)], ids[rows, np.minimum(columns + lengths, ids.shape[1] - 1)]
    opened = np.any([before == start for start, _ in scheme.markers()], 0)
    closed = np.any([after == end for _, end in scheme.markers()], 0)
    if others is not None:
        count = unmasked.cumsum(1)
        lengths = count[rows, columns + lengths - 1] - count[rows, columns] + unmasked[rows, columns]
    return tuple(part[lengths > 0] for part in (rows, columns, lengths, opened, closed))


def _fit(slots: Array, sizes: Array, others: Array | None) -> tuple[Array, Array] | None:
    """The start and end of each block, or None unless the blocks fill the slots exactly, without gaps or row breaks."""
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


def _describe_mismatch(tokens: Tokens, blocks: Blocks, scheme: Scheme) -> str:
    name, grids, sizes = blocks.modality.name, blocks.modality.grids, blocks.sizes
    attention_mask = np.ones(tokens.ids.shape, bool) if tokens.attention_mask is None else tokens.attention_mask
    unmasked = ((tokens.ids == scheme.token(blocks.modality)) & attention_mask)[:, : tokens.prompt_length]
    *found, opened, closed = _runs_and_markers(tokens, unmasked, blocks.modality, scheme)
    marked = opened | closed
    totals = f"In all there are {unmasked.sum()} {name} placeholders, and {grids} calls for {sizes.sum()}."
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
    suspects = ", ".join(f"row {row} has {unmasked[row].sum()}" for row in np.flatnonzero(lengths == lengths.max()))
    return (
        f"The placeholders cannot be matched to the {name}s. {totals} Of the longest rows, with {lengths.max()} "
        f"tokens, {suspects}. {truncation} Otherwise {mix_up}"
    )
