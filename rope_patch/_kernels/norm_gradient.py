"""The backward pass of the RMSNorm fused with RoPE, for q and k in one launch."""

import torch
import triton
import triton.language as tl

from rope_patch._kernels import addressing
from rope_patch._kernels.addressing import load_heads, token_start
from rope_patch._kernels.factors import load_factors, partner_of
from rope_patch._kernels.launch import Kernel
from rope_patch._kernels.plan import Pair, plan_for
from rope_patch._kernels.weight_sums import add_up

# With trained weights, a program sums their gradients over this many tokens.
_RUN = 32


@triton.jit
def _channels(BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr):
    """Return channel indices in the block's shape, so that each thread loads its own factors without a barrier."""
    return tl.arange(0, BLOCK_D)[None, :] + tl.zeros((BLOCK_H, BLOCK_D), tl.int32)


@triton.jit
def _load_block(
    x, grad, head, x_h, x_d, grad_h, grad_d,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROTARY: tl.constexpr,
    ALIGN: tl.constexpr, DENSE: tl.constexpr,
):  # fmt: skip
    """Load these heads' inputs, their output gradients, and the output gradients of each channel's partner."""
    channel = tl.arange(0, BLOCK_D)
    inside = (head < HEADS)[:, None] & (channel < DIM)[None, :]
    rotates = (head < HEADS)[:, None] & (channel < ROTARY)[None, :]
    values = load_heads(x, head, x_h, channel, x_d, inside, ALIGN, DENSE)
    grads = load_heads(grad, head, grad_h, channel, grad_d, inside, ALIGN, DENSE)
    return values, grads, load_heads(grad, head, grad_h, partner_of(channel, ROTARY), grad_d, rotates, ALIGN, DENSE)


