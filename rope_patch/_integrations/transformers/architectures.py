"""Hooks that see every model as it is built or called, so that architectures outside the registry are covered too."""

import contextlib
import inspect
import sys
import weakref
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import Any

import torch

from rope_patch._batch.arguments import Arguments, has_plain_mask, tokens_of
from rope_patch._forward import context, fallback, left_padding, text_model
from rope_patch._forward.backends.unpacked import run_unpacked
from rope_patch._forward.vision import lost_pixels
from rope_patch._generation import recurrent_cache
from rope_patch._integrations.transformers.rotary.functions import LATENT, TEXT
from rope_patch._integrations.transformers.vision import adapted
from rope_patch._models import FOUND, PACK_BY_MASKS, PROVED, Family, adapters, all_families, backbones, modeling
from rope_patch._patching import Function, Ledger, origin, require
from rope_patch._patching.engine import engine
from rope_patch._patching.ledger import Site
from rope_patch._reporting import coverage, optimisations
from rope_patch._rotary import sample_lengths

_ALL_MODELS = "transformers.modeling_utils"
# For each model that has been called: whether it is a causal text model.
_is_text_model: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


def install(module: ModuleType, ledger: Ledger) -> None:
    base = require(module, "PreTrainedModel")
    ledger.wrap(base, "post_init", _registering_when_built)
    ledger.intercept(base, "__call__", _seeing_every_call)
    ledger.on_undo(_is_text_model.clear)


def install_for_peft(module: ModuleType, ledger: Ledger) -> None:
    """PEFT calls its model's forward directly."""

    def enter(tuner: Any, arguments: Arguments) -> AbstractContextManager[None]:
        is_outermost = context.current().model is None and backbones.is_model(tuner.model)
        return _outermost_call(tuner.model, arguments) if is_outermost else contextlib.nullcontext()

    ledger.around(require(module, "BaseTuner"), "forward", enter)


def register_all(model: torch.nn.Module) -> None:
    if ("other_architectures", _ALL_MODELS) in engine.active:
        for backbone in backbones.inside(model):
            _register(backbone)
        adapted.register(adapters.find(model)[0])


