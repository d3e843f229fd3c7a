"""The differences between transformers releases. Each is detected from the installed code, never from a version."""

import ast
import functools
import importlib
import inspect
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.arguments import Arguments
from rope_patch._models import Family, source
from rope_patch._patching import Unsupported, origin, require

# Linear attention's padding mask comes from a function, or before 5.17 from a method of the text model.
RECURRENT_MASK_FUNCTION, RECURRENT_MASK_METHOD = "create_recurrent_attention_mask", "_update_linear_attn_mask"
# Before 5.17, Qwen2-VL's layers each merge the cos and sin tables for time, height and width.
SECTIONED_ROPE = "apply_multimodal_rotary_pos_emb"
# From 5.2, `generate` computes position ids once. From 5.27, it runs the vision tower before the first forward pass.
PROMPT_POSITIONS_METHOD = "_prepare_position_ids_for_generation"
ENCODE_AHEAD = "_prepare_multimodal_encoder_kwargs_for_generation"
# The first releases of Qwen3.5 have a cache class of their own.
OWN_CACHE = "{}DynamicCache"


def cache_of(values: Mapping[str, Any] | tuple[Any, ...]) -> Any:
    """The cache among a call's arguments or outputs."""
    if isinstance(values, tuple):
        return next((value for value in values if hasattr(value, "get_seq_length")), None)
    # Iterate instead of looking keys up, because a model output warns when it is asked for a deprecated name.
    for name, value in values.items():
        if name in ("cache", "past_key_values", "cache_params") and value is not None:
            return value
    return None


def length_of(cache: Any) -> Any:
    try:
        return cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
    except ValueError:  # up to 5.17, a cache of recurrent states alone only reports whether it is empty
        return int(cache.has_previous_state())


def past_length(arguments: Arguments) -> Any:
    """The number of cached tokens before this call's, as an int or a tensor."""
    past = length_of(cache_of(arguments))
    if (isinstance(past, Tensor) or past) and arguments.get("cache_position") is not None:
        # Up to 5.3, this is more reliable: caches evict tokens, and a static cache takes padding for empty slots.
        return arguments["cache_position"][0]
    # A static cache updates its count in place, and some store it with shape [1].
    return past.reshape(()).clone() if isinstance(past, Tensor) else past


def resize_for_mask(arguments: dict[str, Any], rows: int, length: int) -> None:
    """Edit a mask builder's arguments to describe a batch of this shape without a cache."""
    name = "inputs_embeds" if "inputs_embeds" in arguments else "input_embeds"
    arguments[name] = arguments[name].new_empty(rows, length, 0)
    if arguments.get("cache_position") is not None:
        arguments["cache_position"] = torch.arange(length, device=arguments[name].device)


def crop_leaves_state_behind(cache: Any) -> bool:
    """Before 5.27, cropping a cache does not roll back linear attention's recurrent state."""
    layers = (layer for layer in getattr(cache, "layers", ()) if hasattr(layer, "recurrent_states"))
    return any(not hasattr(layer, "recurrent_states_history") for layer in layers)


