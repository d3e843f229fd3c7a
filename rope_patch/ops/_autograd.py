"""Autograd functions for the Triton kernels. The public functions have the same signatures as in `_reference`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rope_patch._kernels import availability, latent, rotary
from rope_patch._kernels.availability import KernelBuildError
from rope_patch._kernels.norm_gradient import norm_gradients
from rope_patch.ops import _reference
from rope_patch.ops._reference import Pair

Gradients = tuple[torch.Tensor | None, ...]


def rope(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, heads_first: bool, interleaved: bool
) -> Pair:
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad):
        return _Rope.apply(q, k, cos, sin, heads_first, interleaved)
    return rotary.rotate(q, k, cos, sin, heads_first, interleaved)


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
    weights = (q_weight.contiguous(), k_weight.contiguous())
    if torch.is_grad_enabled():
        return _NormRope.apply(q, k, *weights, cos, sin, eps, offset, heads_first)
    return rotary.rotate(q, k, cos, sin, heads_first, weights=weights, eps=eps, offset=offset)


def mla_rope(
    q: torch.Tensor, kv: torch.Tensor, k_rope: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return _LatentRope.apply(q, kv, k_rope, cos, sin, interleaved)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, cos: Any, sin: Any, heads_first: bool, interleaved: bool) -> Pair:
        ctx.save_for_backward(cos, sin)
        ctx.options = (heads_first, interleaved)
        return rotary.rotate(q, k, cos, sin, heads_first, interleaved)

    @staticmethod
    def backward(ctx: Any, q_grad: Any, k_grad: Any) -> Gradients:
        cos, sin = ctx.saved_tensors
        heads_first, interleaved = ctx.options
        grads = _by_kernel(rotary.rotate, q_grad, k_grad, cos, sin, heads_first, interleaved, True)
        if grads is None:
            # The rotation is linear, so its gradient does not depend on the inputs, which were not saved.
            zeros = (torch.zeros_like(q_grad), torch.zeros_like(k_grad))
            grads = _by_pytorch(_reference.rope, zeros, (cos, sin, *ctx.options), (q_grad, k_grad))
        return *grads, None, None, None, None


class _NormRope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Any, k: Any, q_weight: Any, k_weight: Any, cos: Any, sin: Any, eps: float, offset: float,
        heads_first: bool,
    ) -> Pair:  # fmt: skip
        ctx.save_for_backward(q, k, q_weight, k_weight, cos, sin)
        ctx.options = (eps, offset, heads_first)
        return rotary.rotate(q, k, cos, sin, heads_first, weights=(q_weight, k_weight), eps=eps, offset=offset)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Gradients:
        q, k, q_weight, k_weight, cos, sin = ctx.saved_tensors
        eps, offset, heads_first = ctx.options
        trained = ctx.needs_input_grad[2] or ctx.needs_input_grad[3]
        grads = _by_kernel(
            norm_gradients, (q, k), incoming, (q_weight, k_weight), cos, sin, heads_first, eps, offset, trained
        )
        if grads is None:
            grads = _by_pytorch(_reference.qk_norm_rope, (q, k, q_weight, k_weight), (cos, sin, *ctx.options), incoming)
        return *grads, None, None, None, None, None


class _LatentRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Any, kv: Any, k_rope: Any, cos: Any, sin: Any, interleaved: bool) -> Gradients:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved, ctx.shapes = interleaved, (q.shape, kv.shape, k_rope.shape)
        # The value passes through here so that backward writes [key | value] once, not as a sum of two slices.
        return *latent.forward(q, kv, k_rope, cos, sin, interleaved), kv[..., q.shape[3] - k_rope.shape[3] :]

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Gradients:
        rest = (*ctx.saved_tensors, ctx.interleaved)
        grads = _by_kernel(latent.backward, *incoming, *rest)
        if grads is None:
            zeros = [incoming[0].new_zeros(shape) for shape in ctx.shapes]
            grads = _by_pytorch(_reference.mla_rope, zeros, rest, incoming)
        return *grads, None, None, None


def _by_kernel(kernel: Callable[..., Gradients], *arguments: Any) -> Gradients | None:
    """Run a backward kernel, or return None if the PyTorch version must be used."""
    # Grad mode is on under `create_graph=True`, and the kernels have no second derivative.
    if not torch.is_grad_enabled():
        try:
            return kernel(*arguments)
        except KernelBuildError as error:
            availability.give_up_on_triton(error)
    return None


def _by_pytorch(
    reference: Callable[..., Any], inputs: Sequence[torch.Tensor], rest: Sequence[Any], incoming: Sequence[Any]
) -> Gradients:
    """Compute the gradients by running the reference function again under autograd."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Use aliases, so that a tensor passed twice gets each of its gradients once.
        inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(reference(*inputs, *rest), inputs, incoming, create_graph=create_graph)
