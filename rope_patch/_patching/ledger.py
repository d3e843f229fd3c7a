"""The record of what one patch changed, and its undo."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from rope_patch._patching.patch import argument_binder

Function = Callable[..., Any]

_ABSENT: Any = object()


@dataclass(eq=False)
class Site:
    """One attribute that a patch has set."""

    owner: Any
    name: str
    # The attribute's value before the patch, and the value that the patch has set.
    before: Any
    ours: Any = None
    # False once the patch has been undone.
    live: bool = True
    # While this is set, the wrapper only calls the original.
    suspended: bool = False
    # Other libraries' functions that do the same work, and so may take the wrapper's place.
    equivalents: Collection[Any] = ()
    has_run: bool = False
    # For `Ledger.around`: returns the context manager for one call, given the instance and the arguments.
    enter: Function | None = None

    def is_on(self) -> bool:
        return self.live and not self.suspended

    def original_of(self, instance: Any) -> Function:
        """The method that we replaced, bound. An inherited one is looked up now, so that later patches to it run."""
        if self.before is _ABSENT:
            return getattr(super(self.owner, instance), self.name)
        return functools.partial(self.before, instance)

    def stored(self) -> Any:
        return vars(self.owner).get(self.name, _ABSENT)

    def in_effect(self) -> bool:
        """Whether calls still reach us, directly or through wrappers that declare what they wrap."""
        stored = self.stored()
        return (
            stored is self.ours
            or self.has_an_equivalent()
            or any(layer is _function_of(self.ours) for layer in layers(stored))
        )

    def has_an_equivalent(self) -> bool:
        return any(self.stored() is equivalent for equivalent in self.equivalents)

    def describe_owner(self) -> str:
        current = _function_of(self.stored())
        origin = getattr(current, "__module__", None) or "other code"
        return (
            f"{getattr(self.owner, '__name__', type(self.owner).__name__).rpartition('.')[2]}.{self.name} by {origin}"
        )


class Ledger:
    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.notes: list[str] = []
        self._cleanups: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, build: Callable[[Function], Function], checkpointed: bool = False) -> Site:
        """Put ``build(original)`` in place of a module's function or a class's method.

        The result keeps the original's signature and source for `inspect`. After undo it only calls the original, so
        it is harmless where other code has kept it or wrapped it in turn.

        Args:
            checkpointed: It runs inside layers that a backward pass may recompute. A forward pass from before the
                patch must be recomputed with the original.
        """
        site = Site(owner, name, vars(owner).get(name, _ABSENT))
        original = _original(site)
        replacement = build(original)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if site.suspended:
                return original(*args, **kwargs)
            if checkpointed and not torch.compiler.is_compiling() and not site.has_run:
                if torch._C._current_graph_task_id() != -1:
                    return original(*args, **kwargs)
                site.has_run = True
            return replacement(*args, **kwargs) if site.live else original(*args, **kwargs)

        return self._put_wrapper(site, wrapper, original)

    def around(self, owner: Any, name: str, enter: Callable[..., AbstractContextManager[Any]], *needed: str) -> Site:
        """Run each eager call of a method inside ``with enter(self, arguments)``, where the arguments are by name.

        Where several patches do this to one method, the outermost enters all their contexts. That keeps the user's
        tracebacks short.
        """
        bind = argument_binder(getattr(owner, name), *needed)

        def build(site: Site) -> Function:
            site.enter = lambda instance, args, kwargs: enter(instance, bind(args, kwargs))
            sites = [site]
            while (below := _site_of(sites[-1].before)) is not None and below.enter and below.owner is owner:
                sites.append(below)

            def wrapper(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
                original = sites[-1].original_of(instance)
                if torch.compiler.is_compiling():
                    return original(*args, **kwargs)
                with ExitStack() as contexts:
                    for stacked in sites:
                        if stacked.enter and stacked.is_on():
                            contexts.enter_context(stacked.enter(instance, args, kwargs))
                    return original(*args, **kwargs)

            return wrapper

        return self.intercept(owner, name, build)

    def intercept(self, owner: Any, name: str, build: Callable[[Site], Function]) -> Site:
        """Put ``build(site)`` in place of a method. It must only call the original while `site.is_on()` is False."""
        site = Site(owner, name, vars(owner).get(name, _ABSENT))
        return self._put_wrapper(site, build(site), getattr(owner, name))

    def replace(self, owner: Any, name: str, value: Any) -> Site:
        """Set an attribute, new or not, until undo."""
        return self._set(Site(owner, name, vars(owner).get(name, _ABSENT)), value)

    def on_undo(self, cleanup: Callable[[], object]) -> None:
        self._cleanups.append(cleanup)

    def note(self, text: str) -> None:
        """Add a line to this patch's entry in the report, such as why a fast path was not taken."""
        if text not in self.notes:
            self.notes.append(text)

    def displaced(self) -> list[Site]:
        # A later site on the same attribute has taken over from an earlier one.
        latest = {(id(site.owner), site.name): site for site in self.sites}
        return [site for site in latest.values() if not site.in_effect()]

    def undo(self) -> None:
        while self._cleanups:
            self._cleanups.pop()()
        while self.sites:
            site = self.sites.pop()
            site.live = False
            if site.stored() is site.ours:
                _restore(site)

    def _put_wrapper(self, site: Site, wrapper: Function, original: Function) -> Site:
        ours: Any
        if isinstance(original, torch.nn.Module):
            # Hub kernels turn a function into a module, and unpickle a model by way of that module's class.
            ours = type(original)()
            vars(ours).update(forward=wrapper, __wrapped__=original)
        else:
            ours = functools.update_wrapper(wrapper, original)
        vars(ours)["_rope_patch_site"] = site
        is_static = isinstance(inspect.getattr_static(site.owner, site.name), staticmethod)
        return self._set(site, staticmethod(ours) if is_static else ours)

    def _set(self, site: Site, value: Any) -> Site:
        site.ours = value
        setattr(site.owner, site.name, value)
        self.sites.append(site)
        return site


def _original(site: Site) -> Function:
    current = getattr(site.owner, site.name)
    is_inherited = site.before is _ABSENT and isinstance(site.owner, type)
    if not (is_inherited and inspect.isfunction(inspect.getattr_static(site.owner, site.name))):
        return current
    return functools.wraps(current)(lambda instance, /, *args, **kwargs: site.original_of(instance)(*args, **kwargs))


def beneath_ours(function: Function) -> Function:
    """The function without the plugin's outermost wrappers."""
    while _site_of(function) is not None:
        function = function.__wrapped__  # type: ignore[attr-defined]
    return function


def is_ours(function: Any) -> bool:
    return _site_of(function) is not None


def _restore(site: Site) -> None:
    # Patches to one attribute may be undone in any order, so skip those that are already undone.
    before = site.before
    while (below := _site_of(before)) is not None and not below.live:
        before = below.before
    if before is _ABSENT:
        delattr(site.owner, site.name)
    else:
        setattr(site.owner, site.name, before)


def _site_of(value: Any) -> Site | None:
    site = getattr(_function_of(value), "_rope_patch_site", None)
    # functools.wraps copies the mark onto other people's wrappers.
    return site if isinstance(site, Site) and site.ours is value else None


def _function_of(value: Any) -> Any:
    return value.__func__ if isinstance(value, staticmethod) else value


def layers(value: Any) -> Iterator[Any]:
    """A function, and each function that it wraps, from the outermost to the innermost."""
    value = _function_of(value)
    for _ in range(64):  # a __wrapped__ chain may be a cycle
        yield value
        if (value := getattr(value, "__wrapped__", None)) is None:
            return
