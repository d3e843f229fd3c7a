"""Expresses RoPE per channel as ``x * own + partner * other``.

`partner` is the value of the channel that x is paired with, `own` is the cosine, and `other` is the signed sine. For a
channel that does not rotate, `own` is 1 and `other` is 0.
"""

import triton
import triton.language as tl


@triton.jit
def partner_of(channel, ROTARY: tl.constexpr):
    return tl.where(channel < ROTARY // 2, channel + ROTARY // 2, channel - ROTARY // 2)


@triton.jit
def load_factors(cos, sin, channel, ROTARY: tl.constexpr, PAIRS: tl.constexpr, TRANSPOSE: tl.constexpr):
    """Load one token's `own` and `other` factors for these channels. TRANSPOSE gives those of the backward pass."""
    if PAIRS:
        leads = channel % 2 == 0
        column = channel // 2 + (channel % 2) * (ROTARY // 2)
    else:
        leads = channel < ROTARY // 2
        column = channel
    rotates = channel < ROTARY
    own = tl.load(cos + column, mask=rotates, other=1.0).to(tl.float32)
    if TRANSPOSE:
        other = -tl.load(sin + partner_of(column, ROTARY), mask=rotates, other=0.0).to(tl.float32)
    else:
        other = tl.load(sin + column, mask=rotates, other=0.0).to(tl.float32)
    return own, tl.where(leads, -other, other)
