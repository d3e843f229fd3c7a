"""RoPE for multi-head latent attention: only each head's last channels rotate, and all heads share one rotary key.

The rotary channels are read as interleaved pairs or as two halves, and are always written as two halves. PLAIN is the
number of channels that do not rotate (DeepSeek's `qk_nope_head_dim`).
"""

import torch
import triton
import triton.language as tl

from rope_patch._kernels import addressing
from rope_patch._kernels.addressing import load_heads, token_start
from rope_patch._kernels.launch import Kernel

# The largest block of heads. This and the number of warps were tuned on an H100.
_MOST_HEADS = 128


@triton.jit
def _copy(
    x, x_h, x_d, out, head, present,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OUT_DIM: tl.constexpr, ALIGN: tl.constexpr, DENSE: tl.constexpr,
):  # fmt: skip
    if WIDTH > 0:
        channel = tl.arange(0, BLOCK)
        mask = present[:, None] & (channel < WIDTH)[None, :]
        values = load_heads(x, head, x_h, channel, x_d, mask, ALIGN, DENSE)
        tl.store(out + head[:, None] * OUT_DIM + channel[None, :], values, mask=mask)


@triton.jit
def _load_halves(
    x, x_h, x_d, head, present, START: tl.constexpr,
    HALF: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr, ALIGN: tl.constexpr, DENSE: tl.constexpr,
):  # fmt: skip
    if PAIRS:
        channel = tl.arange(0, 2 * BLOCK)
        mask = present[:, None] & (channel < 2 * HALF)[None, :]
        both = load_heads(x, head, x_h, START + channel, x_d, mask, ALIGN, DENSE)
        first, second = tl.split(tl.reshape(both, (both.shape[0], BLOCK, 2)))
    else:
        channel = tl.arange(0, BLOCK)
        mask = present[:, None] & (channel < HALF)[None, :]
        first = load_heads(x, head, x_h, START + channel, x_d, mask, ALIGN, DENSE)
        second = load_heads(x, head, x_h, START + HALF + channel, x_d, mask, ALIGN, DENSE)
    return first, second


@triton.jit
def _store_halves(rows, present, first, second, HALF: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr):
    if PAIRS:
        channel = tl.arange(0, 2 * BLOCK)[None, :]
        both = tl.reshape(tl.join(first, second), (first.shape[0], 2 * BLOCK))
        tl.store(rows[:, None] + channel, both, mask=present[:, None] & (channel < 2 * HALF))
    else:
        channel = tl.arange(0, BLOCK)[None, :]
        tl.store(rows[:, None] + channel, first, mask=present[:, None] & (channel < HALF))
        tl.store(rows[:, None] + HALF + channel, second, mask=present[:, None] & (channel < HALF))


@triton.jit
def _rotate_halves(first, second, cos, sin, HALF: tl.constexpr, BLOCK: tl.constexpr, TRANSPOSE: tl.constexpr):
    column = tl.arange(0, BLOCK)[None, :]
    first_cos = tl.load(cos + column, mask=column < HALF, other=0.0).to(tl.float32)
    first_sin = tl.load(sin + column, mask=column < HALF, other=0.0).to(tl.float32)
    second_cos = tl.load(cos + HALF + column, mask=column < HALF, other=0.0).to(tl.float32)
    second_sin = tl.load(sin + HALF + column, mask=column < HALF, other=0.0).to(tl.float32)
    if TRANSPOSE:
        first_sin, second_sin = -second_sin, -first_sin
    return first * first_cos - second * first_sin, second * second_cos + first * second_sin


