"""Qwen3.5 generates one answer with flash attention.

transformers' own flash-attention code runs. So that no GPU is needed, a stand-in takes the place of flash-attn's two
kernels; it checks the boundaries that the real kernel would follow blindly.
"""

from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import modeling_flash_attention_utils as flash

from rope_patch.testing import tiny_model


def dense_kernel(q, k, v, **options):
    heads = [states.transpose(1, 2) for states in (q, k, v)]
    return scaled_dot_product_attention(*heads, is_causal=q.shape[1] > 1, enable_gqa=True).transpose(1, 2)


def varlen_kernel(q, k, v, cu_seqlens_q, **options):
    assert cu_seqlens_q.tolist() == [0, len(q)], f"cu_seqlens is {cu_seqlens_q.tolist()} for {len(q)} tokens"
    return dense_kernel(q[None], k[None], v[None])[0]


model = tiny_model("qwen3_5", text_only=True).to(torch.bfloat16)
prompt = torch.arange(10, 17)[None]
expected = model.generate(prompt, max_new_tokens=3)

model.config._attn_implementation = "flash_attention_2"
kernels = (dense_kernel, varlen_kernel, None, None), lambda **options: {}
with mock.patch.object(flash, "lazy_import_flash_attention", return_value=kernels):
    assert torch.equal(model.generate(prompt, max_new_tokens=3), expected)