def _registering_when_built(original: Function) -> Function:
    """The first call may be too late, since nothing can be installed from inside a compiled one."""

    def post_init(model: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        if backbones.is_backbone(model):
            _register(model)
        adapted.register(model)
        return result

    return post_init


def _seeing_every_call(site: Site) -> Function:
    def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = site.original_of(model)
        if not site.is_on() or torch.compiler.is_compiling():
            if site.is_on() and kwargs.get("position_ids") is not None:
                coverage.say_if_compiled_without_packing(type(model))
            return original(*args, **kwargs)
        current = context.current()
        if current.prefill_calls is not None and model in current.prefill_calls:
            with context.updated(prefill_calls=None):
                return current.prefill_calls[model](model, partial(call, model), *args, **kwargs)
        arguments = backbones.named_arguments(model, args, kwargs)
        with _outermost_call(model, arguments) if current.model is None else contextlib.nullcontext():
            has_names = len(arguments) == len(args) + len(kwargs)
            needs_the_fallback = _needs_the_fallback(model, arguments)
            if not (has_names and _is_text_model[model] and coverage.is_wanted(model)):
                return original(*args, **kwargs)
            run: Any = None
            if needs_the_fallback and (batch := fallback.packed_batch(model, arguments)):
                run = partial(run_unpacked, model, original, arguments, batch)
            elif ("left_padding", _ALL_MODELS) in engine.active:
                run = left_padding.corrected_call(model, original, arguments)
            run = _guarding_recurrent_state(model, arguments, run or partial(original, *args, **kwargs))
            if not sample_lengths.follows_length(model):
                return run()
            with context.updated(sample_lengths=sample_lengths.of(model, arguments)):
                return run()

    return call


def _guarding_recurrent_state(model: Any, arguments: Arguments, run: Function) -> Function:
    is_guarded = ("generation_guards", "transformers.generation.utils") in engine.active
    # The text model's forward wrapper has a more exact guard for the gated delta rule.
    if is_guarded and recurrent_cache.has_recurrent_layers(model) and not text_model.packs_by_masks(model):
        return partial(recurrent_cache.guarded, arguments, run)
    return run


def _outermost_call(model: Any, arguments: Arguments) -> AbstractContextManager[None]:
    if model not in _is_text_model:
        _is_text_model[model] = backbones.is_causal(model, model)
        register_all(model)
        coverage.say_what_is_missing(model)
    trains_multimodal = model.training and torch.is_grad_enabled() and getattr(model.config, "sub_configs", None)
    if trains_multimodal and not _is_checked_further_in(model) and coverage.is_wanted(model):
        lost_pixels.check_any_model(model, arguments)
    return context.updated(model=model, arguments=arguments, **context.labels_in(arguments))


def _is_checked_further_in(model: Any) -> bool:
    """A model with an adapter looks for missing media once hooks have run, and a subclass may supply them itself."""
    parts = list(filter(backbones.is_model, (model, *model.children())))
    # In GRPO, the plugin's own hook brings each row's media.
    if any(origin(hook).startswith("rope_patch.") for part in parts for hook in part._forward_pre_hooks.values()):
        return True
    is_subclass = type(model) is not backbones.own_class(model) and "forward" in vars(type(model))
    return is_subclass or any(
        coverage.has_our_positions(part) or (adapters.adapter_of(part) and adapters.is_patched(type(part)))
        for part in parts
    )


def _needs_the_fallback(model: Any, arguments: Arguments) -> bool:
    if (is_text_model := _is_text_model.get(model)) is None:
        is_text_model = _is_text_model[model] = backbones.is_causal(model, context.current().model)
    tokens = tokens_of(arguments)
    if not (is_text_model and isinstance(tokens, torch.Tensor) and tokens.ndim > 1 and tokens.shape[1] > 1):
        return False
    if not text_model.packs_by_masks(model):
        for name in context.current().savings:
            optimisations.record_off(name, f"the layers of {type(model).__name__} are not known to take a flat row.")
    elif has_plain_mask(arguments) and text_model.has_known_attention(model):
        return False
    return ("packing", _ALL_MODELS) in engine.active


def _register(backbone: Any) -> None:
    """Add the family of a text model that the model sweep has tested, and install its patches."""
    own = backbones.own_class(backbone)
    name = own.__module__.rpartition(".modeling_")[2]
    if (
        name not in PROVED
        or own.__module__ != modeling(name)
        or any(family.module == own.__module__ for family in all_families())
    ):
        return
    if not backbones.is_causal(backbone, backbone):
        return

    def part(*attributes: str) -> Any:
        found = (module for path, module in backbone.named_modules() if path.rpartition(".")[2] in attributes)
        return next((module for module in found if type(module).__module__ == own.__module__), None)

    module = sys.modules[own.__module__]
    rotates = hasattr(module, TEXT) or hasattr(module, LATENT)
    if not rotates and name not in PACK_BY_MASKS:
        return
    attention, rotary, linear = part("self_attn", "attention", "attn"), part("rotary_emb"), part("linear_attn")
    FOUND[own.__module__] = Family(
        name,
        prefix="",
        module=own.__module__,
        source="sweep",
        attention=None if attention is None else type(attention).__name__,
        rotary=type(rotary).__name__ if hasattr(rotary, "rope_type") else None,
        text_model=own.__name__,
        packs_by_masks=name in PACK_BY_MASKS,
        qk_norm=attention is not None and "q_norm" in inspect.unwrap(type(attention).forward).__code__.co_names,
        latent_attention=hasattr(module, LATENT),
        linear_attention=type(linear).__name__ if type(linear).__name__.endswith("GatedDeltaNet") else None,
    )
    engine.extend_to(own.__module__)
