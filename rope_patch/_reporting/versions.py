"""The releases that the plugin was tested on, and what to say of others."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata

from packaging.version import Version

from rope_patch._reporting import notices

_NEWEST = {"transformers": "5.27.1", "trl": "1.20.0", "unsloth": "2026.10.9", "megatron-core": "0.16.1"}
OLDEST = {"torch": "2.11", "transformers": "4.57", "trl": "0.24"}


def installed(packages: Iterable[str]) -> dict[str, str]:
    found = {}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def newer_than_tested(versions: Mapping[str, str]) -> list[str]:
    return [name for name, newest in _NEWEST.items() if Version(versions.get(name, newest)) > Version(newest)]


def imported_too_old(library: str) -> str | None:
    """Its version, if that is from before the tested ones."""
    version, oldest = getattr(sys.modules.get(library), "__version__", None), OLDEST.get(library)
    return version if version and oldest and Version(version).release < Version(oldest).release else None


def say_if_too_old(library: str) -> None:
    if version := imported_too_old(library):
        loss = "no varlen attention" if library == "torch" else "fewer repairs"
        notices.say_once(
            f"old {library}",
            f"{library} {version} is older than {OLDEST[library]}, from which on the plugin is fully tested, and gets "
            f"{loss}. Upgrade it, or test your run with `rope-patch check`.",
        )
