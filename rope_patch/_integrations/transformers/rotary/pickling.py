"""Keeps attention layers picklable on releases where they hold ``apply_rotary_pos_emb`` as an attribute.

pickle stores a function by name, and refuses one whose name now belongs to a wrapper.
"""

import inspect
from types import ModuleType
from typing import Any

from rope_patch._models import Family
from rope_patch._patching import Function, Ledger, require


class _ByName:
    """A callable that unpickles as the unpatched function, whether or not rope_patch is applied then."""

    def __init__(self, function: Function, wrapper: Function) -> None:
        self._function, self._wrapper = function, wrapper

    def __reduce__(self) -> tuple[Any, ...]:
        return inspect.unwrap, (self._wrapper,)

    def __deepcopy__(self, memo: Any) -> Function:
        return self._function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def keep_picklable(family: Family, module: ModuleType, ledger: Ledger) -> None:
    def by_name(value: Any) -> Any:
        named = getattr(module, value.__name__, value) if inspect.isfunction(value) else value
        return _ByName(value, named) if named is not value and inspect.unwrap(named) is value else value

    def build(original: Function) -> Function:
        return lambda layer: {key: by_name(value) for key, value in original(layer).items()}

    ledger.wrap(require(module, family.class_name(family.attention)), "__getstate__", build)
