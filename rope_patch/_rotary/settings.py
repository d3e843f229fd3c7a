"""Rotary settings on a transformers config: reading them, writing them, and the frequencies that they define."""

import copy
from typing import Any

import torch

from rope_patch._errors import RopePatchError
from rope_patch._models.releases import has_rope_parameters
from rope_patch._rotary import merging, spelling
from rope_patch._rotary.scaling import Scaling


def text_config(config: Any) -> Any:
    for name in merging.NESTED:
        if hasattr(nested := vars(config).get(name), "model_type"):
            return text_config(nested)
    return config


def read_scaling(config: Any) -> Scaling:
    """Read the text model's rotary settings. If they differ by layer type, read the full-attention layers'."""
    config = text_config(config)
    if has_rope_parameters(type(config)):
        parameters = config.rope_parameters
        sources = [
            parameters[_full_context_layer_type(parameters)] if spelling.by_layer_type(parameters) else parameters
        ]
    else:
        ignored = getattr(config, "rope_parameters", None)
        sources = [
            {key: getattr(config, key, None) for key in ("rope_theta", "partial_rotary_factor")},
            None if spelling.by_layer_type(ignored) else ignored,
            getattr(config, "rope_scaling", None),
            {"original_max_position_embeddings": getattr(config, "original_max_position_embeddings", None)},
        ]
    return Scaling.merged(config.max_position_embeddings, *sources)


def _full_context_layer_type(parameters: dict[str, Any]) -> str:
    return merging.FULL if parameters.get(merging.FULL) else next(name for name in parameters if parameters[name])


def write_scaling(config: Any, scaling: Scaling) -> None:
    config, parameters = text_config(config), dict(scaling.parameters)
    config.max_position_embeddings = scaling.limit
    # Bypass the patched assignment, which would keep some of the earlier settings.
    attributes = vars(config)
    if has_rope_parameters(type(config)):
        current = config.rope_parameters
        attributes["rope_parameters"] = (
            {**current, _full_context_layer_type(current): parameters}
            if spelling.by_layer_type(current)
            else parameters
        )
    else:
        attributes.update(merging.for_transformers_4(parameters))
        if attributes.get("rope_parameters") and not spelling.by_layer_type(attributes["rope_parameters"]):
            attributes["rope_parameters"] = parameters
    # Phi-3 keeps this outside the dict, and transformers prefers it there.
    if "original_max_position_embeddings" in attributes or (
        scaling.kind == "longrope" and "rope_scaling" in attributes
    ):
        config.original_max_position_embeddings = scaling.trained_length


def frequencies(config: Any, scaling: Scaling, length: int | None = None) -> tuple[torch.Tensor, float]:
    """Compute `inv_freq` and the attention factor for this sequence length, with transformers' own functions."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if "rope_theta" not in scaling.parameters:
        raise RopePatchError(
            "The config's 'rope_theta' is None. Give the value that the model was trained with, in config.json or as "
            "from_pretrained(..., rope_theta=...)."
        )
    if scaling.kind == "default":  # transformers 5 keeps this one in each model's class
        scaling = scaling.replaced_by({"rope_type": "linear", "factor": 1.0})
    if scaling.kind not in ROPE_INIT_FUNCTIONS:
        known = ", ".join(sorted({"default", *ROPE_INIT_FUNCTIONS}))
        raise RopePatchError(f"The config's 'rope_type' asks for scaling of type {scaling.kind!r}. Known: {known}.")
    probe = copy.copy(text_config(config))
    vars(probe)["rope_parameters"] = None  # otherwise the settings would stay nested by layer type
    write_scaling(probe, scaling)
    if scaling.kind in ("yarn", "longrope"):
        # Some 4.x releases ignore the factor and take this ratio.
        probe.max_position_embeddings = round(scaling.factor * scaling.trained_length)
    try:
        with torch.device("cpu"):
            inv_freq, attention_factor = ROPE_INIT_FUNCTIONS[scaling.kind](probe, None, seq_len=length)
    except KeyError as missing:
        raise RopePatchError(f"The config's {scaling.kind!r} rotary scaling lacks the setting {missing}.") from None
    return inv_freq, float(attention_factor)
