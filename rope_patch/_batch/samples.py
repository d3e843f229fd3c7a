"""Finds where the packed samples of a row start. The same tensor code runs on the host and in a compiled graph."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from rope_patch._errors import RopePatchError


def starts_from_positions(position_ids: Tensor, attention_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return a ``[batch, seq]`` mask of each sample's first unmasked token, and a ``[batch, 1]`` mask of unclear rows.

    A row is packed if its positions rise within each sample, and every later sample starts at the row's lowest
    position. If they fall in any other way, or are all equal, the row is unclear and is not split. Padding, an offset
    or a gap is not a boundary.

    Args:
        position_ids: ``[batch, seq]`` text positions, never a row of M-RoPE.
        attention_mask: False at padding.
    """
    attention_mask = torch.ones_like(position_ids, dtype=torch.bool) if attention_mask is None else attention_mask
    if attention_mask.numel() == 0:
        return attention_mask, attention_mask.any(1, keepdim=True)
    previous, has_previous = _previous(position_ids, attention_mask)
    lowest = torch.where(attention_mask, position_ids, position_ids.amax(1, keepdim=True)).amin(1, keepdim=True)
    at_lowest = position_ids == lowest
    restarts = has_previous & ((position_ids < previous) | at_lowest)
    stalls = has_previous & (position_ids <= previous) & ~at_lowest
    unclear = restarts.any(1, keepdim=True) & (
        stalls.any(1, keepdim=True) | (at_lowest | ~attention_mask).all(1, keepdim=True)
    )
    return (attention_mask & ~has_previous) | (restarts & ~unclear), unclear


def starts_from_mrope(position_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Find sample starts from ``[3, batch, seq]`` M-RoPE ids, using the text tokens, whose three ids are equal."""
    attention_mask = torch.ones_like(position_ids[0], dtype=torch.bool) if attention_mask is None else attention_mask
    is_text = attention_mask & (position_ids == position_ids[0]).all(0)
    restarts = starts_from_positions(position_ids[0], is_text)[0] & (is_text.cumsum(1) > 1) & (position_ids[0] == 0)
    return restarts | (attention_mask & (attention_mask.cumsum(1) == 1))


def has_later_samples(position_ids: Tensor) -> bool:
    """Whether any row is packed. One-token samples do not count, because padding without a mask looks like them."""
    starts = starts_from_positions(position_ids)[0]
    return bool((starts[:, 1:-1] & ~starts[:, 2:]).any())


def starts_from_indices(sample_index: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Find sample starts from each token's sample index."""
    attention_mask = torch.ones_like(sample_index, dtype=torch.bool) if attention_mask is None else attention_mask
    previous, has_previous = _previous(sample_index, attention_mask)
    return attention_mask & ~(has_previous & (sample_index == previous))


def starts_from_cu_seqlens(cu_seqlens: Tensor, rows: int, length: int, attention_mask: Tensor | None = None) -> Tensor:
    """Find sample starts from cumulative lengths over the flattened batch. Empty samples are allowed."""
    marks = torch.zeros(rows * length + 1, dtype=torch.bool, device=cu_seqlens.device)
    marks = marks.index_fill(0, cu_seqlens.long(), True)[:-1].view(rows, length)
    # A mark may lie on padding.
    return marks if attention_mask is None else starts_from_indices(marks.cumsum(1), attention_mask)


def with_padding_counted(cu_seqlens: Tensor, attention_mask: Tensor) -> Tensor:
    """Convert cumulative lengths over the unmasked tokens, as flash attention takes them, to the padded batch."""
    rows, length = attention_mask.shape
    indices = functional.pad(attention_mask.flatten().nonzero()[:, 0], (0, 1), value=rows * length)[cu_seqlens.long()]
    return torch.cat([indices, torch.arange(rows, device=attention_mask.device) * length]).sort().values


def check_cu_seqlens(cu_seqlens: Sequence[int], row_ends: Sequence[int], length: int) -> None:
    """Raise unless the cumulative lengths split rows that end at `row_ends` into samples."""
    if not cu_seqlens or cu_seqlens[0] != 0 or cu_seqlens[-1] != row_ends[-1]:
        fault = f"runs from {cu_seqlens[0]} to {cu_seqlens[-1]}" if cu_seqlens else "is empty"
    elif drop := next(((before, after) for before, after in pairwise(cu_seqlens) if after < before), None):
        fault = f"falls from {drop[0]} to {drop[1]}"
    elif missing := set(row_ends).difference(cu_seqlens):
        fault = f"has no boundary at {min(missing)}, where row {row_ends.index(min(missing)) + 1} begins"
    else:
        return
    rows = len(row_ends)
    raise RopePatchError(
        f"cu_seq_lens_q {fault}, but the batch has {rows} x {length} = {rows * length} tokens. It must rise from 0 "
        "to that total, or to the number of unmasked tokens, with a boundary at the start of each row. Truncating, "
        "padding or prepending tokens (as prompt tuning does) after the collator causes this. Recompute it, or leave "
        "it out and restart position_ids at each sample."
    )


def _previous(values: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the value at the previous unmasked token, and a mask of the unmasked tokens that have such a token."""
    columns = torch.arange(attention_mask.shape[1], device=attention_mask.device)
    before = functional.pad(torch.where(attention_mask, columns, -1).cummax(1).values, (1, 0), value=-1)[:, :-1]
    return values.gather(1, before.clamp(min=0)), attention_mask & (before >= 0)
