"""Addressing that the kernels share. One program serves one token; all offsets are 64-bit."""

import math

import torch
import triton
import triton.language as tl

Strides = tuple[int, int, int, int]


def sizes(x: torch.Tensor, heads_first: bool) -> tuple[int, int, int, int]:
    """Batch, sequence, heads and channels, whichever way round the middle two are."""
    batch, first, second, channels = x.shape
    return (batch, second, first, channels) if heads_first else (batch, first, second, channels)


def strides(x: torch.Tensor, heads_first: bool) -> Strides:
    batch, first, second, channel = x.stride()
    return (batch, second, first, channel) if heads_first else (batch, first, second, channel)


def new_tokens(like: torch.Tensor, batch: int, seq: int, heads: int, channels: int, heads_first: bool) -> torch.Tensor:
    """An output that is [batch, seq, heads, channels] in memory, which is how attention kernels like it."""
    if not heads_first:
        return like.new_empty(batch, seq, heads, channels)
    token = heads * channels
    return like.new_empty_strided((batch, heads, seq, channels), (seq * token, channels, token, 1))


def tables(cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int, int]:
    """cos and sin on one pair of strides, for the batch and the sequence."""
    steps = cos.stride()
    if steps != sin.stride() or steps[2] != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
        steps = (cos.shape[1] * cos.shape[2], cos.shape[2], 1)
    return cos, sin, steps[0] if cos.shape[0] > 1 else 0, steps[1]


def alignment(*offsets: int) -> int:
    """How many elements every row's start is a multiple of. It is what lets loads be 16 bytes wide."""
    return math.gcd(8, *offsets)


def block(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@triton.jit
def token_start(token, seq, batch_stride, seq_stride, ALIGN: tl.constexpr):
    # There are fewer than 2^31 tokens, as each has a program, and 32-bit division is far cheaper.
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
