"""Dispatches validated inputs to a Triton kernel or to its PyTorch equivalent."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from rope_patch._kernels import availability
from rope_patch._kernels.availability import KernelBuildError

Result = TypeVar("Result")

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def can_use_kernels(cos: torch.Tensor, sin: torch.Tensor, *tensors: torch.Tensor) -> bool:
    """Whether a kernel can take this call.

    Tracers get the PyTorch version, which Inductor fuses with adjacent operations. So do tensor subclasses such as
    DTensor, float64 inputs, and cos and sin tables that require gradients.
    """
    if torch.compiler.is_compiling() or not availability.use_triton(cos) or cos.requires_grad or sin.requires_grad:
        return False
    return are_plain(cos, *tensors) and not (torch._C._are_functorch_transforms_active() or torch._C._is_tracing())


def are_plain(*tensors: torch.Tensor) -> bool:
    for tensor in tensors:  # noqa: SIM110  (a generator costs more than these checks do)
        if type(tensor) not in _PLAIN_TYPES or tensor.dtype is torch.float64:
            return False
    return True


def run(reference: Callable[..., Result], by_kernel: bool, *arguments: Any) -> Result:
    """Call a function of `_reference` or, with `by_kernel`, the function of the same name in `_autograd`."""
    if by_kernel:
        try:
            return getattr(_autograd(), reference.__name__)(*arguments)
        except KernelBuildError as error:
            availability.give_up_on_triton(error)
    return reference(*arguments)


@functools.cache
def _autograd() -> Any:
    # Imported late: Triton is optional, slow to import, and reads TRITON_INTERPRET when a kernel is defined.
    try:
        return importlib.import_module("rope_patch.ops._autograd")
    except Exception as error:
        raise KernelBuildError from error


def promoted(q: torch.Tensor, k: torch.Tensor, *factors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Cast q and k to the dtype that multiplying by `factors` gives in PyTorch. A kernel writes the dtype it reads."""
    dtype = q.dtype
    others = [tensor.dtype for tensor in (k, *factors) if tensor.dtype != dtype]
    if not others:
        return q, k
    # Under autocast, transformers promotes to the table's fp32 and attention casts straight back, so skip both.
    kind = q.device.type
    if k.dtype == dtype and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == dtype:
        return q, k
    dtype = functools.reduce(torch.promote_types, others, dtype)
    return q.to(dtype), k.to(dtype)
