"""A launcher that skips Triton's argument binding, which costs more than a short kernel does."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from packaging.version import Version

from rope_patch._kernels.availability import KernelBuildError

# The releases whose compiled kernels take the argument list below. Any other goes through Triton's own launcher.
_KNOWN_RELEASE = (3, 3) <= Version(triton.__version__).release < (3, 9)


def can_relaunch() -> bool:
    # On ROCm, Triton compiles a variant with 32-bit offsets for tensors under 2 GiB, which a larger one must not get.
    return _KNOWN_RELEASE and torch.version.hip is None


class Kernel:
    """Decorates a kernel whose arguments are pointers, then annotated scalars, then constants.

    No scalar is specialised on, so a new length or stride never compiles anything.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters
        scalars = [name for name, param in parameters.items() if isinstance(param.annotation, triton.language.dtype)]
        self.jitted = triton.jit(function, do_not_specialize=scalars)
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self,
        programs: int,
        tensors: Sequence[torch.Tensor],
        scalars: Sequence[float],
        constants: tuple[Any, ...],
        warps: int,
    ) -> None:
        if programs == 0:
            return
        if not tensors[0].is_cuda:
            self._bind_and_launch(programs, (*tensors, *scalars, *constants), warps)
            return
        device = tensors[0].get_device()
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                self(programs, tensors, scalars, constants, warps)
            return
        addresses = [tensor.data_ptr() for tensor in tensors]
        key = (device, constants, warps, *[tensor.dtype for tensor in tensors], *[at & 15 for at in addresses])
        if (known := self._compiled.get(key)) is not None:
            run, function, metadata, _ = known
            stream = torch._C._cuda_getCurrentRawStream(device)
            # Inductor launches kernels the same way. The three Nones replace the hooks of Triton's profiler.
            run(programs, 1, 1, stream, function, metadata, None, None, None, *addresses, *scalars, *constants)
            return
        compiled = self._bind_and_launch(programs, (*tensors, *scalars, *constants), warps)
        if can_relaunch():
            # Keep a reference to the kernel too, because Triton unloads it when it is garbage collected.
            self._compiled[key] = compiled.run, compiled.function, compiled.packed_metadata, compiled

    def _bind_and_launch(self, programs: int, arguments: tuple[Any, ...], warps: int) -> Any:
        try:
            return self.jitted[(programs,)](*arguments, num_warps=warps)
        except Exception as error:
            # Falling back to PyTorch cannot help with a CUDA error, which may come from an earlier kernel.
            if "[CUDA]" in str(error) and "image" not in str(error):
                raise
            raise KernelBuildError from error
