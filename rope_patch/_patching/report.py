"""The answer to "what is patched right now?"."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

State = Literal["active", "replaced", "skipped", "not needed", "waiting"]
NOT_INSTALLED = "not installed"
_TELLING = ("active", "replaced", "skipped")


@dataclass(frozen=True)
class Entry:
    name: str
    target: str
    state: State
    detail: str = ""
    family: str | None = None


@dataclass(frozen=True)
class Coverage:
    """What one model gets."""

    name: str
    families: tuple[str, ...]
    packing: str
    # Repairs that could matter to it, and that it does not get.
    not_covered: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Report:
    applied: bool
    backend: str
    entries: tuple[Entry, ...]
    repairs: dict[str, int]
    model: Coverage | None = field(default=None, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "entries": [asdict(entry) for entry in self.entries]}

    def __repr__(self) -> str:
        if not self.applied:
            return "rope_patch: not applied"
        lines = [f"rope_patch, back end: {self.backend}"]
        shown = self.entries
        if self.model is not None:
            lines.append(_row("model", f"{self.model.name}; packed samples are {self.model.packing}"))
            lines += [_row("NOT COVERED", gap) for gap in self.model.not_covered]
            own = self.model.families
            shown = tuple(
                entry for entry in shown if entry.family in own or (entry.family is None and entry.state in _TELLING)
            )
        for state in get_args(State):
            entries = [entry for entry in shown if entry.state == state]
            # Most patches are for families and libraries that a script never imports: name only those.
            absent = [entry for entry in entries if state == "waiting" or entry.detail == NOT_INSTALLED]
            lines += [_row(state, text) for text in _grouped([entry for entry in entries if entry not in absent])]
            if absent:
                why = "for the import of" if state == "waiting" else NOT_INSTALLED
                lines.append(_row(state, f"{why}: {_join(map(_library, absent))}"))
        if self.repairs:
            lines.append(_row("repaired", ", ".join(f"{kind} x{count}" for kind, count in self.repairs.items())))
        return "\n".join(lines)


def _grouped(entries: list[Entry]) -> Iterator[str]:
    """One text for each set of patches that have the same targets and the same detail."""
    targets: dict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in entries:
        targets[entry.name, entry.detail].append(entry.target)
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (name, detail), each in targets.items():
        names[_join(each), detail].append(name)
    for (where, detail), each in names.items():
        yield f"{where}: {_join(each)}" + (f" ({detail})" if detail else "")


def _library(entry: Entry) -> str:
    # transformers itself is always there, so its modules are named in full.
    return entry.target if entry.target.startswith("transformers.") else entry.target.partition(".")[0]


def _join(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))


def _row(label: str, text: str) -> str:
    return textwrap.fill(text, 120, initial_indent=f"  {label:<10} ", subsequent_indent=" " * 15)
