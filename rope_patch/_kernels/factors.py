"""A rotation as two factors for each channel: it becomes ``x * own + partner * other``.

Channels that do not rotate have 1 for `own`, and no partner.
"""

import triton
import triton.language as tl


@triton.jit
def partner_of(channel, ROTARY: tl.constexpr):
    return tl.where(channel < ROTARY // 2, channel + ROTARY // 2, channel - ROTARY // 2)


@triton.jit
def load_factors(cos, sin, channel, ROTARY: tl.constexpr, PAIRS: tl.constexpr, TRANSPOSE: tl.constexpr):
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
        other = -tl.load(sin + partner_of(column, ROTARY), mask=rotates, other=0.0).to(tl.float32)
    else:
        other = tl.load(sin + column, mask=rotates, other=0.0).to(tl.float32)
    return own, tl.where(leads, -other, other)