@Kernel
def _latent(
    q, k, rest, q_out, k_out, shared_out, cos, sin,
    seq: tl.int64, table_b: tl.int64, table_s: tl.int64,
    q_b: tl.int64, q_s: tl.int64, q_h: tl.int64, q_d: tl.int64,
    k_b: tl.int64, k_s: tl.int64, k_h: tl.int64, k_d: tl.int64,
    rest_b: tl.int64, rest_s: tl.int64, rest_h: tl.int64, rest_d: tl.int64,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, BLOCK_H: tl.constexpr,
    PLAIN: tl.constexpr, PLAIN_BLOCK: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
    VALUE: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    ALIGN: tl.constexpr, DENSE: tl.constexpr, PAIRS: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """`k` is [key | value] and `rest` is the shared key. If BACKWARD, they are the key's and the value's gradients."""
    token = tl.program_id(0)
    row = token_start(token, seq, table_b, table_s, ALIGN)
    cos, sin = cos + row, sin + row
    q += token_start(token, seq, q_b, q_s, ALIGN)
    k += token_start(token, seq, k_b, k_s, ALIGN)
    rest += token_start(token, seq, rest_b, rest_s, ALIGN)
    DIM: tl.constexpr = PLAIN + 2 * HALF
    one = tl.arange(0, 1)

    q_out += token.to(tl.int64) * (Q_HEADS * DIM)
    for start in range(0, Q_HEADS, BLOCK_H):
        head = start + tl.arange(0, BLOCK_H)
        present = head < Q_HEADS
        x, y = _load_halves(q, q_h, q_d, head, present, PLAIN, HALF, BLOCK, PAIRS and not BACKWARD, ALIGN, DENSE)
        _copy(q, q_h, q_d, q_out, head, present, PLAIN, PLAIN_BLOCK, DIM, ALIGN, DENSE)
        x, y = _rotate_halves(x, y, cos, sin, HALF, BLOCK, BACKWARD)
        _store_halves(q_out + head * DIM + PLAIN, present, x, y, HALF, BLOCK, PAIRS and BACKWARD)

    if BACKWARD:
        k_out += token.to(tl.int64) * (K_HEADS * (PLAIN + VALUE))
        x_sum = tl.zeros((BLOCK_H, BLOCK), tl.float32)
        y_sum = tl.zeros((BLOCK_H, BLOCK), tl.float32)
        for start in range(0, K_HEADS, BLOCK_H):
            head = start + tl.arange(0, BLOCK_H)
            present = head < K_HEADS
            x, y = _load_halves(k, k_h, k_d, head, present, PLAIN, HALF, BLOCK, False, ALIGN, DENSE)
            _copy(k, k_h, k_d, k_out, head, present, PLAIN, PLAIN_BLOCK, PLAIN + VALUE, ALIGN, DENSE)
            _copy(rest, rest_h, rest_d, k_out + PLAIN, head, present, VALUE, VALUE_BLOCK, PLAIN + VALUE, ALIGN, DENSE)
            x_sum += x
            y_sum += y
        key_x, key_y = _rotate_halves(tl.sum(x_sum, 0)[None, :], tl.sum(y_sum, 0)[None, :], cos, sin, HALF, BLOCK, True)
        _store_halves(shared_out + token.to(tl.int64) * (2 * HALF) + one, one == 0, key_x, key_y, HALF, BLOCK, PAIRS)
    else:
        k_out += token.to(tl.int64) * (K_HEADS * DIM)
        key_x, key_y = _load_halves(rest, rest_h, rest_d, one, one == 0, 0, HALF, BLOCK, PAIRS, ALIGN, DENSE)
        key_x, key_y = _rotate_halves(key_x, key_y, cos, sin, HALF, BLOCK, False)
        for start in range(0, K_HEADS, BLOCK_H):
            head = start + tl.arange(0, BLOCK_H)
            present = head < K_HEADS
            _copy(k, k_h, k_d, k_out, head, present, PLAIN, PLAIN_BLOCK, DIM, ALIGN, DENSE)
            _store_halves(k_out + head * DIM + PLAIN, present, key_x, key_y, HALF, BLOCK, False)


def forward(
    q: torch.Tensor, kv: torch.Tensor, shared: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, pairs: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rotated q, and each head's key with the rotated shared key appended."""
    q_out, k_out = q.new_empty(q.shape), kv.new_empty(*kv.shape[:3], q.shape[3])
    _launch((q, kv, shared), (q_out, k_out, k_out), cos, sin, value=0, pairs=pairs, is_backward=False)
    return q_out, k_out


def backward(
    q_grad: torch.Tensor, k_grad: torch.Tensor, v_grad: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, pairs: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the gradients of q, of [key | value] and of the shared key."""
    batch, seq, heads, dim = k_grad.shape
    rotary, value = cos.shape[2], v_grad.shape[3]
    outputs = (
        q_grad.new_empty(q_grad.shape),
        k_grad.new_empty(batch, seq, heads, dim - rotary + value),
        k_grad.new_empty(batch, seq, 1, rotary),
    )
    _launch((q_grad, k_grad, v_grad), outputs, cos, sin, value=value, pairs=pairs, is_backward=True)
    return outputs


def _launch(
    inputs: tuple[torch.Tensor, ...],
    outputs: tuple[torch.Tensor, ...],
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    value: int,
    pairs: bool,
    is_backward: bool,
) -> None:
    batch, seq, q_heads, dim = inputs[0].shape
    cos, sin, (rotary, table_b, table_s) = addressing.tables(cos, sin)
    k_heads, plain = inputs[1].shape[2], dim - rotary
    # A tensor with no channels is never read, and its strides are arbitrary.
    steps = [step for tensor in inputs for step in (tensor.stride() if tensor.shape[3] else (0, 0, 0, 1))]
    align = addressing.alignment(plain, rotary, value, table_b, table_s, *steps[0::4], *steps[1::4], *steps[2::4])
    widths = [size for width in (plain, rotary // 2, value) for size in (width, addressing.block(width))]
    block_h = min(addressing.block(max(q_heads, k_heads)), _MOST_HEADS)
    _latent(
        batch * seq,
        (*inputs, *outputs, cos, sin),
        (seq, table_b, table_s, *steps),
        (q_heads, k_heads, block_h, *widths, align, steps[3::4] == [1, 1, 1], pairs, is_backward),
        min(addressing.ceil_div(block_h, 4), 8),
    )
