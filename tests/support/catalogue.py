"""Reads the fact table at the top of each page in patches/."""

import re
from dataclasses import dataclass
from pathlib import Path

from tests.support.process import ROOT


@dataclass(frozen=True)
class Page:
    folder: Path
    patches: list[str]
    stacks: list[str]
    failure: str

    @property
    def script(self):
        return self.folder / "repro.py"


def _quoted(text, label):
    row = re.search(rf"^\| {label} \|(.*)\|$", text, re.MULTILINE)
    assert row, f"the page has no row {label!r}"
    return re.findall(r"`([^`]+)`", row[1])


def pages():
    found = []
    for path in sorted(ROOT.glob("patches/*/README.md")):
        text = path.read_text()
        failure = _quoted(text, "The script stops with")[0]
        found.append(Page(path.parent, _quoted(text, "Patch"), _quoted(text, "Reproduced on"), failure))
    return found
