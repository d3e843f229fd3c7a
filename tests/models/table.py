"""The model sweep's table in docs/families.md. ``python -m tests.models.table`` runs the sweep and rewrites it."""

import re
from collections import defaultdict

from tests.support.process import ROOT

PAGE = ROOT / "docs/families.md"
_TABLE = re.compile(r"(?<=<!-- sweep -->\n).*?(?=<!-- end -->)", re.DOTALL)
_PACKING = {"masks": "In their row", "unpacked": "Unpacked", "notice": "A notice"}


def row_of(finding):
    if finding.packing not in _PACKING:
        return "Could not be built", ""
    return _PACKING[finding.packing], ", ".join(finding.fast_paths)


def published():
    rows = [line.strip("|").split("|") for line in _TABLE.search(PAGE.read_text())[0].strip().splitlines()[2:]]
    return {
        name: (packing.strip(), fast.strip())
        for packing, fast, _, names in rows
        for name in re.findall(r"`(.+?)`", names)
    }


def main():
    from tests.models import models, trial

    groups = defaultdict(list)
    for name in models.ARCHITECTURES:
        groups[row_of(trial.run(name))].append(f"`{name}`")
    order = [*_PACKING.values(), "Could not be built"]
    rows = sorted(groups.items(), key=lambda item: (order.index(item[0][0]), -len(item[1])))
    lines = [f"| {packing} | {fast} | {len(names)} | {', '.join(names)} |" for (packing, fast), names in rows]
    table = "\n".join(
        ["", "| Packed samples | Fast paths | Count | Model types |", "|---|---|--:|---|", *lines, "", ""]
    )
    PAGE.write_text(_TABLE.sub(lambda _: table, PAGE.read_text()))


if __name__ == "__main__":
    main()
