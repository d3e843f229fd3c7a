"""Finds the text model inside a model of any architecture."""

import functools
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rope_patch._patching import argument_binder

_binder = functools.lru_cache(256)(argument_binder)


def is_model(module: Any) -> bool:
    return is_model_class(module.__class__)


def is_model_class(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def is_layer(module: Any) -> bool:
    return isinstance(
        module, getattr(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", ())
    )


def around_the_layers(model: torch.nn.Module) -> Iterator[Any]:
    """Like `model.modules()`, but without descending into decoder layers, which may hold thousands of LoRA modules."""
    yield model
    for child in () if is_layer(model) else model.children():
        yield from around_the_layers(child)


def inside(model: torch.nn.Module) -> list[Any]:
    """Return every backbone inside a model."""
    return [module for module in around_the_layers(model) if is_backbone(module)]


def is_backbone(module: Any) -> bool:
    """Whether this is the innermost model that takes the tokens, such as the `LlamaModel` in a `LlamaForCausalLM`."""
    if not takes_tokens(type(module)):
        return False
    below = (inner for inner in around_the_layers(module) if inner is not module and takes_tokens(type(inner)))
    return not any(inner.config is module.config or inner.config is module.config.get_text_config() for inner in below)


def is_causal(module: Any, outermost: Any) -> bool:
    """Whether this is a decoder-only backbone, where position ids that restart can only mean packed samples."""
    if not is_backbone(module) or module.config.is_encoder_decoder or outermost.config.is_encoder_decoder:
        return False
    config, kinds = module.config, importlib.import_module("transformers.models.auto.modeling_auto")
    if config.model_type in kinds.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return bool(getattr(config, "is_decoder", False) or getattr(config, "causal", False))
    if config.model_type in kinds.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return True
    return bool(outermost.can_generate()) and type(config) is type(outermost.config.get_text_config())


def own_class(model: Any) -> Any:
    """Return the model's transformers class, ignoring subclasses made by FSDP or by the user."""
    return _library_class(type(model))


def takes_tokens(cls: type) -> bool:
    return is_model_class(cls) and _forward_takes_tokens(_library_class(cls))


def named_arguments(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return _binder(type(model).forward)(args, kwargs) if args else kwargs


def has_linear_attention(text_model: Any) -> bool:
    return "linear_attention" in (getattr(text_model.config, "layer_types", None) or ())


def attention_layers(text_model: Any) -> list[Any]:
    return [layer.self_attn for layer in text_model.layers if getattr(layer, "self_attn", None) is not None]


def attends_causally(text_model: Any, arguments: Mapping[str, Any]) -> bool:
    is_bidirectional = getattr(text_model.config, "use_bidirectional_attention", None) in (True, "all")
    flags = (getattr(owner, "is_causal", True) for owner in (text_model.config, *attention_layers(text_model)))
    return not is_bidirectional and arguments.get("is_causal") is not False and all(flags)


def _library_class(cls: type) -> Any:
    library = (base for base in cls.__mro__ if base.__module__.startswith("transformers.models."))
    return next((base for base in library if "forward" in vars(base)), cls)


@functools.lru_cache(1024)
def _forward_takes_tokens(model_class: Any) -> bool:
    return not {"input_ids", "inputs_embeds"}.isdisjoint(inspect.signature(model_class.forward).parameters)
