"""Decides, on each call, whether a q or k norm may be fused into the RoPE kernel."""

import contextlib
import weakref
from operator import itemgetter
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as nn_module

from rope_patch._integrations.transformers.rotary import probes
from rope_patch._models.third_party import is_ligers
from rope_patch._patching.patch import home
from rope_patch._patching.views import shallow_copy

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks = itemgetter(*_HOOKS)
_global_hooks = itemgetter(*(f"_global{name}" for name in _HOOKS))


class Formula(NamedTuple):
    """An RMSNorm that scales by ``offset + weight``."""

    eps: float
    offset: float
    # Whether a weight of a wider dtype widens the result.
    promotes: bool


class KnownNorms:
    """Recognises the norms that can be fused: the family's own, once probed to be an RMSNorm, and Liger's."""

    def __init__(self, module: ModuleType) -> None:
        self._trusted_modules = (module.__name__, "transformers.models.")
        self._seen: weakref.WeakKeyDictionary[Any, tuple[Any, float, Formula | None]] = weakref.WeakKeyDictionary()

    def of(self, layer: Any) -> tuple[torch.Tensor, torch.Tensor, Formula] | None:
        """The weights and formula of a layer's q and k norms, or None if they cannot be fused."""
        # Read from the modules' dicts throughout: a module's attribute lookup is slow, and this runs for each layer.
        children = layer._modules
        if children.get("q_norm") is None or children.get("k_norm") is None or any(_global_hooks(vars(nn_module))):
            return None
        q, k = self._read(children["q_norm"]), self._read(children["k_norm"])
        return None if q is None or k is None or q[1] != k[1] else (q[0], *k)

    def _read(self, norm: Any) -> tuple[torch.Tensor, Formula] | None:
        state = vars(norm)
        # FSDP1 turns a parameter into a plain attribute.
        weight, eps = (
            state.get("weight", state["_parameters"].get("weight")),
            state.get("variance_epsilon", state.get("eps")),
        )
        # Tensor parallel reduces the weight's gradient in a hook, and ZeRO-3 and offload fetch it in one.
        if weight is None or eps is None or any(_hooks(state)):
            return None
        own = type(norm).forward
        forward = state.get("forward") or own
        if getattr(forward, "__self__", None) is norm:
            forward = forward.__func__
        if forward is not own or is_ligers(own):
            # Accelerate's wrappers copy the name of what they wrap, so check for its hook too.
            if getattr(forward, "__qualname__", None) != "LigerRMSNorm.forward" or "_hf_hook" in state:
                return None
            # If this is not Liger's package, it is Liger's hub kernel, and the class's own formula below applies.
            if is_ligers(forward):
                return weight, Formula(eps, norm.offset, not norm.offset)
        seen = self._seen.get(norm)
        if seen is None or seen[0] is not own or seen[1] != eps:
            seen = self._seen[norm] = (
                own,
                eps,
                _probe_formula(norm, weight.shape, eps) if home(own).startswith(self._trusted_modules) else None,
            )
        return None if seen[2] is None else (weight, seen[2])


def _probe_formula(norm: Any, shape: torch.Size, eps: float) -> Formula | None:
    """Identify the formula by running the norm on two rows. The small row shows where epsilon is added."""
    values = torch.arange(3 * shape.numel(), dtype=torch.float32, device="cpu").sin().view(3, -1)
    weight, x = values[0], torch.stack([values[1] + 0.5, values[2] * eps**0.5])
    run = type(norm).forward.__get__(shallow_copy(norm, weight=weight))
    with torch.autocast("cpu", enabled=False), contextlib.suppress(RuntimeError, TypeError):
        for offset in (0.0, 1.0) if len(shape) == 1 else ():
            if probes.agree([run(x)], [torch.nn.functional.rms_norm(x, shape, weight + offset, eps)]):
                return Formula(eps, offset, run(x.bfloat16()).dtype != torch.bfloat16)
    return None
