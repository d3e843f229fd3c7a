"""What the trainers' patches ask about a trainer class or a model, whatever wraps it."""

import sys
from types import ModuleType
from typing import Any

import torch

from rope_patch._integrations.transformers.vision import adapted, processor
from rope_patch._models import adapters
from rope_patch._patching.engine import engine
from rope_patch._reporting import coverage
from rope_patch._rotary import length, settings
from rope_patch._rotary.scaling import Scaling


def multimodal_model(model: torch.nn.Module) -> Any:
    """The part that joins tower and text model. A fused loss calls it directly."""
    with_mrope = next((module for module in model.modules() if hasattr(type(module), "get_rope_index")), None)
    return adapters.find(model)[0] if with_mrope is None else with_mrope


def adapter_of(model: torch.nn.Module) -> adapters.MediaAdapter | None:
    """The model's media adapter, if the patches that use it are active."""
    part, adapter = adapters.find(model)
    if adapter is None or adapter.mrope is not None:
        return adapter if coverage.has_our_positions(part) else None
    adapted.register(part)  # A model that was loaded before `apply` may not have been called yet.
    return adapter if adapters.is_patched(type(part)) else None


def takes_only_images(own: Any) -> bool:
    """Whether this is a processor outside the M-RoPE families. It is given its rows' images, but not their videos."""
    is_wanted = engine.settings.families is None and "unsloth" not in sys.modules
    return is_wanted and getattr(own, "image_processor", None) is not None and not processor.is_of_mrope_family(own)


def checkpoint_of(model: torch.nn.Module) -> str:
    names = (getattr(getattr(module, "config", None), "_name_or_path", None) for module in model.modules())
    return next((str(name) for name in names if name is not None), "")


def unsaved_yarn(model: torch.nn.Module) -> Scaling | None:
    """The model's YaRN settings, unless the checkpoint that it came from is known to have them too."""
    decoders = length.text_models(model)
    if not decoders or (scaling := settings.read_scaling(decoders[0].config)).kind != "yarn":
        return None
    saved = saved_config(model)
    return None if saved is not None and str(settings.read_scaling(saved)) == str(scaling) else scaling


def saved_config(model: torch.nn.Module) -> Any:
    """The config of the checkpoint that the model came from, or None if that is not on disk."""
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(checkpoint_of(model), local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError):
        return None


def replaced_by_unsloth(trainer: str, module: ModuleType | None) -> str | None:
    """Unsloth replaces TRL's trainers by rewritten copies, which prepare their data in their own way."""
    name = getattr(getattr(module, trainer, None), "__name__", "")
    return "Unsloth has its own copy of this trainer" if name.startswith("Unsloth") else None
