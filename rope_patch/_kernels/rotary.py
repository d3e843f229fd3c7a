"""RoPE on q and k in one launch, optionally after an RMSNorm of each head. Each program handles one token."""

import torch
import triton
import triton.language as tl

from rope_patch._kernels import addressing
from rope_patch._kernels.addressing import load_heads, token_start
from rope_patch._kernels.factors import load_factors, partner_of
from rope_patch._kernels.launch import Kernel
from rope_patch._kernels.plan import Pair, plan_for


@triton.jit
def _load_block(
    x, first, head_stride, channel_stride,
    HEADS: tl.constexpr, BLOCK_H: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROTARY: tl.constexpr,
    PAIRS: tl.constexpr, ALIGN: tl.constexpr, DENSE: tl.constexpr,
):  # fmt: skip
    """Load a block of heads that starts at `first`, and the value of each channel's partner."""
    head, channel = first + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_D)
    inside = (head < HEADS)[:, None] & (channel < DIM)[None, :]
    rotates = (head < HEADS)[:, None] & (channel < ROTARY)[None, :]
    values = load_heads(x, head, head_stride, channel, channel_stride, inside, ALIGN, DENSE)
    if PAIRS:
        even, odd = tl.split(tl.reshape(values, (BLOCK_H, BLOCK_D // 2, 2)))
        partners = tl.where(rotates, tl.reshape(tl.join(odd, even), (BLOCK_H, BLOCK_D)), 0.0)
    else:
        partners = load_heads(x, head, head_stride, partner_of(channel, ROTARY), channel_stride, rotates, ALIGN, DENSE)
    return values, partners


@triton.jit
def _rotate_heads(
    x, out, weight, values, partners, own, other, head_stride, channel_stride, eps, offset,
    HEADS: tl.constexpr, BLOCK_H: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROTARY: tl.constexpr,
    PAIRS: tl.constexpr, NORM: tl.constexpr, ALIGN: tl.constexpr, DENSE: tl.constexpr,
):  # fmt: skip
    """Rotate and store all heads of one token. `values` and `partners` are the first block, already loaded."""
    channel = tl.arange(0, BLOCK_D)
    if NORM:
        own *= tl.load(weight + channel, mask=channel < DIM, other=0.0).to(tl.float32) + offset
        other *= tl.load(weight + partner_of(channel, ROTARY), mask=channel < ROTARY, other=0.0).to(tl.float32) + offset
    for first in tl.static_range(0, HEADS, BLOCK_H):
        if first > 0:
            values, partners = _load_block(
                x, first, head_stride, channel_stride, HEADS, BLOCK_H, DIM, BLOCK_D, ROTARY, PAIRS, ALIGN, DENSE
            )
        result = values * own[None, :] + partners * other[None, :]
        if NORM:
            result *= tl.rsqrt(tl.sum(values * values, axis=1) / DIM + eps)[:, None]
        head = first + tl.arange(0, BLOCK_H)[:, None]
        tl.store(out + head * DIM + channel[None, :], result, mask=(head < HEADS) & (channel < DIM)[None, :])


@Kernel
def _rotate(
    q, k, q_out, k_out, cos, sin, q_weight, k_weight,
    seq: tl.int64, table_b: tl.int64, table_s: tl.int64,
    q_b: tl.int64, q_s: tl.int64, q_h: tl.int64, q_d: tl.int64,
    k_b: tl.int64, k_s: tl.int64, k_h: tl.int64, k_d: tl.int64,
    eps: tl.float32, offset: tl.float32,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, Q_BLOCK: tl.constexpr, K_BLOCK: tl.constexpr,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROTARY: tl.constexpr, ALIGN: tl.constexpr, DENSE: tl.constexpr,
    PAIRS: tl.constexpr, NORM: tl.constexpr, TRANSPOSE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    q += token_start(token, seq, q_b, q_s, ALIGN)
    k += token_start(token, seq, k_b, k_s, ALIGN)
    # Sharing the factors between threads needs a barrier, so issue the first loads of q before it.
    q_values, q_partners = _load_block(q, 0, q_h, q_d, Q_HEADS, Q_BLOCK, DIM, BLOCK_D, ROTARY, PAIRS, ALIGN, DENSE)
    row = token_start(token, seq, table_b, table_s, ALIGN)
    own, other = load_factors(cos + row, sin + row, tl.arange(0, BLOCK_D), ROTARY, PAIRS, TRANSPOSE)
    _rotate_heads(
        q, q_out + token.to(tl.int64) * (Q_HEADS * DIM), q_weight, q_values, q_partners, own, other, q_h, q_d,
        eps, offset, Q_HEADS, Q_BLOCK, DIM, BLOCK_D, ROTARY, PAIRS, NORM, ALIGN, DENSE,
    )  # fmt: skip
    k_values, k_partners = _load_block(k, 0, k_h, k_d, K_HEADS, K_BLOCK, DIM, BLOCK_D, ROTARY, PAIRS, ALIGN, DENSE)
    _rotate_heads(
        k, k_out + token.to(tl.int64) * (K_HEADS * DIM), k_weight, k_values, k_partners, own, other, k_h, k_d,
        eps, offset, K_HEADS, K_BLOCK, DIM, BLOCK_D, ROTARY, PAIRS, NORM, ALIGN, DENSE,
    )  # fmt: skip


def rotate(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    heads_first: bool,
    pairs: bool = False,
    transpose: bool = False,
    weights: Pair | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
) -> Pair:
    """Rotate q and k, after the norm if there are `weights`. With `transpose`, this is plain RoPE's backward."""
    cos, sin, table = addressing.tables(cos, sin)
    plan = plan_for("norm" if weights else "rope", heads_first, q.shape, k.shape, table, q.stride(), k.stride())
    q_out, k_out = plan.outputs(q, k)
    _rotate(
        plan.tokens,
        (q, k, q_out, k_out, cos, sin, *(weights or (cos, sin))),
        (*plan.scalars, eps, offset),
        (*plan.constants, pairs, weights is not None, transpose),
        plan.warps,
    )
    return q_out, k_out
