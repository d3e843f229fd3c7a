"""Takes tokens out of a flattened batch, and puts them back."""

from typing import Any

import torch
from torch import Tensor


def unpad(rows: Tensor, indices: Tensor | None) -> Tensor:
    """``rows[indices]``, for indices without repeats. None stands for all of them."""
    return rows if indices is None else _Unpad.apply(rows, indices.to(rows.device))


def pad(rows: Tensor, indices: Tensor | None, count: int, beneath: Tensor | None = None) -> Tensor:
    """Spread ``rows`` over ``count`` tokens. The rest get zeros, or keep their values in ``beneath``."""
    if indices is None:
        return rows
    whole = rows.new_zeros(count, *rows.shape[1:]) if beneath is None else beneath
    # Unlike index_copy_, this does not keep `rows` alive for the backward pass.
    return whole.index_put_((indices.to(rows.device),), rows)


class _Unpad(torch.autograd.Function):
    """Its gradient needs neither a sort nor atomic adds."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.count = rows.shape[0]
        return rows.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.count, *grad.shape[1:]).index_copy_(0, ctx.saved_tensors[0], grad), None


class Repeat:
    """``rows[indices]``, for indices with repeats. One kernel sums the gradient, in fp32 and without atomics."""

    def __init__(self, indices: Tensor, count: int, device: torch.device) -> None:
        """From host indices into ``count`` rows. An index of -1 gets any row, and passes no gradient back."""
        sorted_indices, order = indices.sort(stable=True)
        offsets = torch.searchsorted(sorted_indices, torch.arange(count, device="cpu"))
        parts = indices.clamp(min=0), order[offsets[0] :], offsets - offsets[0]
        self._tensors = torch.cat(parts).to(device, non_blocking=True).split([len(part) for part in parts])

    def __call__(self, rows: Tensor) -> Tensor:
        return _Repeat.apply(rows, *(each.to(rows.device) for each in self._tensors))


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, indices: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(order, offsets)
        return rows.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        order, offsets = ctx.saved_tensors
        summed = torch.nn.functional.embedding_bag(order, grad.reshape(len(grad), -1), offsets, mode="sum")
        return summed.view(-1, *grad.shape[1:]), None, None, None
