"""Unsloth's RoPE kernels without the rest of Unsloth, whose import would patch the other contenders."""

import ast
import contextlib
import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton

_ROOT = Path(__file__).parents[1] / ".stacks/unsloth-2026.10/unsloth"
# Taken from Unsloth's own utils.py, so that its kernels launch as it would launch them.
_LAUNCH_SETTINGS = {"calculate_settings", "norm_num_warps", "_cuda_capability"}


@functools.cache
def unsloth_kernels() -> tuple[ModuleType, ModuleType]:
    """Its `rope_embedding` and `qk_norm_rope` modules."""
    one_gpu = {"DEVICE_TYPE": "cuda", "DEVICE_TYPE_TORCH": "cuda", "DEVICE_COUNT": 1}
    _module("unsloth", __path__=[str(_ROOT)])
    _module("unsloth.kernels", __path__=[str(_ROOT / "kernels")])
    _module("unsloth.device_type", **one_gpu)
    utils = _module("unsloth.kernels.utils", **one_gpu, torch=torch, functools=functools)
    utils.MAX_FUSED_SIZE, utils._NORM_ARCH_WARPS, utils.next_power_of_2 = 65536, True, triton.next_power_of_2
    utils.torch_device_stream, utils.torch_gpu_device = torch.cuda.current_stream, contextlib.nullcontext
    utils.long_indexing = importlib.import_module("unsloth.kernels.indexing").long_indexing
    source = ast.parse((_ROOT / "kernels/utils.py").read_text())
    source.body = [node for node in source.body if getattr(node, "name", None) in _LAUNCH_SETTINGS]
    exec(compile(source, "utils.py", "exec"), vars(utils))
    return (
        importlib.import_module("unsloth.kernels.rope_embedding"),
        importlib.import_module("unsloth.kernels.qk_norm_rope"),
    )


def _module(name: str, **attributes: Any) -> Any:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(attributes)
    return sys.modules[name]
