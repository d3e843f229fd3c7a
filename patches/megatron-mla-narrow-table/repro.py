"""Megatron's fused MLA RoPE with the table that rotary_percent=0.25 builds. Set TRITON_INTERPRET=1 on a CPU."""

import torch
import triton
from megatron.core.fusions import fused_mla_yarn_rope_apply as fused

from rope_patch import RopePatchError

device = "cuda" if torch.cuda.is_available() else "cpu"
fused.rotary_fwd_q_kernel.configs = [triton.Config({"BLOCK_H": 2})]  # autotuning needs a GPU
tokens, emb_dim = 6, 16

# The table sits in a larger buffer of NaN, so that the stray reads stay in this script's own memory.
memory = torch.full((tokens * emb_dim,), torch.nan, device=device)
table = memory[: tokens * emb_dim // 4].fill_(0.7).view(tokens, 1, 1, emb_dim // 4)
q = torch.randn(tokens, 1, 4, 8 + emb_dim, device=device)

try:
    q = fused.fused_apply_mla_rope_for_q(q, table, table, 8, emb_dim)
except RopePatchError as error:
    assert "rotary_percent" in str(error)
    print(f"Refused: {error}")
assert not q.isnan().any(), "NaN from beyond the table"
