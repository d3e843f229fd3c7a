"""Reads the pages in patches/. Run as a module, it writes the catalogue's index and the doctor's data from them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from tests.support.process import ROOT

INDEX, DOCTOR_DATA = ROOT / "patches/README.md", ROOT / "rope_patch/_cli/faults.json"
MARKER = "<!-- The rest is written by `python -m tests.support.catalogue`. -->\n"


@dataclass(frozen=True)
class Page:
    folder: Path
    title: str
    topic: str
    patches: list[str]
    releases: list[str]
    stacks: list[str]
    failure: str

    @property
    def script(self):
        return self.folder / "repro.py"


def read(path):
    text = path.read_text(encoding="utf-8")

    def cell(label):
        row = re.search(rf"^\| {label} \|(.*)\|$", text, re.MULTILINE)
        assert row, f"{path} has no row {label!r}"
        return row[1].strip()

    def quoted(label):
        values = re.findall(r"`([^`]+)`", cell(label))
        assert values, f"{path} has no value in backticks in its row {label!r}"
        return values

    return Page(
        folder=path.parent,
        title=text.partition("\n")[0].removeprefix("# "),
        topic=cell("Topic"),
        patches=quoted("Patch"),
        releases=quoted("The doctor names it with"),
        stacks=quoted("Reproduced on"),
        failure=quoted("The script stops with")[0],
    )


def pages():
    return [read(path) for path in sorted(ROOT.glob("patches/*/README.md"))]


def generated():
    """The text that each generated file should have. A fault takes one line in both, so that branches merge."""
    found = pages()
    index = INDEX.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER
    for topic in sorted({page.topic for page in found}):
        index += f"\n## {topic}\n\n| Fault | Patches |\n|---|---|\n"
        for page in (page for page in found if page.topic == topic):
            index += f"| [{page.title}]({page.folder.name}) | {', '.join(f'`{name}`' for name in page.patches)} |\n"
    rows = [
        json.dumps({"name": page.folder.name, "patches": page.patches, "releases": page.releases}) for page in found
    ]
    return {INDEX: index, DOCTOR_DATA: "[\n" + ",\n".join(rows) + "\n]\n"}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
