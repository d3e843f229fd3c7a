"""The work that the kernel benchmark times, as each contender would do it.

Text contenders all start from [batch, seq, heads, head_dim] projections and end with attention's
[batch, heads, seq, head_dim].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from liger_kernel.transformers.rms_norm import LigerRMSNorm, LigerRMSNormForQwen3Next
from liger_kernel.transformers.rope import liger_rotary_pos_emb, liger_rotary_pos_emb_vision
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.qwen3 import modeling_qwen3 as qwen3
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5

from benchmarks.peers import unsloth_kernels
from rope_patch import ops


@dataclass
class Work:
    inputs: list[torch.Tensor]
    contenders: dict[str, Callable[..., Any]]
    bytes_moved: int
    weights: tuple[torch.Tensor, ...] = ()


def rope(tokens: int) -> Work:
    inputs, (cos, sin) = [_random(1, tokens, 32, 128), _random(1, tokens, 8, 128)], _table(1, tokens, 128)
    unsloth, flat_cos, flat_sin = unsloth_kernels()[0].fast_rope_embedding, cos[0], sin[0]
    contenders = {
        "rope_patch": lambda q, k: _swap(*ops.rope(q, k, cos, sin)),
        "unpatched": lambda q, k: qwen3.apply_rotary_pos_emb(*_swap(q, k), cos, sin),
        "liger": lambda q, k: liger_rotary_pos_emb(*_swap(q, k), cos, sin),
        "unsloth": lambda q, k: unsloth(*_swap(q, k), flat_cos, flat_sin),
    }
    return Work(inputs, contenders, 4 * _size(*inputs))


def qk_norm(tokens: int, trained: bool, batch: int = 1) -> Work:
    inputs, (cos, sin) = [_random(batch, tokens, heads, 128) for heads in (32, 8)], _table(batch, tokens, 128)
    work, norms = _normed(inputs, cos, sin, qwen3, qwen3.Qwen3RMSNorm, LigerRMSNorm, 0.0, trained)
    unsloth, flat_cos, flat_sin = unsloth_kernels()[1], cos.flatten(0, 1), sin.flatten(0, 1)
    if tokens == 1:
        rows = torch.arange(batch, device="cuda")[:, None]
        work.contenders["unsloth"] = lambda q, k: unsloth.decode_qk_norm_rope(*norms, q, k, flat_cos, flat_sin, rows)
    else:
        work.contenders["unsloth"] = lambda q, k: unsloth.fast_qk_norm_rope(*norms, q, k, flat_cos, flat_sin)
    return work


def qwen3_5_norm(tokens: int) -> Work:
    inputs, (cos, sin) = [_random(1, tokens, 16, 256), _random(1, tokens, 4, 256)], _table(1, tokens, 64)
    return _normed(inputs, cos, sin, qwen3_5, qwen3_5.Qwen3_5RMSNorm, LigerRMSNormForQwen3Next, 1.0, True)[0]


def vision(patches: int, tables: torch.dtype = torch.float32) -> Work:
    inputs, (cos, sin) = [_random(patches, 16, 72), _random(patches, 16, 72)], _table(1, patches, 72, tables)
    flat_cos, flat_sin = cos[0], sin[0]
    contenders = {
        "rope_patch": lambda q, k: [x.squeeze(0) for x in ops.rope(q.unsqueeze(0), k.unsqueeze(0), cos, sin)],
        "unpatched": lambda q, k: qwen3_5.apply_rotary_pos_emb_vision(q, k, flat_cos, flat_sin),
        "liger": lambda q, k: liger_rotary_pos_emb_vision(q, k, flat_cos, flat_sin),
    }
    return Work(inputs, contenders, 4 * _size(*inputs))


def latent(tokens: int) -> Work:
    from megatron.core.fusions import fused_mla_yarn_rope_apply as megatron

    q, kv, shared = _random(1, tokens, 128, 192), _random(1, tokens, 128, 256), _random(1, tokens, 1, 64)
    cos, sin = _table(1, tokens, 64)

    def unpatched(q: torch.Tensor, kv: torch.Tensor, shared: torch.Tensor) -> tuple[torch.Tensor, ...]:
        q, kv, shared = _swap(q, kv, shared)
        (q_plain, q_rotary), (key, value) = q.split([128, 64], -1), kv.split([128, 128], -1)
        q_rotary, shared = deepseek.apply_rotary_pos_emb_interleave(q_rotary, shared, cos, sin)
        return torch.cat([q_plain, q_rotary], -1), torch.cat([key, shared.expand(-1, 128, -1, -1)], -1), value

    def by_megatron(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        q, kv, shared = (x.view(tokens, 1, *x.shape[2:]) for x in inputs)
        tables = (cos.view(tokens, 1, 1, 64), sin.view(tokens, 1, 1, 64))
        query = megatron.fused_apply_mla_rope_for_q(q, *tables, 128, 64)
        return query, *megatron.fused_apply_mla_rope_for_kv(kv, shared, *tables, 64, 128, 128)

    contenders = {
        "rope_patch": lambda *x: _swap(*ops.mla_rope(*x, cos, sin, interleaved=True)),
        "unpatched": unpatched,
        "megatron": by_megatron,
    }
    # Forward reads q and half of kv, and writes q and a key of q's size; the value is a view.
    # Backward reads three gradients and writes those of q and kv.
    return Work([q, kv, shared], contenders, 6 * _size(q) + 2 * _size(kv) + 2 * _size(shared))


def _normed(
    inputs: list[torch.Tensor],
    cos: torch.Tensor,
    sin: torch.Tensor,
    modeling: Any,
    unpatched_class: Any,
    liger_class: Any,
    offset: float,
    trained: bool,
) -> tuple[Work, list[Any]]:
    dim, rotary = inputs[0].shape[-1], cos.shape[-1]
    layers = [
        norm(dim).to("cuda", torch.bfloat16).requires_grad_(trained) for norm in (unpatched_class, liger_class) * 2
    ]
    q_norm, liger_q_norm, k_norm, liger_k_norm = layers
    contenders = {
        "rope_patch": lambda q, k: _swap(
            *ops.qk_norm_rope(
                q, k, q_norm.weight, k_norm.weight, cos, sin, eps=1e-6, weight_offset=offset, rotary_dim=rotary
            )
        ),
        "unpatched": lambda q, k: modeling.apply_rotary_pos_emb(*_swap(q_norm(q), k_norm(k)), cos, sin),
        "liger": lambda q, k: liger_rotary_pos_emb(*_swap(liger_q_norm(q), liger_k_norm(k)), cos, sin),
    }
    weights = tuple(layer.weight for layer in layers if trained)
    return Work(inputs, contenders, 5 * _size(*inputs), weights), [q_norm, k_norm]


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).requires_grad_()


def _table(batch: int, tokens: int, rotary: int, dtype: torch.dtype = torch.bfloat16) -> tuple[torch.Tensor, ...]:
    angles = 6 * torch.rand(batch, tokens, rotary // 2, device="cuda").repeat(1, 1, 2)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def _swap(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _size(*tensors: torch.Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)
