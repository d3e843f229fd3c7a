"""The report that `apply` and `status` return, and its text form."""

import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

State = Literal["active", "replaced", "skipped", "not needed", "waiting"]
NOT_INSTALLED = "not installed"
_OFF = ("replaced", "skipped")
_WORTH_SHOWING = ("active", *_OFF)
_OPTIMISATIONS = ("shared_prefixes", "dropped_padding")


@dataclass(frozen=True)
class Entry:
    """The state of one patch for one target, which is a model family or a module."""

    name: str
    target: str
    state: State
    detail: str = ""
    family: str | None = None


@dataclass(frozen=True)
class Coverage:
    """Which fixes apply to one model."""

    name: str
    families: tuple[str, ...]
    packing: str
    # Fixes that could matter to this model, but do not apply to it.
    not_covered: tuple[str, ...]
    covered: tuple[str, ...] = ()


@dataclass(frozen=True)
class Optimisation:
    """Whether an optimisation was used in the latest run. Its patch may be installed and still not apply."""

    name: str
    on: bool
    saved: float
    detail: str


@dataclass(frozen=True, repr=False)
class Report:
    applied: bool
    backend: str
    entries: tuple[Entry, ...]
    repairs: dict[str, int]
    model: Coverage | None = field(default=None, compare=False)
    optimisations: tuple[Optimisation, ...] = field(default=(), compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "entries": [asdict(entry) for entry in self.entries]}

    def __repr__(self) -> str:
        """Whether the model is covered, what was repaired, and the patches that concern it."""
        if self.model is None:
            shown = [entry for entry in self.entries if entry.state in _OFF]
        else:
            own = [entry for entry in self.entries if entry.family in self.model.families]
            shown = [entry for entry in own if entry.state in _WORTH_SHOWING]
            shown += [entry for entry in self.entries if entry.family is None and entry.state in _OFF]
        # An installed optimisation may still be off, so it appears only in the "speed" lines.
        shown = [entry for entry in shown if entry.state != "active" or entry.name not in _OPTIMISATIONS]
        return self._text(shown, row("the rest", "print(rope_patch.status().details())"))

    def details(self) -> str:
        """Return the same summary as printing the report, followed by the state of every patch."""
        return self._text(self.entries)

    def _text(self, shown: Sequence[Entry], *last: str) -> str:
        if not self.applied:
            return "rope_patch: not applied"
        lines = [f"rope_patch, back end: {self.backend}"]
        if (model := self.model) is None:
            lines.append(row("model", "none has run yet; rope_patch.apply(model) says whether one is covered"))
        else:
            lines.append(row("model", f"{model.name}; packed samples are {model.packing}"))
            lines += [row("covered", ", ".join(model.covered))] if model.covered else []
            lines += [row("NOT COVERED", gap) for gap in model.not_covered]
        repairs = ", ".join(f"{kind} x{count}" for kind, count in self.repairs.items())
        lines.append(row("repaired", repairs or "no batch so far"))
        lines += [row("speed", f"{feature.name} is {feature.detail}") for feature in self.optimisations]
        for state in get_args(State):
            entries = [entry for entry in shown if entry.state == state]
            # Most patches are for families and libraries that the script never imports, so list just the modules.
            absent = [entry for entry in entries if state == "waiting" or entry.detail == NOT_INSTALLED]
            lines += [row(state, text) for text in _grouped([entry for entry in entries if entry not in absent])]
            if absent:
                why = "for the import of" if state == "waiting" else NOT_INSTALLED
                lines.append(row(state, f"{why}: {_join(map(_missing_module, absent))}"))
        return "\n".join([*lines, *last])


def _grouped(entries: list[Entry]) -> Iterator[str]:
    """Yield one line for each group of patches that have the same targets and the same detail."""
    targets: dict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in entries:
        targets[entry.name, entry.detail].append(entry.target)
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (name, detail), places in targets.items():
        names[_join(places), detail].append(name)
    for (where, detail), patches in names.items():
        yield f"{where}: {_join(patches)}" + (f" ({detail})" if detail else "")


def _missing_module(entry: Entry) -> str:
    # If the library itself is imported, name the missing submodule.
    library = entry.target.partition(".")[0]
    return entry.target if library == "transformers" or library in sys.modules else library


def _join(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))


def row(label: str, text: str) -> str:
    return textwrap.fill(
        text, 120, initial_indent=f"  {label:<11} ", subsequent_indent=" " * 16, break_on_hyphens=False
    )
