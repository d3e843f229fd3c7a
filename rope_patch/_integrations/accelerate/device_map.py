"""Lets the patches reach modules that accelerate has hooked, as `device_map` and offload do.

A hooked module calls ``_old_forward``, the method it had at that moment, and would never see a later wrapper.
"""

import inspect
from types import MethodType, ModuleType
from typing import Any

from rope_patch._models import Family
from rope_patch._patching import Ledger

_KEPT = "_old_forward"


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    for name in family.class_names():
        if hasattr(module, name):
            reach_hooked(getattr(module, name), ledger)


def reach_hooked(module_class: type, ledger: Ledger) -> None:
    ledger.replace(module_class, _KEPT, property(_current, _keep, _forget))


def _current(layer: Any) -> Any:
    if _KEPT not in vars(layer):
        raise AttributeError(_KEPT)
    kept, forward = vars(layer)[_KEPT], type(layer).forward
    is_own = (
        inspect.ismethod(kept) and kept.__self__ is layer and inspect.unwrap(kept.__func__) is inspect.unwrap(forward)
    )
    return MethodType(forward, layer) if is_own else kept


def _keep(layer: Any, forward: Any) -> None:
    vars(layer)[_KEPT] = forward


def _forget(layer: Any) -> None:
    vars(layer).pop(_KEPT, None)
