"""A rotary embedding's frequencies, and those that its config defines."""

import inspect
from types import ModuleType
from typing import Any

import torch

from rope_patch._models import Family
from rope_patch._patching import UpstreamChanged, require


def rotary_classes(family: Family, module: ModuleType) -> list[type]:
    """The text model's, and those of the towers, whose names change between releases."""
    text = require(module, family.class_name(family.rotary))
    if not _keeps_frequencies(text):
        raise UpstreamChanged(f"{text.__name__} no longer keeps inv_freq")
    named = [value for name, value in vars(module).items() if name.endswith("RotaryEmbedding")]
    return [each for each in dict.fromkeys([text, *named]) if isinstance(each, type) and _keeps_frequencies(each)]


def frequencies_of(rotary: Any) -> dict[str, torch.Tensor]:
    """``inv_freq`` and ``original_inv_freq``, or a pair of them for each type of layer. Trained ones are left out."""
    # Transformers 4 keeps the original as a plain attribute.
    held = {"original_inv_freq": vars(rotary).get("original_inv_freq"), **rotary._buffers}
    return {name: value for name, value in held.items() if name.endswith("inv_freq") and value is not None}


def built_anew(rotary: Any) -> Any:
    """A new embedding on the CPU from the same settings, or None if they cannot be told."""
    build = type(rotary)
    parameters = inspect.signature(build.__init__).parameters
    by_layer_type = isinstance(getattr(rotary, "rope_type", None), dict)
    try:
        with torch.inference_mode(False), torch.device("cpu"):
            if set(parameters) - {"device"} == {"self", "config"} or by_layer_type:
                return build(rotary.config)
            if list(parameters)[1:] == ["dim", "theta"]:
                return build(2 * len(rotary.inv_freq), getattr(rotary, "theta", parameters["theta"].default))
    except Exception:  # the config has been edited into one that defines no frequencies
        pass
    return None


def _keeps_frequencies(rotary: Any) -> bool:
    code = getattr(inspect.unwrap(rotary.__init__), "__code__", None)
    return code is not None and any(str(name).endswith("inv_freq") for name in code.co_names + code.co_consts)
