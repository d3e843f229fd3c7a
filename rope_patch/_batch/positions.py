"""Computes the four position ids of each token in a `Batch`: text, time, height and width."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rope_patch._batch.host import Array
from rope_patch._batch.media import Scheme
from rope_patch._batch.mrope import mrope_positions
from rope_patch._batch.record import Batch
from rope_patch._batch.slots import Placed, Tokens, check_unbroken
from rope_patch._batch.timeline import timeline_positions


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
            check_unbroken(placed, starts)
    if scheme.audio is not None:
        return timeline_positions(tokens, media, scheme, device, starts, pad)
    return mrope_positions(tokens, media, device, starts=starts, pad=pad)
