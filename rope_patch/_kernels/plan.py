"""Chooses the launch configuration for q and k from their shapes and strides alone, so nothing is autotuned."""

import functools
from typing import Literal, NamedTuple

import torch

from rope_patch._kernels import addressing
from rope_patch._kernels.addressing import Strides

# The kernels: RoPE alone, RoPE with the norm, and the norm's backward pass with frozen or with trained weights.
Kind = Literal["rope", "norm", "frozen", "trained"]
Pair = tuple[torch.Tensor, torch.Tensor]

# The most elements in a block of heads, and the most warps for it. Both were measured on an H100 and an H200.
_TILES = {"rope": (2048, 4), "norm": (4096, 4), "frozen": (512, 2), "trained": (1024, 2)}


class Plan(NamedTuple):
    tokens: int
    out_strides: tuple[Strides, Strides]
    # The kernels' arguments from `seq` to the last stride, and from Q_HEADS to DENSE.
    scalars: tuple[int, ...]
    constants: tuple[int, ...]
    # How many blocks of heads one token has in q, and in q and k together.
    q_blocks: int
    blocks: int
    warps: int

    def outputs(self, q: torch.Tensor, k: torch.Tensor) -> Pair:
        return q.new_empty_strided(q.shape, self.out_strides[0]), k.new_empty_strided(k.shape, self.out_strides[1])


# Every layer of a model asks for the same plan, and on short inputs the Python overhead dominates.
@functools.lru_cache(256)
def plan_for(
    kind: Kind, heads_first: bool, q_shape: torch.Size, k_shape: torch.Size, table: tuple[int, ...], *strides: Strides
) -> Plan:
    batch, seq, q_heads, dim = addressing.tokens_first(q_shape, heads_first)
    k_heads, (rotary, table_b, table_s) = addressing.tokens_first(k_shape, heads_first)[2], table
    steps = [step for stride in strides for step in addressing.tokens_first(stride, heads_first)]
    align = addressing.alignment(dim, *table, *steps[0::4], *steps[1::4], *steps[2::4])
    block_d = addressing.block(dim)
    tile, warps = _TILES[kind]
    if kind == "rope" and dim < block_d:  # part of each block is masked, so each thread needs more of it
        warps //= 2
    q_block, k_block = (min(addressing.block(heads), max(tile // block_d, 1)) for heads in (q_heads, k_heads))
    return Plan(
        batch * seq,
        (addressing.packed(seq, q_heads, dim, heads_first), addressing.packed(seq, k_heads, dim, heads_first)),
        (seq, table_b, table_s, *steps),
        (q_heads, k_heads, q_block, k_block, dim, block_d, rotary, align, set(steps[3::4]) == {1}),
        addressing.ceil_div(q_heads, q_block),
        addressing.ceil_div(q_heads, q_block) + addressing.ceil_div(k_heads, k_block),
        max(min(warps, max(q_block, k_block) * block_d // 256), 1),
    )
