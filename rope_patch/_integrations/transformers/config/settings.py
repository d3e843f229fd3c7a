"""Rotary settings on a transformers config: reading them, writing them, and the frequencies that they define."""

import copy
from typing import Any

import torch

from rope_patch._errors import RopePatchError
from rope_patch._integrations.transformers.releases import has_rope_parameters
from rope_patch._scaling import Scaling


def text_config(config: Any) -> Any:
    return getattr(config, "text_config", None) or config


def read_scaling(config: Any) -> Scaling:
    config = text_config(config)
    if has_rope_parameters(type(config)):
        return Scaling.merged(config.max_position_embeddings, config.rope_parameters)
    return Scaling.merged(
        config.max_position_embeddings,
        {key: getattr(config, key, None) for key in ("rope_theta", "partial_rotary_factor")},
        getattr(config, "rope_parameters", None),
        getattr(config, "rope_scaling", None),
        {"original_max_position_embeddings": getattr(config, "original_max_position_embeddings", None)},
    )


def write_scaling(config: Any, scaling: Scaling) -> None:
    config, parameters = text_config(config), dict(scaling.parameters)
    config.max_position_embeddings = scaling.limit
    if hasattr(config, "rope_parameters"):
        config.rope_parameters = dict(parameters)
    if not has_rope_parameters(type(config)):
        config.rope_theta = parameters.pop("rope_theta")
        if "partial_rotary_factor" in parameters:
            config.partial_rotary_factor = parameters.pop("partial_rotary_factor")
        if scaling.kind == "longrope":
            config.original_max_position_embeddings = scaling.trained_length
        config.rope_scaling = None if parameters == {"rope_type": "default"} else parameters


def frequencies(config: Any, scaling: Scaling, length: int | None = None) -> tuple[torch.Tensor, float]:
    """`inv_freq` and the attention factor for sequences of this length, from transformers' own functions."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if scaling.kind == "default":  # transformers 5 keeps this one in each model's class
        scaling = scaling.replaced_by({"rope_type": "linear", "factor": 1.0})
    if scaling.kind not in ROPE_INIT_FUNCTIONS:
        known = ", ".join(sorted({"default", *ROPE_INIT_FUNCTIONS}))
        raise RopePatchError(f"The config asks for rotary scaling of type {scaling.kind!r}. Known: {known}.")
    probe = copy.copy(text_config(config))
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
