"""Keeps left padding from counting as positions, in the models whose results depend on a token's absolute position.

TRL scores left-padded rows without position ids, while `generate` computes them from the mask.
"""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from rope_patch._batch import record
from rope_patch._batch.arguments import Arguments
from rope_patch._batch.host import is_traced
from rope_patch._forward import context, fallback
from rope_patch._forward.backends.unpacked import run_unpacked
from rope_patch._models import backbones, releases
from rope_patch._models.sweep import COUNT_LEFT_PADDING, NEED_RIGHT_PADDING
from rope_patch._patching import Function, Ledger, require
from rope_patch._reporting import notices


def corrected_call(model: Any, forward: Function, arguments: Arguments) -> Function | None:
    """The call to make instead, if a trainer is scoring rows whose left padding this text model would count."""
    if not _is_scoring():
        return None
    name = backbones.own_class(model).__module__.rpartition(".modeling_")[2]
    if name in NEED_RIGHT_PADDING and arguments.get("attention_mask") is None:  # RWKV's head keeps the mask to itself
        arguments = {**arguments, "attention_mask": context.current().arguments.get("attention_mask")}
    if not _has_mask(arguments) or not record.shapes_fit(arguments):
        return None
    lacks_positions = name in COUNT_LEFT_PADDING and arguments.get("position_ids") is None
    if not (lacks_positions or name in NEED_RIGHT_PADDING) or arguments["attention_mask"].shape[1] < _onset(model):
        return None
    batch = record.read(arguments, releases.past_length(arguments))
    if not batch.is_on_host or batch.past or batch.packed or not batch.padding()[0]:
        return None
    cause = f"{type(model).__name__} would count the left padding of a trainer's rows as positions"
    if lacks_positions:
        notices.repaired("left_padding", f"{cause}. It now gets position ids that skip the padding.")
        positions = batch.on_device(batch.counted_positions().clamp(min=0))
        return partial(forward, **{**arguments, "position_ids": positions})
    if obstacle := fallback.why_it_cannot_be_unpacked(model, arguments, batch):
        notices.say_once("left_padding_stays", f"{cause}, which cannot be fixed {obstacle}. Use batches of one row.")
        return None
    notices.repaired(
        "left_padding", f"{cause}. The rows are now padded on the right for scoring, but not in generate()."
    )
    return partial(run_unpacked, model, forward, arguments, batch)


def _is_scoring() -> bool:
    current = context.current()
    # A call that asks for a cache begins a decoding loop, whose later steps would not get the same positions.
    is_decoding = current.arguments.get("use_cache") or releases.cache_of(current.arguments) is not None
    return current.trainer_model is not None or (current.in_trainer and not is_decoding)


def install_for_trainers(module: ModuleType, ledger: Ledger) -> None:
    # The loops are wrapped, since a subclass may replace any of the steps.
    for method in ("train", "evaluation_loop"):
        ledger.around(require(module, "Trainer"), method, lambda *_: context.updated(in_trainer=True))
    mixin = require(sys.modules["transformers"], "GenerationMixin")
    for owner, method in ((require(module, "CallbackHandler"), "call_event"), (mixin, "generate")):
        ledger.around(owner, method, lambda *_: context.updated(in_trainer=False))


def _has_mask(arguments: Arguments) -> bool:
    mask = arguments.get("attention_mask")
    return isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel() > 0 and not is_traced(mask)


def _onset(model: Any) -> int:
    """Rotary models that scale their queries by position, as Llama 4 and Ministral 3 do, start at some length."""
    parameters = getattr(model.config, "rope_parameters", None) or {}
    if "llama_4_scaling_beta" in parameters:
        return parameters["original_max_position_embeddings"]
    return getattr(model.config, "floor_scale", 0)


def install_for_peft(module: ModuleType, ledger: Ledger) -> None:
    for method in ("forward", "generate"):
        ledger.around(require(module, "PeftModelForCausalLM"), method, _warn_of_virtual_tokens)


@contextlib.contextmanager
def _warn_of_virtual_tokens(model: Any, arguments: Arguments) -> Iterator[None]:
    config = model.active_peft_config
    # PEFT keeps the caller's position ids only for prefix tuning.
    has_positions = config.peft_type == "PREFIX_TUNING" and arguments.get("position_ids") is not None
    is_exposed = config.is_prompt_learning and not has_positions and _has_mask(arguments)
    if is_exposed and not arguments["attention_mask"][:, 0].all():
        notices.say_once(
            "virtual_tokens",
            "with prompt or prefix tuning, left padding lies between the virtual tokens and the text, and may be "
            "counted as positions. A row's results then depend on its padding. Train with right padding, and "
            "generate from prompts of equal length.",
        )
    yield
