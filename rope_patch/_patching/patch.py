"""What an integration hands to the engine, and the helpers with which its installer inspects upstream code."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rope_patch._patching.ledger import Ledger

Binder = Callable[[tuple[Any, ...], Mapping[str, Any]], dict[str, Any]]


class NotNeeded(Exception):
    """Raised by an installer when this release has nothing to fix."""


class Unsupported(Exception):
    """Raised by an installer when its target is missing or does not behave as the patch assumes."""


class UpstreamChanged(Unsupported):
    """The target's code differs from the tested releases. The report blames the version if it is too old."""


@dataclass(frozen=True)
class Patch:
    """One change to one module. Patches that share a name are skipped together."""

    name: str
    # `install` runs once the user has imported this module. The plugin never imports it.
    module: str
    # None for an optional feature of the patches in `requires`, which ask the engine whether it is active.
    install: "Callable[[ModuleType, Ledger], None] | None" = field(compare=False)
    family: str | None = None
    # Given the module, returns a reason if other code has replaced what this patch would change.
    superseded: Callable[[ModuleType], str | None] = field(default=lambda _: None, compare=False)
    # What the report calls it, if neither its family nor its module will do.
    label: str | None = None
    # The names of patches to the same module that must be active first.
    requires: tuple[str, ...] = ()
    # The patch is optional for this family, so a failed check gives no warning.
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
    """The names of a method's positional parameters after `self`. Its parameters must include those needed."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    if missing := set(needed).difference(parameter.name for parameter in parameters):
        raise UpstreamChanged(f"{method.__qualname__} no longer takes {', '.join(sorted(missing))}")
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


def argument_binder(method: Callable[..., Any], *needed: str) -> Binder:
    """Return ``bind(args, kwargs)``, which names a call's arguments after `self`. Defaults are not filled in.

    Unlike `inspect.Signature.bind`, it is cheap enough for a decode step, and torch.compile can trace it.
    """
    names = parameter_names(method, *needed)
    return lambda args, kwargs: {**dict(zip(names, args, strict=False)), **kwargs}


# Maps each module that another library has generated from a module's source to that module.
COPIES: dict[str, str] = {}


def origin(function: Callable[..., Any]) -> str:
    """The module in which the innermost function of a chain of wrappers was written."""
    body = inspect.unwrap(function)
    if isinstance(body, functools.partial):
        return origin(body.func)
    return home(body)


def home(function: Any) -> str:
    """The module whose globals this function uses. `functools.wraps` copies ``__module__``, but cannot copy those."""
    names = getattr(function, "__globals__", {})
    # A copy of a module's globals keeps the module's spec, even if the copy is renamed.
    return COPIES.get(getattr(names.get("__spec__"), "name", ""), str(names.get("__name__", "other code")))
