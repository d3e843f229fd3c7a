"""Addressing that the kernels share. All offsets are 64-bit."""

import math

import torch
import triton
import triton.language as tl

Strides = tuple[int, ...]


def tokens_first(axes: tuple[int, ...], heads_first: bool) -> tuple[int, ...]:
    """Reorder sizes or strides to batch, sequence, heads, channels. Applying it twice restores the order."""
    return (axes[0], axes[2], axes[1], axes[3]) if heads_first else axes


def packed(seq: int, heads: int, channels: int, heads_first: bool) -> Strides:
    """Return the strides of an output stored as [batch, seq, heads, channels], as attention kernels prefer."""
    return tokens_first((seq * heads * channels, heads * channels, channels, 1), heads_first)


def tables(cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, tuple[int, int, int]]:
    """Return cos and sin with equal strides, and the tuple (width, batch stride, sequence stride)."""
    (rows, seq, width), steps = cos.shape, cos.stride()
    if steps != sin.stride() or steps[2] != 1:
        cos, sin, steps = cos.contiguous(), sin.contiguous(), (seq * width, width, 1)
    return cos, sin, (width, steps[0] if rows > 1 else 0, steps[1])


def alignment(*offsets: int) -> int:
    """Return the alignment of all these offsets, in elements and at most 8. It lets Triton use 16-byte loads."""
    return math.gcd(8, *offsets)


def block(size: int) -> int:
    """Round up to a power of two."""
    return 1 << max(size - 1, 0).bit_length()


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


@triton.jit
def token_start(token, seq, batch_stride, seq_stride, ALIGN: tl.constexpr):
    # There are fewer than 2^31 tokens, and 32-bit division is far cheaper.
    length = seq.to(tl.int32)
    offset = (token // length).to(tl.int64) * batch_stride + (token % length).to(tl.int64) * seq_stride
    return tl.multiple_of(offset, ALIGN)


@triton.jit
def load_heads(x, head, head_stride, channel, channel_stride, mask, ALIGN: tl.constexpr, DENSE: tl.constexpr):
    """Load one token's [heads, channels] block in fp32. DENSE promises that the channel stride is 1."""
    rows = x + tl.multiple_of(head.to(tl.int64) * head_stride, ALIGN)[:, None]
    if not DENSE:
        channel = channel.to(tl.int64) * channel_stride
    return tl.load(rows + channel[None, :], mask=mask, other=0.0).to(tl.float32)
