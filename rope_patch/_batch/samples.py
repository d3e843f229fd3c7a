"""Where the samples of a row begin. The same tensor code serves the host and a compiled graph."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from rope_patch._errors import RopePatchError


def starts_from_positions(position_ids: Tensor, attention_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """True at the first real token of each sample, ``[batch, seq]``; and the rows that are unclear, ``[batch, 1]``.

    A row is packed if it reads as samples: each rises, and each after the first starts at the row's lowest position.
    One whose positions fall in any other way, or are all the same, is unclear and is not cut. Padding, an offset or a
    gap is no boundary.

    Args:
        position_ids: ``[batch, seq]`` text positions, never a row of M-RoPE.
        real: False at padding.
    """
    attention_mask = torch.ones_like(position_ids, dtype=torch.bool) if attention_mask is None else attention_mask
    if attention_mask.numel() == 0:
        return attention_mask, attention_mask.any(1, keepdim=True)
    previous, follows = _previous(position_ids, attention_mask)
    lowest = torch.where(attention_mask, position_ids, position_ids.amax(1, keepdim=True)).amin(1, keepdim=True)
    at_lowest = position_ids == lowest
    restarts = follows & ((position_ids < previous) | at_lowest)
    stalls = follows & (position_ids <= previous) & ~at_lowest
    unclear = restarts.any(1, keepdim=True) & (
        stalls.any(1, keepdim=True) | (at_lowest | ~attention_mask).all(1, keepdim=True)
    )
    return (attention_mask & ~follows) | (restarts & ~unclear), unclear


def starts_from_mrope(position_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """The same from ``[3, batch, seq]``. Where time, height and width agree, they rise as text positions do."""
    attention_mask = torch.ones_like(position_ids[0], dtype=torch.bool) if attention_mask is None else attention_mask
    level = attention_mask & (position_ids == position_ids[0]).all(0)
    restarts = starts_from_positions(position_ids[0], level)[0] & (level.cumsum(1) > 1) & (position_ids[0] == 0)
    return restarts | (attention_mask & (attention_mask.cumsum(1) == 1))


def has_later_samples(position_ids: Tensor) -> bool:
    """Whether a row is packed, not counting samples of one token, which is how padding without a mask reads."""
    starts = starts_from_positions(position_ids)[0]
    return bool((starts[:, 1:-1] & ~starts[:, 2:]).any())


def starts_from_numbers(numbers: Tensor, attention_mask: Tensor | None) -> Tensor:
    """The same, given the number of each token's sample."""
    attention_mask = torch.ones_like(numbers, dtype=torch.bool) if attention_mask is None else attention_mask
    previous, follows = _previous(numbers, attention_mask)
    return attention_mask & ~(follows & (numbers == previous))


def starts_from_cu_seqlens(cu_seqlens: Tensor, rows: int, length: int, attention_mask: Tensor | None = None) -> Tensor:
    """The same, given cumulative lengths over the flattened batch. Empty samples are allowed."""
    marks = torch.zeros(rows * length + 1, dtype=torch.bool, device=cu_seqlens.device)
    marks = marks.index_fill(0, cu_seqlens.long(), True)[:-1].view(rows, length)
    # A mark may lie on padding.
    return marks if attention_mask is None else starts_from_numbers(marks.cumsum(1), attention_mask)


def counting_padding(cu_seqlens: Tensor, attention_mask: Tensor) -> Tensor:
    """Cumulative lengths of the real tokens alone, as flash attention takes them, moved to the padded batch."""
    rows, length = attention_mask.shape
    places = functional.pad(attention_mask.flatten().nonzero()[:, 0], (0, 1), value=rows * length)[cu_seqlens.long()]
    return torch.cat([places, torch.arange(rows, device=attention_mask.device) * length]).sort().values


def check_cu_seqlens(cu_seqlens: Sequence[int], row_ends: Sequence[int], length: int) -> None:
    """Refuse cumulative lengths that do not cut rows which end at ``row_ends`` into samples."""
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
    """The value at the real token before each token, and which tokens are real and have such a one."""
    columns = torch.arange(attention_mask.shape[1], device=attention_mask.device)
    before = functional.pad(torch.where(attention_mask, columns, -1).cummax(1).values, (1, 0), value=-1)[:, :-1]
    return values.gather(1, before.clamp(min=0)), attention_mask & (before >= 0)
