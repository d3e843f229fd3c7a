"""Reduces the partial gradients of the two norm weights in one launch. PyTorch's sums and casts would take several."""

import torch
import triton.language as tl

from rope_patch._kernels import addressing
from rope_patch._kernels.launch import Kernel
from rope_patch._kernels.plan import Pair

_ROWS, _COLUMNS, _WARPS = 1024, 8, 16


@Kernel
def _add_up(
    sums, q_out, k_out, q_rows: tl.int32, rows: tl.int32, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Each program handles a few channels of one weight."""
    is_k = tl.program_id(0) % 2 == 1
    channel = tl.program_id(0) // 2 * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = tl.where(is_k, q_rows, 0), tl.where(is_k, rows, q_rows)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, stop, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        inside = (row < stop) & (channel < DIM)[None, :]
        total += tl.load(sums + row.to(tl.int64) * DIM + channel[None, :], mask=inside, other=0.0)
    gradient = tl.sum(total, axis=0)
    if is_k:
        tl.store(k_out + channel, gradient, mask=channel < DIM)
    else:
        tl.store(q_out + channel, gradient, mask=channel < DIM)


def add_up(sums: torch.Tensor, q_rows: int, weights: Pair) -> Pair:
    """Return the sum of the first `q_rows` rows and the sum of the others, in the weights' dtypes."""
    (rows, dim), q_out, k_out = sums.shape, torch.empty_like(weights[0]), torch.empty_like(weights[1])
    _add_up(
        2 * addressing.ceil_div(dim, _COLUMNS), (sums, q_out, k_out), (q_rows, rows), (dim, _ROWS, _COLUMNS), _WARPS
    )
    return q_out, k_out
