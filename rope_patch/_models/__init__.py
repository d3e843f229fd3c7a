"""The registry of model families: the built-in ones, and those that the model sweep has tested."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from rope_patch._batch.media import MediaSpec
from rope_patch._errors import RopePatchError
from rope_patch._models.builtin import TEXT_FAMILIES, VISION_FAMILIES
from rope_patch._models.family import Family, modeling
from rope_patch._models.sweep import PACK_BY_MASKS, PROVED

__all__ = ["FAMILIES", "FOUND", "PACK_BY_MASKS", "PROVED", "Family", "MediaSpec", "modeling"]

FAMILIES: dict[str, Family] = {family.name: family for family in (*TEXT_FAMILIES, *VISION_FAMILIES)}
# Architectures from the model sweep that this process has built or called a model of, by module name.
FOUND: dict[str, Family] = {}
# Release 0.1.0 had only these, so a program written for it may register any other family itself.
_ALWAYS_BUILT_IN = frozenset({
    "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3",
    "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe",
})  # fmt: skip


def all_families() -> list[Family]:
    return list({**FOUND, **{family.module: family for family in FAMILIES.values()}}.values())


def register(name: str, like: str, prefix: str, module: str | None) -> None:
    known_names("family", like, FAMILIES)
    family = replace(FAMILIES[like].sibling(name, prefix, module), source="user")
    for other in list(FAMILIES.values()):
        if other == family or (other.name != name and other.module != family.module):
            continue
        if other.source == "user" or other.name in _ALWAYS_BUILT_IN:
            raise RopePatchError(f"The family {other.name!r} is already registered, for {other.module}.")
        del FAMILIES[other.name]
        # A built-in description of the same module is more exact than the user's `like=`.
        family = replace(other, name=name) if other.module == family.module else family
    FAMILIES[name] = family


def with_vision(families: Iterable[Family]) -> frozenset[str]:
    """Return the names of the families that take images."""
    return frozenset(family.name for family in families if family.media)


def known_names(kind: str, names: Iterable[str], known: Collection[str]) -> frozenset[str]:
    """Return the names as a set, or raise `RopePatchError` if any of them is unknown."""
    chosen = frozenset([names] if isinstance(names, str) else names)
    if unknown := sorted(map(repr, chosen.difference(known))):
        raise RopePatchError(f"Unknown {kind} {', '.join(unknown)}. Known: {', '.join(sorted(known))}.")
    return chosen


def family_named(name: str) -> Family:
    known_names("family", name, FAMILIES)
    return FAMILIES[name]
