"""Runs the fused QK-norm and RoPE kernel in Unsloth's Qwen3 layers, where Unsloth has no fused kernel of its own."""

import contextlib
from dataclasses import dataclass, replace
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from rope_patch import ops
from rope_patch._kernels import availability
from rope_patch._patching import Function, Ledger, UpstreamChanged, require

Pair = tuple[torch.Tensor, torch.Tensor]


def install(qwen3: ModuleType, ledger: Ledger) -> None:
    if hasattr(qwen3, "fast_qk_norm_rope"):
        ledger.wrap(qwen3, "fast_qk_norm_rope", _fuse_trained_norms)
        ledger.note("for trained norms; Unsloth's own fused kernel handles frozen ones")
        return
    _check_norms_lead_to_rotation(qwen3)
    ledger.wrap(qwen3, "fast_rms_layernorm", _defer_norm)
    ledger.wrap(qwen3, "fast_rope_embedding", _finish_with_rotation)


def rows_for(q: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor | None = None) -> Pair:
    """Select from Unsloth's full tables one row for each token of a ``[batch, seq, heads, head_dim]`` q."""
    if cos.ndim == 2:
        rows = (None, slice(q.shape[1])) if positions is None else positions.reshape(-1, q.shape[1]).to(cos.device)
        cos, sin = cos[rows], sin[rows]
    dtype = cos.dtype if cos.dtype == torch.float32 else q.dtype
    return cos.to(q.device, dtype), sin.to(q.device, dtype)


def _fused(q_norm: Any, k_norm: Any, q: torch.Tensor, k: torch.Tensor, *tables: Any) -> Pair:
    q, k = ops.qk_norm_rope(q, k, q_norm.weight, k_norm.weight, *rows_for(q, *tables), eps=q_norm.variance_epsilon)
    return q.transpose(1, 2), k.transpose(1, 2)


def _fuse_trained_norms(original: Function) -> Function:
    def norm_and_rotate(q_norm: Any, k_norm: Any, q: torch.Tensor, k: torch.Tensor, *tables: Any) -> Pair:
        trained = q_norm.weight.requires_grad or k_norm.weight.requires_grad
        return (_fused if trained and availability.use_triton(q) else original)(q_norm, k_norm, q, k, *tables)

    return norm_and_rotate


@dataclass
class _DeferredNorm:
    """Replaces a norm's output until RoPE is applied. It is not a tensor, so any other use raises an error."""

    norm: Any
    heads: torch.Tensor
    shape: torch.Size

    def transpose(self, first: int, second: int) -> "_DeferredNorm":
        return replace(self, shape=self.heads.transpose(first, second).shape)

    @property
    def device(self) -> torch.device:
        return self.heads.device


def _defer_norm(original: Function) -> Function:
    return lambda norm, heads: (
        _DeferredNorm(norm, heads, heads.shape) if availability.use_triton(heads) else original(norm, heads)
    )


def _finish_with_rotation(original: Function) -> Function:
    def rotate(q: Any, k: Any, *tables: Any) -> Pair:
        return (
            _fused(q.norm, k.norm, q.heads, k.heads, *tables)
            if isinstance(q, _DeferredNorm)
            else original(q, k, *tables)
        )

    return rotate


def _check_norms_lead_to_rotation(qwen3: ModuleType) -> None:
    """Run the attention of a mock layer up to RoPE, and check that the norms' outputs reach it only transposed."""
    forward = require(qwen3, "Qwen3Attention_fast_forward")
    arrived: list[Any] = []

    def stop(q: Any, k: Any, *_: Any) -> None:
        arrived.extend((states.norm, tuple(states.shape)) for states in (q, k))
        raise StopIteration

    mocks = {
        "fast_rms_layernorm": lambda norm, heads: _DeferredNorm(norm, heads, heads.shape),
        "fast_rope_embedding": stop,
    }
    mocked = type(forward)(forward.__code__, {**vars(qwen3), **mocks}, argdefs=forward.__defaults__)
    layer = SimpleNamespace(
        config=SimpleNamespace(num_attention_heads=2, num_key_value_heads=2), num_key_value_groups=1, head_dim=4,
        q_norm="q", k_norm="k", apply_qkv=lambda _, hidden: (hidden, hidden, hidden),
    )  # fmt: skip
    with contextlib.suppress(StopIteration):
        mocked(layer, torch.zeros(1, 3, 8), position_embeddings=(torch.zeros(3, 4), torch.zeros(3, 4)))
    if arrived != [("q", (1, 2, 3, 4)), ("k", (1, 2, 3, 4))]:
        raise UpstreamChanged("Unsloth's Qwen3 attention no longer rotates straight after the q and k norms")
