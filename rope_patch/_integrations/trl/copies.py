"""Unsloth puts rewritten copies of TRL's trainers in their place, which prepare their data in ways of their own."""

from types import ModuleType


def replaced_by_unsloth(trainer: str, module: ModuleType | None) -> str | None:
    name = getattr(getattr(module, trainer, None), "__name__", "")
    return "Unsloth has its own copy of this trainer" if name.startswith("Unsloth") else None
