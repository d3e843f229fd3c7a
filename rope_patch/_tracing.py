"""Whether a tensor's values can be looked at."""

import torch
from torch import Tensor
from torch._subclasses import FakeTensor


def is_traced(tensor: Tensor) -> bool:
    """True where reading it would fail, or would freeze its values into a graph."""
    if torch.compiler.is_compiling() or under_other_tracer(tensor):
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def under_other_tracer(tensor: Tensor) -> bool:
    """Those that, unlike torch.compile, offer no way out of the graph."""
    if torch.compiler.is_compiling():
        return False
    without_values = tensor.is_meta or isinstance(tensor, FakeTensor)
    faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return without_values or faking or torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
