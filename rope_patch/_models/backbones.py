"""Finds the text model inside a model of any architecture."""

import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch


def is_model(module: Any) -> bool:
    utils = sys.modules.get("transformers.modeling_utils")
    return utils is not None and isinstance(module, utils.PreTrainedModel)


def around_the_layers(model: torch.nn.Module) -> Iterator[Any]:
    """Like `modules`, but not into the layers, which hold no model and, with adapters, thousands of modules."""
    layer = getattr(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", ())
    yield model
    for child in () if isinstance(model, layer) else model.children():
        yield from around_the_layers(child)


def inside(model: torch.nn.Module) -> list[Any]:
    return [module for module in around_the_layers(model) if is_backbone(module)]


def is_backbone(module: Any) -> bool:
    """Whether it takes tokens, and holds no other model that takes the same ones."""
    if not _takes_tokens(module):
        return False
    below = (each for each in around_the_layers(module) if each is not module and _takes_tokens(each))
    return not any(each.config is module.config or each.config is module.config.get_text_config() for each in below)


def is_causal(module: Any, outermost: Any) -> bool:
    """Whether it is a backbone in which restarting positions can only mean packed samples."""
    if not is_backbone(module) or module.config.is_encoder_decoder or outermost.config.is_encoder_decoder:
        return False
    config, kinds = module.config, importlib.import_module("transformers.models.auto.modeling_auto")
    if config.model_type in kinds.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return bool(getattr(config, "is_decoder", False) or getattr(config, "causal", False))
    if config.model_type in kinds.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return True
    return bool(outermost.can_generate()) and type(config) is type(outermost.config.get_text_config())


def own_class(model: Any) -> Any:
    """Its class, beneath the subclasses that FSDP and users make."""
    library = (each for each in type(model).__mro__ if each.__module__.startswith("transformers.models."))
    return next((each for each in library if "forward" in vars(each)), type(model))


def _takes_tokens(module: Any) -> bool:
    return is_model(module) and _forward_takes_tokens(own_class(module))


@functools.lru_cache(1024)
def _forward_takes_tokens(model_class: Any) -> bool:
    return not {"input_ids", "inputs_embeds"}.isdisjoint(inspect.signature(model_class.forward).parameters)
