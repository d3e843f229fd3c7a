"""A stand-in for a CUDA device, so that real Unsloth runs on a CPU with its Triton kernels interpreted.

Call `install()` before `import unsloth`. It changes torch for the rest of the process. It says nothing about speed,
bf16, 4-bit weights, CUDA graphs or torch.compile.
"""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import torch

_MEMORY = 80 * 2**30
# Unsloth picks a table by `tensor.device.index`, which is None on a plain CPU.
_INDEXED_CPU = torch.device("cpu", 0)


def install():
    os.environ.update(TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1", ACCELERATE_USE_CPU="1")
    # These look for a GPU as they load, and must find none.
    import bitsandbytes  # noqa: F401
    import torch._dynamo
    import torch._inductor.config

    _describe_a_card_to_triton()
    _describe_a_card_to_torch()
    _StayOnCpu().__enter__()
    real_device = torch._C.TensorBase.device.__get__
    torch.Tensor.device = property(lambda tensor: _INDEXED_CPU if tensor.is_cpu else real_device(tensor))


def _describe_a_card_to_triton():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia import driver

    card = mock.Mock()
    card.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    card.get_benchmarker.return_value = lambda kernel, quantiles: [0.0] * len(quantiles)
    card.get_current_device.return_value = 0
    card.utils.get_device_properties.return_value = {"max_shared_mem": 227 * 1024, "multiprocessor_count": 132}
    triton.runtime.driver.set_active(card)
    driver.libcuda_dirs = list  # or Unsloth runs ldconfig to look for the driver


class _Stream(contextlib.nullcontext):
    """Also serves as a device guard: there is nothing to switch to and nothing to wait for."""

    cuda_stream = idx = 0

    def __init__(self, *args, **kwargs):
        super().__init__()

    def synchronize(self, *args):
        pass

    wait_stream = is_capturing = synchronize


def _describe_a_card_to_torch():
    card = SimpleNamespace(name="stand-in", major=9, minor=0, total_memory=_MEMORY, multi_processor_count=132)
    answers = {
        "is_available": True, "device_count": 1, "current_device": 0, "is_current_stream_capturing": False,
        "get_device_name": card.name, "get_device_properties": card, "get_device_capability": (9, 0),
        "mem_get_info": (_MEMORY, _MEMORY), "current_stream": _Stream(), "default_stream": _Stream(),
        **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_reserved"], 0),
        **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache"]),
    }  # fmt: skip
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.is_bf16_supported = lambda including_emulation=True: True
    torch.cuda.memory.mem_get_info = torch.cuda.mem_get_info
    torch.cuda.device = torch.cuda.stream = torch.cuda.Stream = _Stream
    torch.accelerator.current_stream = _Stream
    torch._C._cuda_getCurrentRawStream = lambda index: 0


def _names_a_device(value):
    if isinstance(value, torch.device):
        return value.type != "meta"
    return type(value) is int or (isinstance(value, str) and value.startswith("cuda"))


class _StayOnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if function is not torch.device and _names_a_device(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if function is torch.Tensor.to and len(args) > 1 and _names_a_device(args[1]):
            args = (args[0], "cpu", *args[2:])
        return function(*args, **kwargs)
