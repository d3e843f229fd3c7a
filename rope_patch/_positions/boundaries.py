"""Where samples begin and end in a batch of position ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rope_patch._errors import RopePatchError


def sample_starts(position_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """True at the first real token of each sample, as ``[batch, seq]``. Needs no host sync.

    Only a restart begins a sample: a position below that of the real token before it, or a repeat of the row's lowest
    position, which follows a sample of one token. Padding, an offset or a gap does not.

    Args:
        position_ids: ``[batch or 1, seq]`` text positions, never a row of M-RoPE.
        attention_mask: ``[batch, seq]``, zero at padding.
    """
    real = torch.ones_like(position_ids, dtype=torch.bool) if attention_mask is None else attention_mask != 0
    if real.numel() == 0:
        return real
    positions = position_ids.expand_as(real)
    columns = torch.arange(real.shape[1], device=real.device)
    last_real = torch.where(real, columns, -1).cummax(1).values
    previous_column = functional.pad(last_real, (1, 0), value=-1)[:, :-1]
    previous = positions.gather(1, previous_column.clamp(min=0))
    lowest = torch.where(real, positions, positions.amax(1, keepdim=True)).amin(1, keepdim=True)
    return real & ((previous_column < 0) | (positions < previous) | (positions == lowest))


def check_offsets(offsets: Sequence[int], batch: int, length: int) -> None:
    """Refuse cumulative lengths that do not cut the flattened ``[batch, length]`` tokens into samples."""
    if not offsets or offsets[0] != 0 or offsets[-1] != batch * length:
        fault = f"runs from {offsets[0]} to {offsets[-1]}" if offsets else "is empty"
    elif drop := next(((before, after) for before, after in pairwise(offsets) if after < before), None):
        fault = f"falls from {drop[0]} to {drop[1]}"
    elif missing := set(range(0, batch * length, length)).difference(offsets):
        fault = f"has no boundary at {min(missing)}, where row {min(missing) // length} begins"
    else:
        return
    raise RopePatchError(
        f"cu_seq_lens_q {fault}, but the batch has {batch} x {length} = {batch * length} tokens. It must rise from 0 "
        "to that total, counting padding, with a boundary at the start of each row. Truncating, padding or prepending "
        "tokens (as prompt tuning does) after the collator causes this. Recompute it, or leave it out and restart "
        "position_ids at each sample."
    )


def starts_from_offsets(offsets: Tensor, batch: int, length: int, attention_mask: Tensor | None = None) -> Tensor:
    """`sample_starts` for cumulative lengths over the flattened batch. Empty samples are allowed."""
    marks = torch.zeros(batch * length + 1, dtype=torch.bool, device=offsets.device).index_fill(0, offsets.long(), True)
    marks = marks[:-1].view(batch, length)
    if attention_mask is None:
        return marks
    # A mark may lie on padding. These positions rise within a sample and fall after each mark.
    return sample_starts(torch.arange(length, device=marks.device) - length * marks.cumsum(1), attention_mask)


@dataclass(frozen=True)
class Segments:
    """The samples of a batch laid end to end, as variable-length attention kernels take them."""

    offsets: Tensor
    # No sample is longer than this.
    longest: int
    # Where the real tokens lie in the flattened batch; None if there is no padding.
    tokens: Tensor | None = None

    @classmethod
    def of(cls, starts: Tensor, real: Tensor | None, longest: int | None = None) -> "Segments":
        starts, tokens = starts.flatten(), None
        if real is not None:
            tokens = real.flatten().nonzero()[:, 0]
            starts = starts[tokens]
        offsets = functional.pad(starts, (0, 1), value=True).nonzero()[:, 0].int()
        return cls(offsets, int(offsets.diff().max()) if longest is None else longest, tokens)

    def select(self, states: Tensor) -> Tensor:
        """These tokens of ``[batch, seq, ...]``, as ``[tokens, ...]``."""
        rows = states.flatten(0, 1)
        return rows if self.tokens is None else _Select.apply(rows, self.tokens.to(rows.device))

    def place(self, rows: Tensor, count: int, beneath: Tensor | None = None) -> Tensor:
        """Spread ``rows`` over ``count`` tokens. The rest get zeros, or keep their values in ``beneath``."""
        if self.tokens is None:
            return rows
        whole = rows.new_zeros(count, *rows.shape[1:]) if beneath is None else beneath
        # Unlike index_copy_, this does not keep `rows` alive for the backward pass.
        return whole.index_put_((self.tokens.to(rows.device),), rows)


def row_ends(real: Tensor) -> Segments:
    """Each row's last real token and the padding after it: the queries that see all of an unpacked row."""
    real_to_come = real.flip(1).cumsum(1).flip(1)
    last = real & (real_to_come == 1)
    return Segments.of(last, last.cumsum(1) > 0)


class _Select(torch.autograd.Function):
    """``rows[index]`` for an index without repeats, whose gradient needs neither a sort nor atomic adds."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.count = rows.shape[0]
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.count, *grad.shape[1:]).index_copy_(0, ctx.saved_tensors[0], grad), None
