"""The library versions that rope_patch was tested with, and the notices for older and newer ones."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata

from packaging.version import Version

from rope_patch._reporting import notices

_NEWEST = {
    "torch": "2.14.1", "transformers": "5.27.1", "trl": "1.20.0", "unsloth": "2026.10.9", "megatron-core": "0.16.1",
}  # fmt: skip
OLDEST = {"torch": "2.11", "transformers": "4.57", "trl": "0.24"}


def installed(packages: Iterable[str]) -> dict[str, str]:
    found = {}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def newer_than_tested(versions: Mapping[str, str]) -> list[str]:
    return [name for name, newest in _NEWEST.items() if _release(versions.get(name, newest)) > _release(newest)]


def _release(version: str) -> tuple[int, ...]:
    return Version(version).release


def imported_too_new(library: str) -> str | None:
    """Return the imported library's version if its minor release is newer than any tested one."""
    version = getattr(sys.modules.get(library), "__version__", None) if library in OLDEST else None
    return version if version and _release(version)[:2] > _release(_NEWEST[library])[:2] else None


def imported_too_old(library: str) -> str | None:
    """Return the imported library's version if it is older than any tested one."""
    version, oldest = getattr(sys.modules.get(library), "__version__", None), OLDEST.get(library)
    return version if version and oldest and _release(version) < _release(oldest) else None


def say_if_unsupported(library: str) -> None:
    if version := imported_too_old(library):
        loss = "no varlen attention" if library == "torch" else "fewer repairs"
        notices.say_once(
            f"old {library}",
            f"{library} {version} is older than {OLDEST[library]}, the oldest fully tested release, so it gets "
            f"{loss}. Upgrade it, or test your run with `rope-patch check`.",
        )
    elif version := imported_too_new(library):
        notices.say_once(
            f"new {library}",
            f"{library} {version} is newer than the supported releases, {OLDEST[library]} to {_NEWEST[library]}. Each "
            "patch checks what it assumes, but may miss a change. Upgrade rope_patch, or test your run with "
            "`rope-patch check`.",
        )
