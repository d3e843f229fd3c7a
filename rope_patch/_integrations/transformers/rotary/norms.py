"""Decides, on each call, whether a q or k norm may be folded into the RoPE kernel."""

from operator import itemgetter
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules import module as nn_module

from rope_patch._integrations.transformers.rotary import probes
from rope_patch._patching import Unsupported, require
from rope_patch._registry import Family

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks = itemgetter(*_HOOKS)
_global_hooks = itemgetter(*(f"_global{name}" for name in _HOOKS))


class KnownNorms:
    """The family's own norm, once it has been seen to be an RMSNorm, and Liger's."""

    def __init__(self, family: Family, module: ModuleType) -> None:
        assert family.qk_norm is not None
        self._class = require(module, family.class_name(family.qk_norm))
        self._forward = self._class.forward
        self._offset = family.norm_offset
        self._is_upstreams = not probes.is_ligers(self._forward)
        if self._is_upstreams:
            self._check()

    def of(self, layer: Any) -> tuple[torch.Tensor, torch.Tensor, float, float] | None:
        """The weights of a layer's two norms, their epsilon and their weight offset; None if they have to be called."""
        # Read from the modules' dicts throughout: a module's attribute lookup is slow, and this runs for each layer.
        children = layer._modules
        if "q_norm" not in children or "k_norm" not in children or any(_global_hooks(vars(nn_module))):
            return None
        q, k = self._read(children["q_norm"]), self._read(children["k_norm"])
        return None if q is None or k is None or q[1:] != k[1:] else (q[0], *k)

    def _read(self, norm: Any) -> tuple[torch.Tensor, float, float] | None:
        state = vars(norm)
        # Tensor parallel reduces the weight's gradient in a hook, and ZeRO-3 and offload fetch it in one.
        if any(_hooks(state)):
            return None
        forward = state.get("forward") or type(norm).forward
        if getattr(forward, "__self__", None) is norm:
            forward = forward.__func__
        own_class = self._is_upstreams and type(norm) is self._class
        if own_class and forward is self._forward:
            offset = self._offset
        # Accelerate's wrappers take on the name of what they wrap.
        elif getattr(forward, "__qualname__", None) != "LigerRMSNorm.forward" or "_hf_hook" in state:
            return None
        elif probes.is_ligers(forward):
            offset = norm.offset
        elif own_class:  # Liger's as a hub kernel, which transformers may bind unasked
            offset = self._offset
        else:
            return None
        # FSDP1 turns a parameter into a plain attribute.
        weight = state.get("weight", state["_parameters"].get("weight"))
        return None if weight is None else (weight, _epsilon(norm), offset)

    def _check(self) -> None:
        norm, x = self._class(8, eps=0.1), probes.noise(3, 8)
        with torch.no_grad():
            norm.weight.data = probes.noise(8)
            expected = torch.nn.functional.rms_norm(x, (8,), norm.weight + self._offset, _epsilon(norm))
            if not probes.agree([norm(x)], [expected]):
                raise Unsupported(f"{self._class.__name__} is not the RMSNorm that the kernel computes")


def _epsilon(norm: Any) -> float:
    return norm.variance_epsilon if "variance_epsilon" in vars(norm) else norm.eps
