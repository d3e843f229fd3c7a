"""Gathers and scatters the tokens of a flattened batch, with fast and deterministic backward passes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def unpad(rows: Tensor, indices: Tensor | None) -> Tensor:
    """``rows[indices]``, for indices without repeats. None stands for all of them."""
    return rows if indices is None else _Unpad.apply(rows, indices.to(rows.device))


def pad(rows: Tensor, indices: Tensor | None, count: int, into: Tensor | None = None) -> Tensor:
    """Scatter ``rows`` to ``indices`` among ``count`` tokens. The others are zeros, or keep their value in ``into``."""
    if indices is None:
        return rows
    whole = rows.new_zeros(count, *rows.shape[1:]) if into is None else into
    # Unlike index_copy_, this does not keep `rows` alive for the backward pass.
    return whole.index_put_((indices.to(rows.device),), rows)


class _Unpad(torch.autograd.Function):
    """A gather whose indices are unique, so that its backward pass needs neither a sort nor atomic adds."""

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
        """`indices` is a CPU tensor that indexes ``count`` rows. An index of -1 gets row 0, and no gradient."""
        # NumPy's stable sort is fast here, because the indices consist of long ascending runs.
        order = indices.numpy().argsort(kind="stable")
        offsets = indices.numpy()[order].searchsorted(np.arange(count))
        parts = indices.numpy().clip(min=0), order[offsets[0] :], offsets - offsets[0]
        self._tensors = (
            torch.from_numpy(np.concatenate(parts)).to(device, non_blocking=True).split(list(map(len, parts)))
        )

    def __call__(self, *rows: Tensor) -> tuple[Tensor, ...]:
        return _Repeat.apply(*(part.to(rows[0].device) for part in self._tensors), *rows)


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, order: Tensor, offsets: Tensor, *rows: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(order, offsets)
        return tuple(part.index_select(0, indices) for part in rows)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        order, offsets = ctx.saved_tensors
        sums = [functional.embedding_bag(order, grad.reshape(len(grad), -1), offsets, mode="sum") for grad in grads]
        return None, None, None, *(part.view(-1, *grad.shape[1:]) for part, grad in zip(sums, grads, strict=True))
