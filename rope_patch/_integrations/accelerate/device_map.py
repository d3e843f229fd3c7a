"""Lets the patches reach modules that accelerate has hooked, as `device_map` and offload do.

A hooked module calls ``_old_forward``, the method it had at that moment, and would never see a later wrapper.
"""

import inspect
from types import MethodType, ModuleType
from typing import Any

from rope_patch._models import Family
from rope_patch._patching import Ledger

_OLD_FORWARD = "_old_forward"


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    for name in family.class_names():
        if hasattr(module, name):
            reach_hooked(getattr(module, name), ledger)


def reach_hooked(module_class: type, ledger: Ledger) -> None:
    """Make `_old_forward` a property that returns the class's current forward, unless other code has set its own."""
    ledger.replace(module_class, _OLD_FORWARD, property(_get, _set, _delete))


def _get(layer: Any) -> Any:
    if _OLD_FORWARD not in vars(layer):
        raise AttributeError(_OLD_FORWARD)
    stored, forward = vars(layer)[_OLD_FORWARD], type(layer).forward
    is_own = (
        inspect.ismethod(stored)
        and stored.__self__ is layer
        and inspect.unwrap(stored.__func__) is inspect.unwrap(forward)
    )
    return MethodType(forward, layer) if is_own else stored


def _set(layer: Any, forward: Any) -> None:
    vars(layer)[_OLD_FORWARD] = forward


def _delete(layer: Any) -> None:
    vars(layer).pop(_OLD_FORWARD, None)
