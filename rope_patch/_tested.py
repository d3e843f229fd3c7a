"""The releases that the plugin was tested on, and what to say of others."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata

from packaging.version import Version

from rope_patch import _notices

_NEWEST = {"transformers": "5.27.1", "trl": "1.20.0", "unsloth": "2026.10.9", "megatron-core": "0.16.1"}
# The oldest, and what an older one goes without.
_OLDEST = {
    "torch": ("2.11", "Packed rows and vision towers get no varlen attention"),
    "transformers": ("4.55", "It gets few of the repairs"),
    "trl": ("0.21", "Its trainers get few of the repairs"),
}


def installed(packages: Iterable[str]) -> dict[str, str]:
    found = {}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def newer_than_tested(versions: Mapping[str, str]) -> list[str]:
    return [name for name, newest in _NEWEST.items() if Version(versions.get(name, newest)) > Version(newest)]


def say_what_is_too_old() -> None:
    for name, version in installed(_OLDEST).items():
        oldest, loss = _OLDEST[name]
        if Version(version).release < Version(oldest).release:
            _notices.say_once(
                f"old {name}",
                f"{name} {version} is older than any tested release. {loss}. Upgrade to {oldest} or later, or "
                "test your run with `rope-patch check`.",
            )
