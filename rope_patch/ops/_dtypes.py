"""Stock's type promotion, for kernels that write the dtype they read."""

import functools

import torch


def in_stock_dtype(q: torch.Tensor, k: torch.Tensor, *factors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """q and k in the dtype that stock's would have after being multiplied by `factors`."""
    dtype = q.dtype
    others = [tensor.dtype for tensor in (k, *factors) if tensor.dtype != dtype]
    if not others:
        return q, k
    # Under autocast, stock widens to the fp32 table only for attention to round the result straight back.
    kind = q.device.type
    if k.dtype == dtype and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == dtype:
        return q, k
    dtype = functools.reduce(torch.promote_types, others, dtype)
    return q.to(dtype), k.to(dtype)
