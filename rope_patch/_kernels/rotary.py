"""RoPE on q and k in one launch, with or without an RMSNorm on each head before it.

Each channel becomes ``x * cos + partner * signed_sin``. Channels that do not rotate have cos 1 and no partner.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rope_patch._kernels import layout
from rope_patch._kernels.launch import Kernel
from rope_patch._kernels.layout import Strides, load_heads, token_start

Pair = tuple[torch.Tensor, torch.Tensor]

# Trained norm weights: one program sums this many tokens' gradients, in a fixed order.
_TOKENS_PER_SUM = 8


@triton.jit
def _partner_of(channel, ROTARY: tl.constexpr):
    return tl.where(channel < ROTARY // 2, channel + ROTARY // 2, channel - ROTARY // 2)


@triton.jit
def _load_turn(cos, sin, channel, ROTARY: tl.constexpr, PAIRS: tl.constexpr, TRANSPOSE: tl.constexpr):
    """One token's factors for each channel and for its partner. TRANSPOSE gives those of the backward pass."""
    if PAIRS:
        leads = channel % 2 == 0
        column = channel // 2 + (channel % 2) * (ROTARY // 2)
    else:
        leads = channel < ROTARY // 2
        column = channel
    rotates = channel < ROTARY
    own = tl.load(cos + column, mask=rotates, other=1.0).to(tl.float32)
    if TRANSPOSE:
        other = -tl.load(sin + _partner_of(column, ROTARY), mask=rotates, other=0.0).to(tl.float32)
    else:
        other = tl.load(sin + column, mask=rotates, other=0.0).to(tl.float32)
    return own, tl.where(leads, -other, other)


