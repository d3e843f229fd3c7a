"""Decides, on each call, whether a q or k norm may be folded into the RoPE kernel."""

from types import ModuleType
from typing import Any

import torch
from torch.nn.modules import module as nn_module

from rope_patch._integrations.transformers.rotation import probes
from rope_patch._patching import Unsupported, require
from rope_patch._registry import Family

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _HOOKS)


class KnownNorms:
    """The family's own norm, once it has been seen to be an RMSNorm, and Liger's."""

    def __init__(self, family: Family, module: ModuleType) -> None:
        assert family.qk_norm is not None
        self._class = require(module, family.class_name(family.qk_norm))
        self._forward = self._class.forward
        self._offset = family.norm_offset
        if not probes.is_ligers(self._forward):
            self._check()

    def settings(self, norm: Any) -> tuple[float, float] | None:
        """The norm's epsilon and weight offset, or None if it has to be called.

        Hooks must run: tensor parallel reduces the weight's gradient in one, and ZeRO-3 and offload fetch it in one.
        """
        state = vars(norm)
        if any(map(state.get, _HOOKS)) or any(map(vars(nn_module).get, _GLOBAL_HOOKS)):
            return None
        forward = state.get("forward") or type(norm).forward
        if probes.is_ligers(forward):
            # Accelerate's wrappers take on the name of what they wrap.
            plain = forward.__qualname__ == "LigerRMSNorm.forward" and "_hf_hook" not in state
            return (norm.variance_epsilon, norm.offset) if plain and norm.weight is not None else None
        if forward is self._forward and type(norm) is self._class:
            return _epsilon(norm), self._offset
        return None

    def _check(self) -> None:
        norm, x = self._class(8, eps=0.1), probes.noise(3, 8)
        with torch.no_grad():
            norm.weight.data = probes.noise(8)
            expected = torch.nn.functional.rms_norm(x, (8,), norm.weight + self._offset, _epsilon(norm))
            if not probes.agree([norm(x)], [expected]):
                raise Unsupported(f"{self._class.__name__} is not the RMSNorm that the kernel computes")


def _epsilon(norm: Any) -> float:
    state = vars(norm)
    return state["variance_epsilon"] if "variance_epsilon" in state else norm.eps
