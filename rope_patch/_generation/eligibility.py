"""Says why a call of `generate` cannot share its prefill or replay its decode step. None means that it can."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from rope_patch._forward import support
from rope_patch._models import PACK_BY_MASKS, backbones, distributed, releases
from rope_patch._models.adapters import ADAPTERS
from rope_patch._models.builtin import VISION_FAMILIES
from rope_patch._patching import origin
from rope_patch._patching.patch import COPIES
from rope_patch._rotary.sample_lengths import depends_on_length

# Dory adds layers to its cache as it runs, and the tests cannot build Gemma 3n's tower.
_TESTED = PACK_BY_MASKS.union(family.name for family in VISION_FAMILIES) - {"dory", "gemma3n"}
# Janus has a `generate` of its own.
_TESTED_WITH_ADAPTERS = ADAPTERS.keys() - {"janus"}
_LAYER_TYPES = {
    "DynamicLayer": "full_attention",
    "DynamicSlidingWindowLayer": "sliding_attention",
    "LinearAttentionLayer": "linear_attention",
}
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def call_obstacle(model: Any, options: Any, inputs: Mapping[str, Any], cache: Any) -> str | None:
    """What rules out both optimisations, judging by the call's arguments."""
    if options.num_beams not in (None, 1):
        return "beam search is left as it is."
    if options.is_assistant:
        return "assisted decoding is left as it is."
    if cache is None or not inputs.get("use_cache"):
        return 'use_cache is False. In a TRL config, pass generation_kwargs={"use_cache": True}.'
    if getattr(cache, "_is_user_defined", False) or releases.length_of(cache):
        return "the caller passed a cache of their own."
    if type(cache) is not sys.modules["transformers.cache_utils"].DynamicCache or cache.offloading:
        return f"cache_implementation={options.cache_implementation!r} is left as it is."
    config, kinds = model.config.get_text_config(), layer_types(model, cache)
    if len(kinds) != config.num_hidden_layers or set(kinds) - set(_LAYER_TYPES.values()):
        return f"{type(model).__name__} has a cache of more than full, sliding and linear attention layers."
    for name in _EXTRA_OUTPUTS:
        if inputs.get(name) or getattr(options, name, None) or getattr(config, name, None):
            return f"{name} is set."
    if (prepare := vars(model).get("prepare_inputs_for_generation")) is not None:
        owner = getattr(prepare, "__self__", None)
        adapter = getattr(owner, "active_peft_config", None)
        if not (owner is model or origin(prepare).startswith("peft.")) or getattr(adapter, "is_prompt_learning", False):
            return "prompt tuning or other code prepares the model's inputs."
    return None


def prefill_obstacle(model: Any) -> str | None:
    if has_dropout(modules := modules_of(model)):
        return "dropout is on, so equal prompts give different results. In TRL, set disable_dropout=True."
    return _model_obstacle(model, modules)


def graph_obstacle(model: Any, inputs: Mapping[str, Any], cache: Any) -> str | None:
    if inputs.get("position_ids") is None:
        return f"{type(model).__name__} takes no position ids."
    if set(layer_types(model, cache)) == {"linear_attention"}:
        return f"{type(model).__name__} has no attention layer."
    if scales_with_length(model):
        return "dynamic and longrope scaling choose their frequencies at each step."
    if len(_devices(modules := modules_of(model))) > 1:
        return "the weights are on several devices, or offloaded."
    return _model_obstacle(model, modules)


def cache_obstacle(model: Any, max_length: int) -> str | None:
    """Phi-3 and its relatives start a new cache past their original length, whatever their rotary scaling is."""
    length = getattr(model.config, "original_max_position_embeddings", None)
    methods = (vars(base).get("prepare_inputs_for_generation") for base in type(model).__mro__)
    codes = (inspect.unwrap(method).__code__ for method in methods if inspect.isfunction(method))
    if length and max_length > length and any("original_max_position_embeddings" in code.co_names for code in codes):
        return f"{type(model).__name__} replaces its cache after {length:,} tokens, which this call may pass."
    return None


def modules_of(model: Any) -> list[Any]:
    """Several times as fast as `modules`, which takes 10 ms on a large model with adapters."""
    modules = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    return modules


def _devices(modules: list[Any]) -> set[torch.device]:
    return {weight.device for module in modules for weight in module._parameters.values() if weight is not None}


def _model_obstacle(model: Any, modules: list[Any]) -> str | None:
    text_models = backbones.inside(model)
    if any(origin(type(text_model).forward).startswith("unsloth.models") for text_model in text_models):
        return "Unsloth decodes this model with its own code."
    # A vision model with an adapter is tested as a whole, but only on a text model that is tested too.
    outer = [] if _family_name(model) in _TESTED_WITH_ADAPTERS else [model]
    if len(text_models) != 1 or not all(_family_name(part) in _TESTED for part in (*outer, *text_models)):
        return f"{type(model).__name__} is not among the architectures on which this is tested."
    if distributed.is_sharded(model) or torch.device("meta") in _devices(modules):
        return "the weights are sharded or offloaded."
    if any(map(_is_compiled, modules)):
        return "the model is compiled."
    return support.unknown_code(model)


def _family_name(model: Any) -> str:
    modules = (COPIES.get(base.__module__, base.__module__) for base in type(model).__mro__)
    return next((name.split(".")[2] for name in modules if name.startswith("transformers.models.")), "")


def _is_compiled(module: Any) -> bool:
    return module._compiled_call_impl is not None or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


def layer_types(model: Any, cache: Any) -> list[str]:
    """The kind of each layer of the cache, or "other" where the config means something else by it."""
    kinds = [_LAYER_TYPES.get(type(layer).__name__, "other") for layer in cache.layers]
    declared = getattr(model.config.get_text_config(), "layer_types", None) or kinds
    return [kind if kind == name else "other" for kind, name in zip(kinds, declared, strict=False)]


def has_dropout(modules: Iterable[Any]) -> bool:
    def rate(module: Any) -> Any:
        return module.p if isinstance(module, torch.nn.Dropout) else vars(module).get("attention_dropout")

    return any(module.training and rate(module) for module in modules)


def scales_with_length(model: Any) -> bool:
    return any(depends_on_length(vars(module).get("rope_type")) for module in backbones.around_the_layers(model))


def is_unsloths_uncompiled_cache(options: Any, inputs: Mapping[str, Any]) -> bool:
    """Unsloth asks for a static cache, but switches off the compiler that such a cache is for."""
    cache = releases.cache_of(inputs)
    is_hidden = not (options.return_dict_in_generate or getattr(cache, "_is_user_defined", False))
    return is_hidden and options.cache_implementation == "static" and getattr(options.compile_config, "disable", False)
