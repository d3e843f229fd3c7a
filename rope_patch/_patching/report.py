"""The answer to "what is patched right now?"."""

import textwrap
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any, Literal

State = Literal["active", "waiting", "not needed", "skipped", "replaced"]


@dataclass(frozen=True)
class Entry:
    name: str
    target: str
    state: State
    detail: str = ""


@dataclass(frozen=True, repr=False)
class Report:
    applied: bool
    backend: str
    entries: tuple[Entry, ...]
    repairs: dict[str, int]

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "entries": [asdict(entry) for entry in self.entries]}

    def __repr__(self) -> str:
        if not self.applied:
            return "rope_patch: not applied"
        groups: dict[tuple[State, str, str], list[str]] = defaultdict(list)
        for entry in self.entries:
            groups[entry.state, entry.name, entry.detail].append(entry.target)
        lines = [f"rope_patch, back end: {self.backend}"]
        for shown in ("active", "replaced", "skipped"):
            for (state, name, detail), targets in groups.items():
                if state == shown:
                    lines.append(_row(state, f"{name}: {', '.join(targets)}" + (f" ({detail})" if detail else "")))
        # Most patches are for libraries and families that this script never imports: keep them to a line.
        for shown, label in (("not needed", ""), ("waiting", "for an import: ")):
            if names := dict.fromkeys(entry.name for entry in self.entries if entry.state == shown):
                lines.append(_row(shown, label + ", ".join(self._qualified(name, shown) for name in names)))
        if self.repairs:
            lines.append(_row("repaired", ", ".join(f"{kind} x{count}" for kind, count in self.repairs.items())))
        return "\n".join(lines)

    def _qualified(self, name: str, state: str) -> str:
        states = [entry.state for entry in self.entries if entry.name == name]
        count = sum(each == state for each in states)
        return name if count == len(states) else f"{name} ({count} of {len(states)} targets)"


def _row(label: str, text: str) -> str:
    return textwrap.fill(text, 120, initial_indent=f"  {label:<11}", subsequent_indent=" " * 15)