def checkpoints_without_gradients() -> bool:
    """Up to 5.17, a layer in train mode drops its cache for checkpointing even where no backward pass can follow."""
    layer = getattr(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", None)
    return layer is None or "__call__" in vars(layer)


def chunks_keep_positions(mixin: type) -> bool:
    """Before transformers 5, each chunk of a prefill gets its column indices as position ids."""
    return not hasattr(mixin, "_prefill_chunking")


def chunks_keep_media(mixin: type) -> bool:
    """After 5.17, a chunked prefill also splits images and M-RoPE ids, and starts after the cached tokens."""
    return hasattr(mixin, "_prefill") and "mm_encoder_outputs" in inspect.unwrap(mixin._prefill).__code__.co_consts


def has_recent_sampling_loop() -> bool:
    """By 5.17, `generate` has a separate prefill, passes position ids, and keeps linear attention in `DynamicCache`."""
    # The generation module may not have been imported yet, so inspect the cache class, which changed with it.
    return hasattr(importlib.import_module("transformers.cache_utils").Cache, "activate_past_recording")


def looks_up_eager(table: Any) -> bool:
    """Whether layers also look up eager attention in the registry of attention functions."""
    return hasattr(table, "get_interface")


def keeps_kernels_on_the_layer(names_in_forward: frozenset[str]) -> bool:
    """Before 5.17, linear attention holds its convolution and recurrence as attributes, and takes no keywords."""
    return "chunk_gated_delta_rule" in names_in_forward


def restarts_linear_attention(mixer: Any) -> bool:
    """Before 5.7, a linear-attention layer ignores its cached state whenever a call has more than one token."""
    return keeps_kernels_on_the_layer(frozenset(vars(mixer))) and not _passes_cached_state(mixer.__class__)


@functools.lru_cache(64)
def _passes_cached_state(mixer_class: Any) -> bool:
    """Whether the chunked kernel is given an initial state. Source that cannot be read counts as a no."""
    try:
        calls = source.Forward(sys.modules[mixer_class.__module__], mixer_class.__name__).calls_to(
            "chunk_gated_delta_rule"
        )
    except (Unsupported, OSError):
        return False
    states = [word.value for call in calls for word in call.keywords if word.arg == "initial_state"]
    return bool(states) and not any(isinstance(state, ast.Constant) for state in states)


def bound_kernel(function: Any, device: torch.device) -> Any:
    """Return the hub or third-party kernel behind a linear-attention function, or None for transformers' own code."""
    if isinstance(function, torch.nn.Module):
        own = type(function).forward
        # A hub kernel is bound to the running layer's copy of the function, or in older releases to the function.
        running = own.__globals__.get("_ACTIVE_KERNEL_FUNCS")
        holder = ((running and running.get()) or {}).get(id(function), [function])[0]
        if (forward := getattr(holder.forward, "__func__", own)) is not own:
            return forward
        function = _closure(own).get("func")
    if device.type not in (_closure(function).get("supported_devices") or (device.type,)):
        return None
    function = _closure(function).get("implementation", function)
    return None if function is None or origin(function).startswith(("transformers.", "rope_patch.")) else function


def _closure(function: Any) -> dict[str, Any]:
    cells = (
        zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if inspect.isfunction(function)
        else ()
    )
    return {name: cell.cell_contents for name, cell in cells}


@functools.lru_cache(64)
def takes(kernel: Any, option: str) -> bool:
    """Whether a kernel has this parameter, or reads it from its keyword arguments as hub kernels do."""
    code = getattr(inspect.unwrap(kernel), "__code__", None)
    return code is not None and (option in code.co_consts or option in inspect.signature(kernel).parameters)


@functools.cache
def loses_dynamic_length(rope_utils: ModuleType) -> bool:
    """From 5.0 to 5.5, dynamic NTK stores its length under a name that it never reads, so it never resets."""
    return 'setattr(self, f"{layer_type}_max_seq_len_cached"' in inspect.getsource(rope_utils.dynamic_rope_update)


def config_base(configuration_utils: ModuleType) -> Any:
    return getattr(configuration_utils, "PreTrainedConfig", None) or require(configuration_utils, "PretrainedConfig")


def has_rope_parameters(config_class: type) -> bool:
    """Whether this release reads ``rope_parameters``. Before transformers 5 the key is kept but has no effect."""
    return hasattr(config_class, "standardize_rope_params")


def joining_class(family: Family, module: ModuleType) -> Any:
    """The class whose forward joins the tower and the text model. Up to 5.17, an Omni thinker also has the head."""
    outer = getattr(module, family.class_name(family.generation_model), None)
    name = family.class_name(family.multimodal_model)
    return outer if hasattr(outer, "get_rope_index") and not hasattr(module, name) else require(module, name)


def joining_model(model: Any) -> Any:
    """The module that joins the tower and the text model, given a model with a head."""
    return model.model if hasattr(model.model, "get_rope_index") else model


def text_model_in(joining: Any) -> Any:
    return joining.language_model if hasattr(joining, "language_model") else joining.model
