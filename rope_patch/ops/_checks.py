"""Validates shapes, dtypes and devices before a kernel is launched. No values are read, so there is no host sync."""

import torch

from rope_patch._errors import RopePatchError

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def rotation(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    rotary_dim: int | None,
    heads_first: bool = False,
    widening: int = 1,
) -> None:
    """Validate the inputs of RoPE. `widening` is 2 if cos and sin hold each angle once instead of twice."""
    batch, seq, head_dim = _same_tokens(q, k, "k", heads_first)
    if k.shape[3] != head_dim:
        raise RopePatchError(f"q has heads of {head_dim} channels but k has heads of {k.shape[3]}. They must be equal.")
    rotary = head_dim if rotary_dim is None else rotary_dim
    if not isinstance(rotary, int | torch.SymInt) or rotary % 2 or not 0 < rotary <= head_dim:
        raise RopePatchError(
            f"Cannot rotate {rotary!r} channels of a head of {head_dim}. Pass a rotary_dim that is an even integer "
            f"from 2 to {head_dim}."
        )
    _table(q, cos, sin, batch, seq)
    if cos.shape[2] * widening != rotary:
        raise RopePatchError(
            f"cos and sin are {cos.shape[2]} wide, but {rotary} channels of each head are to rotate. Build the table "
            "with every angle twice, as transformers does; or, for a partial rotation, pass its width as rotary_dim."
        )


def table_precision(q: torch.Tensor, cos: torch.Tensor) -> None:
    if cos.dtype != q.dtype and cos.dtype != torch.float32:
        raise RopePatchError(f"cos and sin are {cos.dtype} but q is {q.dtype}. Build them in q's dtype or in float32.")


def norm(q: torch.Tensor, q_weight: torch.Tensor, k_weight: torch.Tensor, eps: float) -> None:
    expected, device = (q.shape[3],), q.device
    for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
        if weight.shape != expected or weight.device != device or weight.dtype not in _FLOATS:
            raise RopePatchError(
                f"{name} is {list(weight.shape)} of {weight.dtype} on {weight.device}. Pass one floating-point "
                f"weight for each channel of a head: {list(expected)} on {device}."
            )
    if not eps >= 0:
        raise RopePatchError(f"eps is {eps}. Pass the norm's epsilon, which is zero or more.")


def latent(q: torch.Tensor, kv: torch.Tensor, k_rope: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    batch, seq, head_dim = _same_tokens(q, kv, "kv")
    _same_tokens(q, k_rope, "k_rope")
    shared_heads, rotary = k_rope.shape[2:]
    if shared_heads != 1 or rotary % 2 or not 0 < rotary <= head_dim:
        raise RopePatchError(
            f"k_rope is {list(k_rope.shape)}. Pass one shared head with an even number of channels, at most q's "
            f"{head_dim}."
        )
    if kv.shape[3] < head_dim - rotary:
        raise RopePatchError(
            f"kv has {kv.shape[3]} channels per head, fewer than the {head_dim - rotary} of q that do not rotate. "
            "Pass each head's key and value side by side."
        )
    hint = " A table cached for another length or rotary_percent is the likely cause."
    _table(q, cos, sin, batch, seq, hint)
    if cos.shape[2] != rotary:
        raise RopePatchError(f"cos and sin are {cos.shape[2]} wide, but {rotary} channels rotate.{hint}")


def _same_tokens(q: torch.Tensor, other: torch.Tensor, name: str, heads_first: bool = False) -> tuple[int, int, int]:
    q_shape, shape = q.shape, other.shape
    seq_axis = 2 if heads_first else 1
    if len(q_shape) != 4 or len(shape) != 4 or q_shape[0] != shape[0] or q_shape[seq_axis] != shape[seq_axis]:
        axes = "heads, seq" if heads_first else "seq, heads"
        raise RopePatchError(
            f"q is {list(q_shape)} and {name} is {list(shape)}. Both must be [batch, {axes}, channels], with the "
            "same batch and seq."
        )
    if q.dtype != other.dtype or q.dtype not in _FLOATS or q.device != other.device:
        raise RopePatchError(
            f"q is {q.dtype} on {q.device} and {name} is {other.dtype} on {other.device}. Give both one "
            "floating-point dtype and one device."
        )
    return q_shape[0], q_shape[seq_axis], q_shape[3]


def _table(q: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, batch: int, seq: int, hint: str = "") -> None:
    shape = cos.shape
    if len(shape) != 3 or shape != sin.shape:
        raise RopePatchError(
            f"cos is {list(shape)} and sin is {list(sin.shape)}. Both must be [{batch} or 1, {seq}, rotary_dim].{hint}"
        )
    if shape[1] != seq:
        raise RopePatchError(
            f"cos and sin have {shape[1]} positions, but the sequence has {seq} tokens. Build the table from these "
            f"tokens' position ids, one row per token.{hint}"
        )
    if shape[0] != batch and shape[0] != 1:
        raise RopePatchError(
            f"cos and sin have a batch of {shape[0]}, but q has {batch}. Pass a table for each row, or one for all."
        )
    device = q.device
    if cos.device != device or sin.device != device:
        raise RopePatchError(f"cos is on {cos.device} and sin on {sin.device}, but q is on {device}. Move them to it.")
    if cos.dtype != sin.dtype or cos.dtype not in _FLOATS:
        raise RopePatchError(f"cos is {cos.dtype} and sin is {sin.dtype}. Give both one floating-point dtype.")
