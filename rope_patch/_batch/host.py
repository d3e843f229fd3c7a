"""The one read of the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]


def to_host(values: Sequence[Any]) -> list[Any]:
    """Tensors and lists as NumPy arrays, for one host sync in all. None stays None."""
    values = [torch.stack(list(value)) if _lists_tensors(value) else value for value in values]
    on_gpu = {index: value for index, value in enumerate(values) if getattr(value, "is_cuda", False)}
    copies = {index: value.to("cpu", non_blocking=True) for index, value in on_gpu.items()}
    for device in {value.device for value in on_gpu.values()}:
        torch.cuda.current_stream(device).synchronize()
    return [None if value is None else _as_array(copies.get(index, value)) for index, value in enumerate(values)]


def _lists_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], torch.Tensor)


def _as_array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)
