"""Copies tensors to the host in a single sync, and detects the tracers under which that is impossible."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._subclasses import FakeTensor

Array = NDArray[Any]


def to_host(values: Sequence[Any]) -> list[Any]:
    """Tensors and lists as NumPy arrays, for one host sync in all. None stays None."""
    values = [torch.stack(list(value)) if _is_list_of_tensors(value) else value for value in values]
    on_gpu = {index: value for index, value in enumerate(values) if getattr(value, "is_cuda", False)}
    copies = {index: value.to("cpu", non_blocking=True) for index, value in on_gpu.items()}
    for device in {value.device for value in on_gpu.values()}:
        torch.cuda.current_stream(device).synchronize()
    return [None if value is None else _as_array(copies.get(index, value)) for index, value in enumerate(values)]


def _is_list_of_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], torch.Tensor)


def _as_array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def is_traced(tensor: Tensor) -> bool:
    """Whether copying the tensor to the host would fail, or would freeze its values into a graph."""
    if torch.compiler.is_compiling() or under_other_tracer(tensor):
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def under_other_tracer(tensor: Tensor) -> bool:
    """Whether a tracer is active that, unlike torch.compile, does not allow a graph break."""
    if torch.compiler.is_compiling():
        return False
    without_values = tensor.is_meta or isinstance(tensor, FakeTensor)
    faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return without_values or faking or torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
