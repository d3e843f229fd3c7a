"""Megatron's fused MLA RoPE with 6 heads. Set TRITON_INTERPRET=1 on a CPU."""

import torch
import triton
from megatron.core.fusions import fused_mla_yarn_rope_apply as fused

device = "cuda" if torch.cuda.is_available() else "cpu"
fused.rotary_fwd_q_kernel.configs = [triton.Config({"BLOCK_H": 4})]  # one of the autotuner's choices

# One spare token follows q, so that the stray writes stay in this script's own memory.
memory = torch.randn(5 + 1, 1, 6, 8 + 16, device=device)
before = memory.clone()
cos = torch.ones(5, 1, 1, 16, device=device)

q = fused.fused_apply_mla_rope_for_q(memory[:5], cos, torch.zeros_like(cos), 8, 16)

assert torch.equal(memory[5], before[5]), "the kernel wrote past the end of q"
# A rotation by zero only sorts the pairs into halves.
torch.testing.assert_close(q[..., 8:], torch.cat([before[:5, ..., 8::2], before[:5, ..., 9::2]], -1))
