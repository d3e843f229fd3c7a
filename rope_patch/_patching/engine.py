"""Installs each selected patch once its module is imported, and keeps track of the outcome."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

import torch
import wrapt

from rope_patch._errors import RopePatchError
from rope_patch._patching.ledger import Ledger
from rope_patch._patching.patch import NotNeeded, Patch, Unsupported, UpstreamChanged
from rope_patch._reporting import notices, versions
from rope_patch._reporting.report import NOT_INSTALLED, Entry, State


@dataclass(frozen=True)
class Settings:
    families: frozenset[str] | None = None
    skip: frozenset[str] = frozenset()
    strict: bool = False
    max_seq_length: int | None = None
    merge_budget: float = 1.0

    def excludes(self, patch: Patch) -> str | None:
        if patch.name in self.skip:
            return "named in skip="
        served = patch.serves if patch.family is None else {patch.family}
        if self.families is not None and served is not None and self.families.isdisjoint(served):
            return "not named in families="
        return None


@dataclass
class _Outcome:
    state: State
    reason: str = ""
    ledger: Ledger = field(default_factory=Ledger)


@contextlib.contextmanager
def _neutral_context() -> Iterator[None]:
    """Installers run checks on tiny tensors, which must not depend on the user's device, dtype or autocast."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.inference_mode(False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # What they call may have been put under torch.compile, as Unsloth does.
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class Engine:
    def __init__(self) -> None:
        self.applied = False
        self.settings = Settings()
        # The ledger of each active patch, by its name and module.
        self.active: dict[tuple[str, str], Ledger] = {}
        # How often a patch has been removed. A backward pass compares this with the count at its forward pass.
        self.removals = 0
        self._source: Callable[[], Iterable[Patch]] = list
        self._patches: list[Patch] = []
        self._outcomes: dict[Patch, _Outcome] = {}
        self._hooked: set[str] = set()
        self._pauses = 0

    def apply(self, source: Callable[[], Iterable[Patch]], settings: Settings) -> None:
        self.applied, self.settings, self._source = True, settings, source
        self._patches = _required_first(list(source()))
        wanted = set(self._patches)
        for patch in reversed(list(self._outcomes)):
            if settings.excludes(patch) or patch not in wanted:
                self._remove(patch)
        self.refresh()

    def extend_to(self, module: str) -> None:
        """Install the patches of a newly registered family's module, and leave all others as they are."""
        self._patches = _required_first(list(self._source()))
        self._install_all(module)

    def refresh(self) -> None:
        """Install the patches whose modules have been imported, and reinstall those that other code has overwritten."""
        for module in dict.fromkeys(patch.module for patch in self._patches):
            if sys.modules.get(module) is not None:
                self._install_all(module)
            elif module not in self._hooked:
                self._hooked.add(module)
                wrapt.register_post_import_hook(lambda _, name=module: self._on_import(name), module)

    @contextlib.contextmanager
    def families_paused(self) -> Iterator[None]:
        """Remove the families' patches while another library rewrites those models, and install them afterwards."""
        self._pauses += 1
        for patch in reversed(list(self._outcomes)):
            if patch.family is not None:
                self._remove(patch)
        try:
            yield
        finally:
            self._pauses -= 1
            self.refresh()

    @contextlib.contextmanager
    def suspended(self, but: Collection[str] = ()) -> Iterator[None]:
        """Make every wrapper call its original, in all threads, without removing any patch."""
        ledgers = [ledger for (name, _), ledger in self.active.items() if name not in but]
        sites = [site for ledger in ledgers for site in ledger.sites if not site.suspended]
        for site in sites:
            site.suspended = True
        try:
            yield
        finally:
            for site in sites:
                site.suspended = False

    def revert(self) -> None:
        # wrapt's hooks cannot be removed; with no patches left they do nothing.
        self.applied, self.settings, self._patches = False, Settings(), []
        for patch in reversed(list(self._outcomes)):
            self._remove(patch)

    def entries(self) -> tuple[Entry, ...]:
        exists = functools.cache(_exists)
        return tuple(
            Entry(patch.name, patch.target, *self._state(patch, exists), patch.family) for patch in self._patches
        )

    def _on_import(self, module: str) -> None:
        self._hooked.discard(module)
        self._install_all(module)

    @_neutral_context()
    def _install_all(self, module: str) -> None:
        if self.applied:
            versions.say_if_unsupported(module.partition(".")[0])
        for patch in self._patches:
            if patch.module != module or self.settings.excludes(patch):
                continue
            earlier = self._outcomes.get(patch)
            paused = self._pauses and patch.family is not None
            # No outcome is recorded, so the patch is tried again once the obstacle has gone.
            if paused or patch.superseded(sys.modules[module]) or self._lacks(patch):
                if earlier is not None:
                    self._remove(patch)
                continue
            if earlier is None or earlier.ledger.displaced():
                self._install(patch, earlier)
            outcome = self._outcomes[patch]
            if outcome.state == "skipped":
                message = f"patch {patch.name!r} is not active for {patch.target}: {outcome.reason}."
                if self.settings.strict:
                    raise RopePatchError(f"{message} Pass skip=[{patch.name!r}] to go on without it.")
                notices.say_once(message, f"{message} The other patches still apply.")

    def _install(self, patch: Patch, earlier: _Outcome | None) -> None:
        outcome = _Outcome("active")
        if earlier is not None:
            taken = ", ".join(site.describe_owner() for site in earlier.ledger.displaced())
            outcome.ledger.note(f"put back after this was overwritten: {taken}")
            self._remove(patch)
        # Recorded first: an installer may import something whose hook comes back here.
        self._outcomes[patch] = outcome
        try:
            if patch.install is not None:
                patch.install(sys.modules[patch.module], outcome.ledger)
        except Exception as error:
            outcome.ledger.undo()
            outcome.state = "not needed" if isinstance(error, NotNeeded) or patch.offered else "skipped"
            expected = isinstance(error, NotNeeded | Unsupported)
            outcome.reason = str(error) if expected else f"its check failed with {type(error).__name__}: {error}"
            library = patch.module.partition(".")[0]
            if isinstance(error, UpstreamChanged) and (version := versions.imported_too_old(library)):
                outcome.reason = (
                    f"{library} {version} is too old for it; upgrade to {versions.OLDEST[library]} or later"
                )
        else:
            self.active[patch.name, patch.module] = outcome.ledger

    def _remove(self, patch: Patch) -> None:
        self.removals += self.active.pop((patch.name, patch.module), None) is not None
        self._outcomes.pop(patch).ledger.undo()

    def _lacks(self, patch: Patch) -> str | None:
        return next((name for name in patch.requires if (name, patch.module) not in self.active), None)

    def _state(self, patch: Patch, exists: Callable[[str], bool]) -> tuple[State, str]:
        if reason := self.settings.excludes(patch):
            return "skipped", reason
        if (module := sys.modules.get(patch.module)) is not None and (reason := patch.superseded(module)):
            return "replaced", reason
        outcome = self._outcomes.get(patch)
        if outcome is None:
            if module is not None and (lacking := self._lacks(patch)):
                return "not needed", f"it builds on the patch {lacking!r}, which is not active"
            if exists(patch.module):
                return "waiting", f"for the import of {patch.module}"
            return "not needed", NOT_INSTALLED
        if displaced := outcome.ledger.displaced():
            return "replaced", ", ".join(site.describe_owner() for site in displaced)
        return outcome.state, outcome.reason or "; ".join(outcome.ledger.notes)


def _required_first(patches: list[Patch]) -> list[Patch]:
    """Keep the order, except that each patch comes after those that it requires."""
    named = {(patch.name, patch.module): patch for patch in patches}
    ordered: dict[Patch, None] = {}

    def place(patch: Patch) -> None:
        for name in patch.requires:
            place(named[name, patch.module])
        ordered.setdefault(patch)

    for patch in patches:
        place(patch)
    return list(ordered)


def _exists(module: str) -> bool:
    """Whether a module could be imported, found without importing its parents."""
    top, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # It has been imported in a way that left it no spec.
        return True
    for part in rest:
        if spec is None or spec.submodule_search_locations is None:
            return False
        spec = importlib.machinery.PathFinder.find_spec(part, list(map(str, spec.submodule_search_locations)))
    return spec is not None


engine = Engine()
