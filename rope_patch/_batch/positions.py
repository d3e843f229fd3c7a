"""Computes the four position ids of each token in a `Batch`: text, time, height and width."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.host import Array
from rope_patch._batch.media import Scheme
from rope_patch._batch.placement import Placed, Tokens, check_within_samples
from rope_patch._batch.record import Batch
from rope_patch._batch.timeline import timeline_positions

# Rows of the run table. Each slice holds the axes text, time, height and width.
_BASE, _STRIDE, _PERIOD, _FIRST, _END = slice(0, 4), slice(4, 8), slice(8, 12), 12, 13


def text_positions(
    batch: Batch, rope_delta: Tensor | None, pad: int, skip_padding: bool, given: Tensor | None
) -> Tensor:
    """Return ``[4, rows, length]`` position ids as if the batch were all text, without a host sync.

    Args:
        rope_delta: ``[2, rows, 1]``: how far the cache's next text and M-RoPE positions are ahead of its length.
        pad: The position of padding.
        skip_padding: Whether padding takes up no position.
        given: The caller's 2-D position ids.
    """
    if given is not None and rope_delta is None:
        return given.expand(4, batch.rows, -1)
    columns = torch.arange(batch.length, device=batch.device) + batch.past
    attention_mask = batch.on_device(batch.attention_mask) if skip_padding or rope_delta is not None else None
    text = columns.expand(batch.rows, -1) if attention_mask is None else attention_mask.cumsum(1) + (batch.past - 1)
    if rope_delta is not None:
        text, mrope = text + rope_delta.to(batch.device)
        positions = torch.stack([text, mrope, mrope, mrope])
    else:
        if skip_padding and batch.past_padding is not None:
            text = text - batch.on_device(batch.past_padding)
        positions = text.expand(4, -1, -1)
    if given is not None:
        # Consecutive ids need the cache's RoPE delta. Any others include it already, or are deliberate.
        consecutive = ((given == text) | (given == columns)) & (positions[1] != text)
        return torch.where(
            (consecutive if attention_mask is None else consecutive | ~attention_mask).all(1, keepdim=True),
            positions,
            given,
        )
    return positions if attention_mask is None else positions.masked_fill(~attention_mask, pad)


def media_positions(
    batch: Batch, scheme: Scheme, rope_delta: Tensor | None, pad: int, given: Tensor | None
) -> tuple[Tensor, Array]:
    """Return the position ids of a batch with images or videos, and the ``[rows, 1]`` RoPE deltas that they add."""
    assert batch.tokens is not None
    starts = batch.starts.numpy() if batch.starts is not None and batch.packed else None
    from_zero, deltas = positions_from_zero(batch.tokens, batch.media, scheme, batch.device, starts, pad)
    if given is None and not batch.past:
        return from_zero, deltas
    return text_positions(batch, rope_delta, pad, True, given) + (from_zero - from_zero[0]), deltas


def positions_from_zero(
    tokens: Tokens, media: Sequence[Placed], scheme: Scheme, device: torch.device, starts: Array | None, pad: int
) -> tuple[Tensor, Array]:
    """Like `media_positions`, but every sample starts at zero, whatever the cache or the caller's ids say."""
    if starts is not None:
        for placed in media:
            check_within_samples(placed, starts)
    if scheme.audio is not None:
        return timeline_positions(tokens, media, scheme, device, starts, pad)
    return mrope_positions(tokens, media, device, starts=starts, pad=pad)


def mrope_positions(
    tokens: Tokens, media: Sequence[Placed], device: torch.device, *, starts: Array | None = None, pad: int = 0
) -> tuple[Tensor, Array]:
    """Return ``[4, batch, seq]`` positions (text, time, height, width), and on the host ``[batch, 1]`` deltas.

    The host splits the batch into runs of text, padding or one block, and computes each run's first position. The
    device then applies one formula to every token and axis: ``base + index_in_run // stride % period``.

    A row's RoPE delta is how far its next M-RoPE position is ahead of its next text position.

    Args:
        starts: ``[batch, seq]``, True where a packed sample begins and positions go back to zero.
        pad: The position of padding.
    """
    batch, length = tokens.ids.shape
    total = batch * length
    if total == 0:
        return torch.zeros(4, batch, length, dtype=torch.long, device=device), np.zeros((batch, 1), np.int64)
    table, intervals, deltas = _runs(tokens, media, starts, pad)
    runs = torch.from_numpy(table).to(device, non_blocking=True)
    index = torch.arange(total, device=device)
    run = torch.bucketize(index, runs[_END], right=True)
    base, stride, period, first = runs[:_END].index_select(1, run).split_with_sizes((4, 4, 4, 1))
    positions = torch.div(index - first, stride, rounding_mode="trunc").fmod_(period)
    if intervals is not None:
        positions[1] = positions[1] * torch.from_numpy(intervals).to(device, non_blocking=True)[run]
    return positions.add_(base).view(4, batch, length), deltas


def _runs(tokens: Tokens, media: Sequence[Placed], starts: Array | None, pad: int) -> tuple[Array, Array | None, Array]:
    """Return the run table with a column for each run, each run's time step, and each row's RoPE delta."""
    batch, length = tokens.ids.shape
    total = batch * length
    restarts = np.zeros(total + 1, bool)
    if starts is not None:
        restarts[:-1] = starts.ravel()
    restarts[::length] = True
    run_starts = restarts.copy()
    attention_mask = None if tokens.attention_mask is None else tokens.attention_mask.ravel()
    if attention_mask is not None:
        run_starts[1:-1] |= attention_mask[1:] != attention_mask[:-1]
    for placed in media:
        run_starts[placed.first] = run_starts[placed.end] = True
    edges = run_starts.nonzero()[0]
    first, end, count = edges[:-1], edges[1:], len(edges) - 1

    table = np.ones((_END + 1, count), np.int64)
    table[_FIRST], table[_END], table[_PERIOD] = first, end, total
    # How far each run moves the text position and the M-RoPE position.
    steps = np.empty((2, count), np.int64)
    steps[:] = end - first
    intervals = None
    for placed in media:
        at = first.searchsorted(placed.first)
        shapes = placed.blocks.shapes
        frames, height, width = shapes[:, 0], shapes[:, 1], shapes[:, 2]
        if placed.blocks.intervals is not None:
            intervals = np.ones(count, np.float32)
            intervals[at] = placed.blocks.intervals
            frames = ((frames - 1).astype(np.float32) * placed.blocks.intervals).astype(np.int64) + 1
        stride, period = table[_STRIDE], table[_PERIOD]
        stride[1][at], stride[2][at], period[2][at], period[3][at] = height * width, width, height, width
        steps[1][at] = np.maximum(np.maximum(height, width), frames)
    if attention_mask is not None:
        padding = (~attention_mask[first]).nonzero()[0]
        steps[:, padding] = 0

    totals = steps.cumsum(1)
    base = totals - steps
    # Both counts only grow, so a running maximum carries each sample's origin to its end.
    origin = np.maximum.accumulate(base * restarts[first], 1)
    base -= origin
    table[0], table[1:4] = base[0], base[1]
    if attention_mask is not None:
        table[_BASE, padding], table[_PERIOD, padding] = pad, 1
    totals -= origin
    return table, intervals, (totals[1] - totals[0])[end % length == 0, None]
