"""Meets every model as it is built or called, so that architectures with no row in the registry are covered too."""

import contextlib
import inspect
import sys
import threading
import weakref
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch

from rope_patch._forward import context, fallback
from rope_patch._integrations.transformers.rotary.functions import LATENT, TEXT
from rope_patch._models import FOUND, PACK_BY_MASKS, PROVED, Family, all_families, backbones, modeling
from rope_patch._patching import Ledger, require
from rope_patch._patching.engine import engine
from rope_patch._patching.ledger import Function
from rope_patch._reporting import coverage

# For each model that has been called: whether it is a causal text model.
_is_text_model: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


class _Outermost(threading.local):
    """The model that the user called, and its arguments, for as long as that call lasts."""

    model: Any = None
    arguments: Any = None


_outermost = _Outermost()


def install(module: ModuleType, ledger: Ledger) -> None:
    base = require(module, "PreTrainedModel")
    ledger.wrap(base, "post_init", _meeting_when_built)
    ledger.wrap(base, "__call__", lambda _: _call)
    ledger.on_undo(_is_text_model.clear)


def install_for_peft(module: ModuleType, ledger: Ledger) -> None:
    """PEFT calls its model's forward directly."""

    def build(original: Function) -> Function:
        def forward(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or _outermost.model is not None or not backbones.is_model(tuner.model):
                return original(tuner, *args, **kwargs)
            with _called(tuner.model, args, kwargs):
                return original(tuner, *args, **kwargs)

        return forward

    ledger.wrap(require(module, "BaseTuner"), "forward", build)


def meet_all(model: torch.nn.Module) -> None:
    if ("other_architectures", "transformers.modeling_utils") in engine.active:
        for backbone in backbones.inside(model):
            _meet(backbone)


def _meeting_when_built(original: Function) -> Function:
    """Already here, since nothing can be installed from inside a compiled call."""

    def post_init(model: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        if backbones.is_backbone(model):
            _meet(model)
        return result

    return post_init


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        if kwargs.get("position_ids") is not None:
            coverage.say_if_compiled_without_packing(type(model))
        return torch.nn.Module.__call__(model, *args, **kwargs)
    if _outermost.model is None:
        with _called(model, args, kwargs):
            return _call(model, *args, **kwargs)
    if (is_text_model := _is_text_model.get(model)) is None:
        is_text_model = _is_text_model[model] = backbones.is_causal(model, _outermost.model)
    if (
        not is_text_model
        or ("packing", "transformers.modeling_utils") not in engine.active
        or not coverage.is_wanted(model)
    ):
        return torch.nn.Module.__call__(model, *args, **kwargs)
    if ((hints := context.current()).share or hints.drop) and not fallback.packs_by_masks(model):
        reason = f"no token is saved in {type(model).__name__}, whose layers are not known to take one flat row"
        engine.active["other_architectures", "transformers.modeling_utils"].note(reason)
    outer = {} if model is _outermost.model else _outermost.arguments
    return fallback.call(model, partial(torch.nn.Module.__call__, model), args, kwargs, outer)


@contextlib.contextmanager
def _called(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    if model not in _is_text_model:
        _is_text_model[model] = backbones.is_causal(model, model)
        meet_all(model)
        coverage.say_what_is_missing(model)
    names = list(inspect.signature(model.forward).parameters) if len(args) > 1 else ["input_ids"]
    _outermost.model, _outermost.arguments = model, {**dict(zip(names, args, strict=False)), **kwargs}
    saving = (hints := context.current()).share or hints.drop
    try:
        with context.given(model=model, **context.labels_in(kwargs)) if saving else contextlib.nullcontext():
            yield
    finally:
        _outermost.model = _outermost.arguments = None


def _meet(backbone: Any) -> None:
    own = backbones.own_class(backbone)
    name = own.__module__.rpartition(".modeling_")[2]
    if (
        name not in PROVED
        or own.__module__ != modeling(name)
        or any(each.module == own.__module__ for each in all_families())
    ):
        return
    if not backbones.is_causal(backbone, backbone):
        return

    def part(*attributes: str) -> Any:
        found = (each for path, each in backbone.named_modules() if path.rpartition(".")[2] in attributes)
        return next((each for each in found if type(each).__module__ == own.__module__), None)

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
