"""Addressing that the kernels share. All offsets are 64-bit."""

import math

import torch
import triton
import triton.language as tl

Strides = tuple[int, ...]


def tokens_first(axes: tuple[int, ...], heads_first: bool) -> tuple[int, ...]:
    """Sizes or strides in the order batch, sequence, heads, channels. Its own inverse."""
    return (axes[0], axes[2], axes[1], axes[3]) if heads_first else axes


def packed(seq: int, heads: int, channels: int, heads_first: bool) -> Strides:
    """Strides of an output that is [batch, seq, heads, channels] in memory, which is how attention kernels like it."""
    return tokens_first((seq * heads * channels, heads * channels, channels, 1), heads_first)


def tables(cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, tuple[int, int, int]]:
    """cos and sin on the same strides; then their width, and their strides for the batch and the sequence."""
    (rows, seq, width), steps = cos.shape, cos.stride()
    if steps != sin.stride() or steps[2] != 1:
        cos, sin, steps = cos.contiguous(), sin.contiguous(), (seq * width, width, 1)
    return cos, sin, (width, steps[0] if rows > 1 else 0, steps[1])


def alignment(*offsets: int) -> int:
    """How many elements every row's start is a multiple of. It is what lets loads be 16 bytes wide."""
    return math.gcd(8, *offsets)


def block(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def parts(size: int, each: int) -> int:
    return -(-size // each)


@triton.jit
def token_start(token, seq, batch_stride, seq_stride, ALIGN: tl.constexpr):
    # There are fewer than 2^31 tokens, and 32-bit division is far cheaper.
    length = seq.to(tl.int32)
    offset = (token // length).to(tl.int64) * batch_stride + (token % length).to(tl.int64) * seq_stride
    return tl.multiple_of(offset, ALIGN)


@triton.jit
def load_heads(x, head, head_stride, channel, channel_stride, mask, ALIGN: tl.constexpr, DENSE: tl.constexpr):
    """[heads, channels] of one token, in fp32. DENSE promises that the channel stride is 1."""
    rows = x + tl.multiple_of(head.to(tl.int64) * head_stride, ALIGN)[:, None]
    if not DENSE:
        channel = channel.to(tl.int64) * channel_stride
    return tl.load(rows + channel[None, :], mask=mask, other=0.0).to(tl.float32)
