"""The known faults of the installed libraries. faults.json is generated from patches/, which a wheel lacks."""

import json
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

from packaging.requirements import Requirement


class Fault(NamedTuple):
    # Its folder under patches/.
    name: str
    patches: list[str]
    # All of these must be installed.
    releases: list[str]


def of_stack(installed: Mapping[str, str]) -> list[Fault]:
    def has(release: Requirement) -> bool:
        return release.name in installed and release.specifier.contains(installed[release.name], prereleases=True)

    rows = json.loads(resources.files("rope_patch._cli").joinpath("faults.json").read_bytes())
    return [Fault(**row) for row in rows if all(has(Requirement(release)) for release in row["releases"])]
