"""Differentiable rotary operations. They never change their inputs, and they check every size before a launch.

q and k are ``[batch, seq, heads, head_dim]`` with any strides. cos and sin are ``[batch or 1, seq, rotary_dim]`` in
the layout that transformers uses for Llama, where the second half of the last axis repeats the first.
"""

import torch

from rope_patch.ops import _checks, _dispatch, _reference

__all__ = ["mla_rope", "qk_norm_rope", "rope"]


def rope(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    rotary_dim: int | None = None,
    interleaved: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate the first `rotary_dim` channels of each head, by default all of them.

    Channel ``i`` is paired with channel ``i + rotary_dim / 2``. With `interleaved`, ``2i`` is paired with ``2i + 1``.
    """
    _checks.rotation(q, k, cos, sin, rotary_dim)
    _checks.table_precision(q, cos)
    by_kernel = _dispatch.can_use_kernels(cos, sin, q, k)
    return _dispatch.run(_reference.rope, by_kernel, q, k, cos, sin, False, interleaved)


def qk_norm_rope(
    q: torch.Tensor,
    k: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    eps: float,
    weight_offset: float = 0.0,
    rotary_dim: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """RMS-normalise each head, scale it by ``weight_offset + weight``, then rotate it as `rope` does."""
    _checks.rotation(q, k, cos, sin, rotary_dim)
    _checks.table_precision(q, cos)
    _checks.norm(q, q_weight, k_weight, eps)
    by_kernel = _dispatch.can_use_kernels(cos, sin, q, k, q_weight, k_weight)
    return _dispatch.run(
        _reference.qk_norm_rope, by_kernel, q, k, q_weight, k_weight, cos, sin, float(eps), float(weight_offset), False
    )


def mla_rope(
    q: torch.Tensor,
    kv: torch.Tensor,
    k_rope: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    interleaved: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the query, key and value of multi-head latent attention.

    Args:
        q: ``[batch, seq, heads, nope_dim + rope_dim]``. Its last `rope_dim` channels rotate.
        kv: ``[batch, seq, heads, nope_dim + v_dim]``. The value returned is a view of it.
        k_rope: ``[batch, seq, 1, rope_dim]``, the shared key, which is rotated once and appended to every head's key.
        cos: ``[batch or 1, seq, rope_dim]``.
        sin: The same shape.
        interleaved: Whether the input's rotary channels are interleaved pairs. The output always has them as two
            halves, as in DeepSeek-V3.
    """
    _checks.latent(q, kv, k_rope, cos, sin)
    _checks.table_precision(q, cos)
    by_kernel = _dispatch.can_use_kernels(cos, sin, q, kv, k_rope)
    return _dispatch.run(_reference.mla_rope, by_kernel, q, kv, k_rope, cos, sin, interleaved)
