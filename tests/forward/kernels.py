"""Stand-ins for attention kernels that need a GPU or the flash-attn package. The code that calls them is real."""

import functools
import inspect
from itertools import pairwise

import torch
from torch.nn.attention import varlen as torch_varlen
from transformers import modeling_flash_attention_utils as glue

from rope_patch.ops import _varlen as varlen

PYTORCH_KERNEL = torch_varlen.varlen_attn


def by_segment(q, k, v, query_offsets, key_offsets, longest_query, longest_key, scale, window):
    """Varlen attention on ``[tokens, heads, dim]``: PyTorch's flash kernel where it runs, else a plain loop."""
    assert query_offsets.dtype == torch.int32
    assert query_offsets[-1] == len(q), f"cu_seqlens {query_offsets.tolist()} for {len(q)} tokens"
    assert key_offsets[-1] == len(k)
    assert longest_query >= query_offsets.diff().max()
    if q.is_cuda and q.dtype != torch.float32:
        grouping = {"enable_gqa": True} if "enable_gqa" in inspect.signature(PYTORCH_KERNEL).parameters else {}
        lengths = max(int(longest_query), 2), max(int(longest_key), 2)
        return PYTORCH_KERNEL(
            q, k, v, query_offsets, key_offsets, *lengths, scale=scale, window_size=window, **grouping
        )
    outputs = []
    for (a, b), (c, d) in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        ahead = (torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]).to(q.device)
        visible = ((ahead >= -window[0]) | (window[0] < 0)) & ((ahead <= window[1]) | (window[1] < 0))
        heads = [states.transpose(0, 1) for states in (q[a:b], k[c:d], v[c:d])]
        output = torch.nn.functional.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def watch_varlen(monkeypatch, at_any_size=True):
    """Returns the offsets of each call to PyTorch's varlen attention, which is stood in for off a GPU and in fp32."""
    calls = []

    def varlen_attn(q, k, v, cu_q, cu_k, max_q, max_k, *, scale=None, window_size=(-1, -1), enable_gqa=False):
        calls.append(cu_q.tolist())
        return by_segment(q, k, v, cu_q, cu_k, max_q, max_k, scale, window_size)

    monkeypatch.setattr(torch_varlen, "varlen_attn", varlen_attn)
    monkeypatch.setattr(varlen, "hardware_obstacle", lambda device, dtype: None)
    if at_any_size:
        monkeypatch.setattr(varlen, "pays_for_padding", lambda *shape: True)
    return calls


def use_flash(model, monkeypatch):
    """Runs the model through transformers' flash-attention code, with `by_segment` in place of flash-attn's kernels."""

    def flash_varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
    ):  # fmt: skip
        window = (window_size[0], 0) if causal else window_size
        return by_segment(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, window)

    def flash(q, k, v, **options):
        offsets = [torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1] for x in (q, k)]
        flat = [x.flatten(0, 1) for x in (q, k, v)]
        return flash_varlen(*flat, *offsets, q.shape[1], k.shape[1], **options).unflatten(0, q.shape[:2])

    with_cache = (None,) if hasattr(glue, "_flash_with_kvcache_fn") else ()
    functions = (flash, flash_varlen, *with_cache, glue._pad_input, glue._unpad_input)
    options = glue._lazy_define_process_function(flash_varlen)
    options = (options, dict) if hasattr(glue, "_process_with_kvcache_kwargs_fn") else options
    monkeypatch.setattr(glue, "lazy_import_flash_attention", lambda *args, **kwargs: (functions, options))
    # The stand-in takes fp32, so that results can be compared closely.
    monkeypatch.setattr(glue, "fa_peft_integration_check", lambda q, k, v, dtype: (q, k, v))
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *args: None, raising=False)
    for config in (model.config, *(getattr(model.config, name) for name in model.config.sub_configs)):
        config._attn_implementation_internal = "flash_attention_2"
    return model


@functools.cache
def give_the_operator_cpu_kernels():
    """Beneath PyTorch's own varlen operator, so that a compiler meets the real one. Causal, and for good."""

    def attend(q, k, v, *layout):
        return by_segment(q, k, v, *layout[:4], None, (-1, 0))

    @torch_varlen._varlen_attn.register_kernel("cpu")
    def forward(q, k, v, *layout):
        output = torch.empty_like(q).copy_(attend(q, k, v, *layout))
        return output, torch.zeros(q.shape[1], len(q)), torch.zeros(2, dtype=torch.uint64)

    @torch_varlen._varlen_attn_backward.register_kernel("cpu")
    def backward(grad, q, k, v, output, log_sums, *layout):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            gradients = torch.func.vjp(lambda *states: attend(*states, *layout), q, k, v)[1](grad)
        return tuple(torch.empty_like(x).copy_(gradient) for x, gradient in zip((q, k, v), gradients, strict=True))
