"""The operations in plain PyTorch. Like the kernels, they compute in fp32 and return the input's dtype."""

import torch

Pair = tuple[torch.Tensor, torch.Tensor]


def rope(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, heads_first: bool, interleaved: bool
) -> Pair:
    q_out, k_out = (_rotate(_widen(x), cos, sin, heads_first, interleaved).to(x.dtype) for x in (q, k))
    return q_out, k_out


def qk_norm_rope(
    q: torch.Tensor,
    k: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    eps: float,
    offset: float,
    heads_first: bool,
) -> Pair:
    def norm_and_rotate(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        wide = _widen(x)
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * (_widen(weight) + offset)
        return _rotate(normed, cos, sin, heads_first, False).to(x.dtype)

    return norm_and_rotate(q, q_weight), norm_and_rotate(k, k_weight)


def mla_rope(
    q: torch.Tensor, kv: torch.Tensor, k_rope: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    def rotate(x: torch.Tensor, heads: int) -> torch.Tensor:
        halves = torch.cat((x[..., 0::2], x[..., 1::2]), -1) if interleaved else x
        return _rotate(_widen(halves), cos, sin, False, False).expand(-1, -1, heads, -1).to(x.dtype)

    plain = q.shape[3] - k_rope.shape[3]
    query = torch.cat((q[..., :plain], rotate(q[..., plain:], q.shape[2])), -1)
    key = torch.cat((kv[..., :plain], rotate(k_rope, kv.shape[2])), -1)
    return query, key, kv[..., plain:]


def _widen(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rotate(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, heads_first: bool, interleaved: bool
) -> torch.Tensor:
    rotary = cos.shape[2]
    head_axis = 1 if heads_first else 2
    first_cos, second_cos = cos.unsqueeze(head_axis).chunk(2, -1)
    first_sin, second_sin = sin.unsqueeze(head_axis).chunk(2, -1)
    first, second = (x[..., 0:rotary:2], x[..., 1:rotary:2]) if interleaved else x[..., :rotary].chunk(2, -1)
    rotated = (first * first_cos - second * first_sin, second * second_cos + first * second_sin)
    parts = (torch.stack(rotated, -1).flatten(-2),) if interleaved else rotated
    return torch.cat((*parts, x[..., rotary:]), -1)