@triton.jit
def _rotate_heads(
    x, out, weight, own, other, head_stride, channel_stride, eps, offset,
    HEADS: tl.constexpr, BLOCK_H: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROTARY: tl.constexpr,
    PAIRS: tl.constexpr, NORM: tl.constexpr, ALIGN: tl.constexpr, DENSE: tl.constexpr,
):  # fmt: skip
    channel = tl.arange(0, BLOCK_D)
    partner = _partner_of(channel, ROTARY)
    if NORM:
        own *= tl.load(weight + channel, mask=channel < DIM, other=0.0).to(tl.float32) + offset
        other *= tl.load(weight + partner, mask=channel < ROTARY, other=0.0).to(tl.float32) + offset
    for first in tl.static_range(0, HEADS, BLOCK_H):
        head = first + tl.arange(0, BLOCK_H)
        inside = (head < HEADS)[:, None] & (channel < DIM)[None, :]
        rotates = (head < HEADS)[:, None] & (channel < ROTARY)[None, :]
        values = load_heads(x, head, head_stride, channel, channel_stride, inside, ALIGN, DENSE)
        if PAIRS:
            even, odd = tl.split(tl.reshape(values, (BLOCK_H, BLOCK_D // 2, 2)))
            partners = tl.where(rotates, tl.reshape(tl.join(odd, even), (BLOCK_H, BLOCK_D)), 0.0)
        else:
            partners = load_heads(x, head, head_stride, partner, channel_stride, rotates, ALIGN, DENSE)
        result = values * own[None, :] + partners * other[None, :]
        if NORM:
            result *= tl.rsqrt(tl.sum(values * values, axis=1) / DIM + eps)[:, None]
        tl.store(out + head[:, None] * DIM + channel[None, :], result, mask=inside)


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
    row = token_start(token, seq, table_b, table_s, ALIGN)
    own, other = _load_turn(cos + row, sin + row, tl.arange(0, BLOCK_D), ROTARY, PAIRS, TRANSPOSE)
    _rotate_heads(
        q + token_start(token, seq, q_b, q_s, ALIGN), q_out + token.to(tl.int64) * (Q_HEADS * DIM), q_weight,
        own, other, q_h, q_d, eps, offset, Q_HEADS, Q_BLOCK, DIM, BLOCK_D, ROTARY, PAIRS, NORM, ALIGN, DENSE,
    )  # fmt: skip
    _rotate_heads(
        k + token_start(token, seq, k_b, k_s, ALIGN), k_out + token.to(tl.int64) * (K_HEADS * DIM), k_weight,
        own, other, k_h, k_d, eps, offset, K_HEADS, K_BLOCK, DIM, BLOCK_D, ROTARY, PAIRS, NORM, ALIGN, DENSE,
    )  # fmt: skip


@triton.jit
def _norm_gradient_heads(
    x, grad, out, scale, scale_grad, own, other, x_h, x_d, grad_h, grad_d, eps,
    HEADS: tl.constexpr, BLOCK_H: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROTARY: tl.constexpr,
    ALIGN: tl.constexpr, DENSE: tl.constexpr,
):  # fmt: skip
    channel = tl.arange(0, BLOCK_D)
    partner = _partner_of(channel, ROTARY)
    for first in tl.static_range(0, HEADS, BLOCK_H):
        head = first + tl.arange(0, BLOCK_H)
        inside = (head < HEADS)[:, None] & (channel < DIM)[None, :]
        rotates = (head < HEADS)[:, None] & (channel < ROTARY)[None, :]
        values = load_heads(x, head, x_h, channel, x_d, inside, ALIGN, DENSE)
        unrotated = load_heads(grad, head, grad_h, channel, grad_d, inside, ALIGN, DENSE) * own[None, :]
        unrotated += load_heads(grad, head, grad_h, partner, grad_d, rotates, ALIGN, DENSE) * other[None, :]
        # Rows past the last head are zeros, and with eps 0 they would put NaN into the weight's gradient.
        inverse_rms = tl.where(head < HEADS, tl.rsqrt(tl.sum(values * values, axis=1) / DIM + eps), 0.0)[:, None]
        scaled = unrotated * scale[None, :]
        overlap = tl.sum(scaled * values, axis=1)[:, None] * inverse_rms * inverse_rms / DIM
        tl.store(out + head[:, None] * DIM + channel[None, :], (scaled - values * overlap) * inverse_rms, mask=inside)
        scale_grad += unrotated * values * inverse_rms
    return scale_grad


@Kernel
def _norm_gradient(
    q, k, q_grad, k_grad, q_out, k_out, cos, sin, q_weight, k_weight, weight_sums,
    tokens: tl.int64, seq: tl.int64, table_b: tl.int64, table_s: tl.int64,
    q_b: tl.int64, q_s: tl.int64, q_h: tl.int64, q_d: tl.int64,
    k_b: tl.int64, k_s: tl.int64, k_h: tl.int64, k_d: tl.int64,
    qg_b: tl.int64, qg_s: tl.int64, qg_h: tl.int64, qg_d: tl.int64,
    kg_b: tl.int64, kg_s: tl.int64, kg_h: tl.int64, kg_d: tl.int64,
    eps: tl.float32, offset: tl.float32,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, Q_BLOCK: tl.constexpr, K_BLOCK: tl.constexpr,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROTARY: tl.constexpr, ALIGN: tl.constexpr, DENSE: tl.constexpr,
    TRAINED: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    channel = tl.arange(0, BLOCK_D)
    q_scale = tl.load(q_weight + channel, mask=channel < DIM, other=0.0).to(tl.float32) + offset
    k_scale = tl.load(k_weight + channel, mask=channel < DIM, other=0.0).to(tl.float32) + offset
    q_sum = tl.zeros((Q_BLOCK, BLOCK_D), tl.float32)
    k_sum = tl.zeros((K_BLOCK, BLOCK_D), tl.float32)
    for step in range(TOKENS):
        token = tl.program_id(0) * TOKENS + step
        if token < tokens:
            row = token_start(token, seq, table_b, table_s, ALIGN)
            own, other = _load_turn(cos + row, sin + row, channel, ROTARY, False, True)
            q_sum = _norm_gradient_heads(
                q + token_start(token, seq, q_b, q_s, ALIGN), q_grad + token_start(token, seq, qg_b, qg_s, ALIGN),
                q_out + token.to(tl.int64) * (Q_HEADS * DIM), q_scale, q_sum, own, other, q_h, q_d, qg_h, qg_d, eps,
                Q_HEADS, Q_BLOCK, DIM, BLOCK_D, ROTARY, ALIGN, DENSE,
            )  # fmt: skip
            k_sum = _norm_gradient_heads(
                k + token_start(token, seq, k_b, k_s, ALIGN), k_grad + token_start(token, seq, kg_b, kg_s, ALIGN),
                k_out + token.to(tl.int64) * (K_HEADS * DIM), k_scale, k_sum, own, other, k_h, k_d, kg_h, kg_d, eps,
                K_HEADS, K_BLOCK, DIM, BLOCK_D, ROTARY, ALIGN, DENSE,
            )  # fmt: skip
    if TRAINED:
        sums = weight_sums + tl.program_id(0).to(tl.int64) * (2 * DIM) + channel
        tl.store(sums, tl.sum(q_sum, axis=0), mask=channel < DIM)
        tl.store(sums + DIM, tl.sum(k_sum, axis=0), mask=channel < DIM)


TUNE: dict[str, tuple[int, int]] = {"rotate": (2048, 4), "norm": (2048, 4), "grad": (1024, 4), "trained": (1024, 4)}


class _Plan(NamedTuple):
    tokens: int
    out_strides: tuple[Strides, Strides]
    # The kernels' arguments from `seq` to the last stride, and from Q_HEADS to DENSE.
    scalars: tuple[int, ...]
    constants: tuple[int, ...]
    warps: int


# Every layer of a model asks for the same plan, and short inputs are bound by the host.
@functools.lru_cache(256)
def _plan(
    kind: str, heads_first: bool, q_shape: torch.Size, k_shape: torch.Size, table: tuple[int, ...], *strides: Strides
) -> _Plan:
    batch, seq, q_heads, dim = layout.tokens_first(q_shape, heads_first)
    k_heads, (rotary, table_b, table_s) = layout.tokens_first(k_shape, heads_first)[2], table
    steps = [step for each in strides for step in layout.tokens_first(each, heads_first)]
    align = layout.alignment(dim, *table, *steps[0::4], *steps[1::4], *steps[2::4])
    tile, warps = TUNE[kind]
    block_d = layout.block(dim)
    q_block, k_block = (min(layout.block(heads), max(tile // block_d, 1)) for heads in (q_heads, k_heads))
    return _Plan(
        batch * seq,
        (layout.packed(seq, q_heads, dim, heads_first), layout.packed(seq, k_heads, dim, heads_first)),
        (seq, table_b, table_s, *steps),
        (q_heads, k_heads, q_block, k_block, dim, block_d, rotary, align, set(steps[3::4]) == {1}),
        max(min(warps, max(q_block, k_block) * block_d // 256), 1),
    )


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
    cos, sin, table = layout.tables(cos, sin)
    q_shape, k_shape = q.shape, k.shape
    plan = _plan("rotate" if weights is None else "norm", heads_first, q_shape, k_shape, table, q.stride(), k.stride())
    q_out, k_out = q.new_empty_strided(q_shape, plan.out_strides[0]), k.new_empty_strided(k_shape, plan.out_strides[1])
    _rotate(
        plan.tokens,
        (q, k, q_out, k_out, cos, sin, *(weights or (cos, sin))),
        (*plan.scalars, eps, offset),
        (*plan.constants, pairs, weights is not None, transpose),
        plan.warps,
    )
    return q_out, k_out


def norm_gradients(
    inputs: Pair,
    grads: Pair,
    weights: Pair,
    cos: torch.Tensor,
    sin: torch.Tensor,
    heads_first: bool,
    eps: float,
    offset: float,
    trained: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Gradients of q, k and, if `trained`, of the two weights. No atomics, so every run gives the same bits."""
    (q, k), (cos, sin, table) = inputs, layout.tables(cos, sin)
    strides = [tensor.stride() for tensor in (*inputs, *grads)]
    plan = _plan("trained" if trained else "grad", heads_first, q.shape, k.shape, table, *strides)
    q_out, k_out = q.new_empty_strided(q.shape, plan.out_strides[0]), k.new_empty_strided(k.shape, plan.out_strides[1])
    tokens_each = _TOKENS_PER_SUM if trained else 1
    programs = -(-plan.tokens // tokens_each)
    sums = q.new_empty(programs, 2, q.shape[3], dtype=torch.float32) if trained else cos
    _norm_gradient(
        programs,
        (q, k, *grads, q_out, k_out, cos, sin, *weights, sums),
        (plan.tokens, *plan.scalars, eps, offset),
        (*plan.constants, trained, tokens_each),
        plan.warps,
    )
    q_sum, k_sum = sums.sum(0).unbind() if trained else (None, None)
    return q_out, k_out, q_sum, k_sum
