"""Sends checked inputs to a kernel or to PyTorch."""

import functools
import importlib
from typing import Any

import torch

from rope_patch import _backend
from rope_patch._backend import KernelBuildError
from rope_patch.ops import _reference
from rope_patch.ops._reference import Pair

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def kernels_serve(cos: torch.Tensor, sin: torch.Tensor, *tensors: torch.Tensor) -> bool:
    """Whether a kernel can take this call.

    Tracers get the PyTorch maths, which Inductor fuses with its neighbours. So do tensor subclasses such as DTensor,
    float64, and tables that are being trained.
    """
    if torch.compiler.is_compiling() or not _backend.use_triton(cos) or cos.requires_grad or sin.requires_grad:
        return False
    for tensor in (cos, *tensors):
        if type(tensor) not in _PLAIN_TYPES or tensor.dtype == torch.float64:
            return False
    return not (torch._C._are_functorch_transforms_active() or torch._C._is_tracing())


def rope(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    heads_first: bool = False,
    interleaved: bool = False,
) -> Pair:
    if kernels_serve(cos, sin, q, k):
        try:
            return _autograd().rope(q, k, cos, sin, heads_first, interleaved)
        except KernelBuildError as error:
            _backend.give_up_on_triton(error)
    return _reference.rope(q, k, cos, sin, heads_first, interleaved)


def qk_norm_rope(
    q: torch.Tensor,
    k: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    eps: float,
    offset: float,
    heads_first: bool = False,
) -> Pair:
    if kernels_serve(cos, sin, q, k, q_weight, k_weight):
        try:
            return _autograd().qk_norm_rope(q, k, q_weight, k_weight, cos, sin, eps, offset, heads_first)
        except KernelBuildError as error:
            _backend.give_up_on_triton(error)
    return _reference.qk_norm_rope(q, k, q_weight, k_weight, cos, sin, eps, offset, heads_first)


def mla_rope(
    q: torch.Tensor, kv: torch.Tensor, k_rope: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if kernels_serve(cos, sin, q, kv, k_rope):
        try:
            return _autograd().mla_rope(q, kv, k_rope, cos, sin, interleaved)
        except KernelBuildError as error:
            _backend.give_up_on_triton(error)
    return _reference.mla_rope(q, kv, k_rope, cos, sin, interleaved)


@functools.cache
def _autograd() -> Any:
    # Imported late: Triton is optional, slow to import, and reads TRITON_INTERPRET when a kernel is defined.
    try:
        return importlib.import_module("rope_patch.ops._autograd")
    except Exception as error:
        raise KernelBuildError from error
