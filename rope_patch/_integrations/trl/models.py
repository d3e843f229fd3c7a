"""What the trainers' patches ask about a trainer class or a model, whatever wraps it."""

from types import ModuleType
from typing import Any

import torch

from rope_patch._rotary import length, settings
from rope_patch._rotary.scaling import Scaling


def multimodal_model(model: torch.nn.Module) -> Any:
    """The part that joins tower and text model. A fused loss calls it directly."""
    return next((module for module in model.modules() if hasattr(type(module), "get_rope_index")), None)


def has_our_positions(model: torch.nn.Module) -> bool:
    return hasattr(getattr(type(multimodal_model(model)), "get_rope_index", None), "_rope_patch_site")


def checkpoint_of(model: torch.nn.Module) -> str:
    names = (getattr(getattr(module, "config", None), "_name_or_path", None) for module in model.modules())
    return next((str(name) for name in names if name is not None), "")


def unsaved_yarn(model: torch.nn.Module) -> Scaling | None:
    """The model's YaRN settings, unless the checkpoint that it came from is known to have them too."""
    from transformers import AutoConfig

    decoders = length.text_models(model)
    if not decoders or (scaling := settings.read_scaling(decoders[0].config)).kind != "yarn":
        return None
    try:
        saved = AutoConfig.from_pretrained(checkpoint_of(model), local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError):
        return scaling
    return None if str(settings.read_scaling(saved)) == str(scaling) else scaling


def replaced_by_unsloth(trainer: str, module: ModuleType | None) -> str | None:
    """Unsloth replaces TRL's trainers by rewritten copies, which prepare their data in their own way."""
    name = getattr(getattr(module, trainer, None), "__name__", "")
    return "Unsloth has its own copy of this trainer" if name.startswith("Unsloth") else None
