"""What an integration hands to the engine."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from rope_patch._patching.ledger import Ledger


class NotNeeded(Exception):
    """Raised by an installer when this release has nothing to mend."""


class Unsupported(Exception):
    """Raised by an installer when its target is gone or no longer behaves as the patch assumes."""


@dataclass(frozen=True)
class Patch:
    """One change to one module. Patches that share a name are skipped together."""

    name: str
    # `install` runs once this module has been imported, by the user and never by us.
    module: str
    install: Callable[[ModuleType, Ledger], None] = field(compare=False)
    family: str | None = None
    # Given the module, says why the patch must stand down: other code has taken over what it would change.
    superseded: Callable[[ModuleType], str | None] = field(default=lambda _: None, compare=False)
    # What the report calls it, if neither its family nor its module will do.
    label: str | None = None
    # The names of patches to the same module that must be active first.
    requires: tuple[str, ...] = ()
    # Nobody asked for it by name, so where it does not fit, that is no failure.
    offered: bool = False
    # For a patch to shared code: the families that it is for. None is all of them.
    serves: frozenset[str] | None = field(default=None, compare=False)

    @property
    def target(self) -> str:
        return self.label or self.family or self.module


def require(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise Unsupported(f"{getattr(owner, '__name__', owner)} has no {name}") from None


def parameter_names(method: Callable[..., Any], *needed: str) -> tuple[str, ...]:
    """The names of a method's positional parameters after the first, which must include those needed."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    if missing := set(needed).difference(parameter.name for parameter in parameters):
        raise Unsupported(f"{method.__qualname__} no longer takes {', '.join(sorted(missing))}")
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


# Modules that another library has generated from a module's source, and that module.
COPIES: dict[str, str] = {}


def origin(function: Callable[..., Any]) -> str:
    """The module whose names a function's body looks up; unlike ``__module__``, a copy cannot inherit it."""
    body = inspect.unwrap(function)
    if isinstance(body, functools.partial):
        return origin(body.func)
    return home(body)


def home(function: Any) -> str:
    """The same for the function itself, whatever it wraps."""
    names = getattr(function, "__globals__", {})
    # A copy of a module's names keeps its spec, whatever it is then called.
    return COPIES.get(getattr(names.get("__spec__"), "name", ""), str(names.get("__name__", "other code")))