@triton.jit
def _store_gradient(out, head, values, unrotated, scale, eps, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Store the gradient of the norm's input, and return these heads' terms of the weight's gradient."""
    channel = tl.arange(0, values.shape[1])[None, :]
    # Rows past the last head are zeros, and with eps 0 they would put NaN into the weight's gradient.
    inverse_rms = tl.where(head < HEADS, tl.rsqrt(tl.sum(values * values, axis=1) / DIM + eps), 0.0)[:, None]
    products = unrotated * values
    overlap = tl.sum(products * scale, axis=1)[:, None] * inverse_rms * inverse_rms / DIM
    inside = (head < HEADS)[:, None] & (channel < DIM)
    tl.store(out + head[:, None] * DIM + channel, (unrotated * scale - values * overlap) * inverse_rms, mask=inside)
    return products * inverse_rms


@triton.jit
def _one_token(
    x, grad, out, weight, cos, sin, token, seq, table_b, table_s, x_b, x_s, x_h, x_d, g_b, g_s, g_h, g_d, eps, offset,
    HEADS: tl.constexpr, BLOCK_H: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROTARY: tl.constexpr,
    ALIGN: tl.constexpr, DENSE: tl.constexpr,
):  # fmt: skip
    channel = _channels(BLOCK_H, BLOCK_D)
    scale = tl.load(weight + channel, mask=channel < DIM, other=0.0).to(tl.float32) + offset
    row = token_start(token, seq, table_b, table_s, ALIGN)
    own, other = load_factors(cos + row, sin + row, channel, ROTARY, False, True)
    x += token_start(token, seq, x_b, x_s, ALIGN)
    grad += token_start(token, seq, g_b, g_s, ALIGN)
    out += token.to(tl.int64) * (HEADS * DIM)
    for first in tl.static_range(0, HEADS, BLOCK_H):
        head = first + tl.arange(0, BLOCK_H)
        values, grads, partners = _load_block(
            x, grad, head, x_h, x_d, g_h, g_d, HEADS, DIM, BLOCK_D, ROTARY, ALIGN, DENSE
        )
        _store_gradient(out, head, values, grads * own + partners * other, scale, eps, HEADS, DIM)


@triton.jit
def _run_of_tokens(
    x, grad, out, weight, cos, sin, start, count, block, seq, table_b, table_s,
    x_b, x_s, x_h, x_d, g_b, g_s, g_h, g_d, eps, offset,
    HEADS: tl.constexpr, BLOCK_H: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROTARY: tl.constexpr,
    ALIGN: tl.constexpr, DENSE: tl.constexpr,
):  # fmt: skip
    channel = _channels(BLOCK_H, BLOCK_D)
    head = block * BLOCK_H + tl.arange(0, BLOCK_H)
    scale = tl.load(weight + channel, mask=channel < DIM, other=0.0).to(tl.float32) + offset
    total = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    first_row = token_start(start, seq, table_b, table_s, ALIGN)
    x += token_start(start, seq, x_b, x_s, ALIGN)
    grad += token_start(start, seq, g_b, g_s, ALIGN)
    out += start.to(tl.int64) * (HEADS * DIM)
    # Not `multiple_of`: Triton 3.3 loses such a hint in the loop's first steps, and then fails to compile.
    x_s, g_s, table_s = x_s // ALIGN * ALIGN, g_s // ALIGN * ALIGN, table_s // ALIGN * ALIGN
    # The running sum uses many registers, which lowers occupancy. Prefetching two tokens hides the memory latency.
    for step in tl.range(0, count, num_stages=3):
        values, grads, partners = _load_block(
            x + x_s * step, grad + g_s * step, head, x_h, x_d, g_h, g_d, HEADS, DIM, BLOCK_D, ROTARY, ALIGN, DENSE
        )
        row = first_row + table_s * step
        own, other = load_factors(cos + row, sin + row, channel, ROTARY, False, True)
        rows = out + step * (HEADS * DIM)
        total += _store_gradient(rows, head, values, grads * own + partners * other, scale, eps, HEADS, DIM)
    return tl.sum(total, axis=0)


@Kernel
def _norm_gradient(
    q, k, q_grad, k_grad, q_out, k_out, cos, sin, q_weight, k_weight, weight_sums,
    runs: tl.int32, seq: tl.int64, table_b: tl.int64, table_s: tl.int64,
    q_b: tl.int64, q_s: tl.int64, q_h: tl.int64, q_d: tl.int64,
    k_b: tl.int64, k_s: tl.int64, k_h: tl.int64, k_d: tl.int64,
    qg_b: tl.int64, qg_s: tl.int64, qg_h: tl.int64, qg_d: tl.int64,
    kg_b: tl.int64, kg_s: tl.int64, kg_h: tl.int64, kg_d: tl.int64,
    eps: tl.float32, offset: tl.float32,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, Q_BLOCK: tl.constexpr, K_BLOCK: tl.constexpr,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROTARY: tl.constexpr, ALIGN: tl.constexpr, DENSE: tl.constexpr,
    BLOCKS: tl.constexpr, TRAINED: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Each program handles one token or, if TRAINED, one block of heads for up to RUN consecutive tokens of a row."""
    program = tl.program_id(0)
    if TRAINED:
        Q_BLOCKS: tl.constexpr = (Q_HEADS + Q_BLOCK - 1) // Q_BLOCK
        run, block, length = program // BLOCKS, program % BLOCKS, seq.to(tl.int32)
        in_a_row = tl.cdiv(length, RUN)
        column = run % in_a_row * RUN
        start, count = run // in_a_row * length + column, tl.minimum(RUN, length - column)
        if block < Q_BLOCKS:
            total = _run_of_tokens(
                q, q_grad, q_out, q_weight, cos, sin, start, count, block, seq, table_b, table_s, q_b, q_s, q_h, q_d,
                qg_b, qg_s, qg_h, qg_d, eps, offset, Q_HEADS, Q_BLOCK, DIM, BLOCK_D, ROTARY, ALIGN, DENSE,
            )  # fmt: skip
        else:
            total = _run_of_tokens(
                k, k_grad, k_out, k_weight, cos, sin, start, count, block - Q_BLOCKS, seq, table_b, table_s,
                k_b, k_s, k_h, k_d, kg_b, kg_s, kg_h, kg_d, eps, offset,
                K_HEADS, K_BLOCK, DIM, BLOCK_D, ROTARY, ALIGN, DENSE,
            )  # fmt: skip
        channel = tl.arange(0, BLOCK_D)
        tl.store(weight_sums + (block * runs + run).to(tl.int64) * DIM + channel, total, mask=channel < DIM)
    else:
        _one_token(
            q, q_grad, q_out, q_weight, cos, sin, program, seq, table_b, table_s, q_b, q_s, q_h, q_d,
            qg_b, qg_s, qg_h, qg_d, eps, offset, Q_HEADS, Q_BLOCK, DIM, BLOCK_D, ROTARY, ALIGN, DENSE,
        )  # fmt: skip
        _one_token(
            k, k_grad, k_out, k_weight, cos, sin, program, seq, table_b, table_s, k_b, k_s, k_h, k_d,
            kg_b, kg_s, kg_h, kg_d, eps, offset, K_HEADS, K_BLOCK, DIM, BLOCK_D, ROTARY, ALIGN, DENSE,
        )  # fmt: skip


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
    """Return the gradients of q, k and, if `trained`, the two weights. It uses no atomics, so it is deterministic."""
    (q, k), (cos, sin, table) = inputs, addressing.tables(cos, sin)
    strides = [tensor.stride() for tensor in (*inputs, *grads)]
    plan = plan_for("trained" if trained else "frozen", heads_first, q.shape, k.shape, table, *strides)
    q_out, k_out = plan.outputs(q, k)
    batch, seq, _, dim = addressing.tokens_first(q.shape, heads_first)
    runs = batch * addressing.ceil_div(seq, _RUN)
    programs = runs * plan.blocks if trained else plan.tokens
    sums = q.new_empty(programs, dim, dtype=torch.float32) if trained else cos
    _norm_gradient(
        programs,
        (q, k, *grads, q_out, k_out, cos, sin, *weights, sums),
        (runs, *plan.scalars, eps, offset),
        (*plan.constants, plan.blocks, trained, _RUN),
        plan.warps,
    )
    q_sum, k_sum = add_up(sums, runs * plan.q_blocks, weights) if trained else (None, None)
    return q_out, k_out, q_sum, k_sum
