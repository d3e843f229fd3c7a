"""Prepares FastLanguageModel's cos and sin tables once per forward pass, before any layer reads them."""

import inspect
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from rope_patch._batch.arguments import tokens_of
from rope_patch._errors import RopePatchError
from rope_patch._integrations.unsloth import loading, tables
from rope_patch._integrations.unsloth.takeover import has_taken_over
from rope_patch._models import Family
from rope_patch._patching import Function, Ledger, NotNeeded, argument_binder, require
from rope_patch._patching.engine import engine
from rope_patch._patching.patch import Binder
from rope_patch._reporting import notices
from rope_patch._rotary.length import text_models, warn_if_uncovered
from rope_patch._rotary.scaling import LONGEST, check_length
from rope_patch._rotary.settings import read_scaling

# Unsloth's decode step needs this many rows beyond the length of its key cache.
_DECODE_SLACK = 2
_INPUTS = ("input_ids", "position_ids", "past_key_values")


def install_shared(llama: ModuleType, ledger: Ledger) -> None:
    """Patch Unsloth's Llama module, whose loader and rotary embedding all of these families use."""
    tables.install(llama, ledger)
    ledger.wrap(require(llama, "FastLlamaModel"), "from_pretrained", _prepare_after_loading)
    if (graphs := getattr(llama, "_decode_graphs", None)) is not None:
        ledger.wrap(graphs, "decode_step", _replay_fixed_tables_only)


def install_family(family: Family, module: ModuleType, ledger: Ledger) -> None:
    modeling = sys.modules[family.module]
    decoder = require(modeling, family.class_name(family.text_model))
    causal_lm = require(modeling, family.class_name("{}ForCausalLM"))
    if not has_taken_over(decoder):
        raise NotNeeded("FastLanguageModel has loaded no such model")
    ledger.wrap(causal_lm, "forward", _before_decoding)
    # Wrap `__call__`, because Unsloth recognises its own `forward` by identity.
    bind = argument_binder(decoder.forward, *_INPUTS)
    ledger.wrap(decoder, "__call__", lambda call: _before_layers(call, bind))


def decoders(model: torch.nn.Module) -> list[Any]:
    return [decoder for decoder in text_models(model) if has_taken_over(type(decoder))]


def adopt_tables(decoder: Any) -> tables.Plan:
    """Build the tables from the config, and grow them to `max_seq_length` before training fills the GPU's memory."""
    plan = tables.adopt(decoder)
    limit, longest = getattr(decoder, "max_seq_length", None), engine.settings.max_seq_length
    tables.provide(decoder.rotary_emb, plan, max(limit or 1, longest or 1), None)
    if limit and longest and limit < longest:
        message = f"Unsloth cuts inputs at {limit:,} tokens. Pass max_seq_length={longest} to from_pretrained as well."
        notices.say_once("unsloth_max_seq_length", message)
    return plan


def _prepare_after_loading(from_pretrained: Function) -> Function:
    signature = inspect.signature(from_pretrained)

    def load(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        if arguments.get("max_seq_length") is not None:
            check_length(arguments["max_seq_length"])
        model, *rest = from_pretrained(*args, **kwargs)
        for decoder in decoders(model):
            if tables.manages(decoder.rotary_emb):
                # With fast_inference, vLLM holds a rotary embedding of its own that would no longer agree.
                if not arguments.get("fast_inference"):
                    loading.correct_scaling(decoder.config, arguments.get("rope_scaling"))
                adopt_tables(decoder)
        return model, *rest

    return load


def _replay_fixed_tables_only(decode_step: Function) -> Function:
    def step(model: Any, *args: Any, **kwargs: Any) -> Any:
        plan = tables.plan_of(model.model.rotary_emb)
        # A CUDA graph is tied to one table, and these scalings replace it. None makes Unsloth run an eager step.
        return None if plan and plan.scaling.follows_length else decode_step(model, *args, **kwargs)

    return step


def _before_layers(call: Function, bind: Binder) -> Function:
    def prepared(self: Any, *args: Any, **kwargs: Any) -> Any:
        _prepare(self, bind(args, kwargs))
        return call(self, *args, **kwargs)

    return prepared


def _before_decoding(forward: Function) -> Function:
    bind = argument_binder(forward, *_INPUTS)

    def prepared(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = bind(args, kwargs)
        # A decode step runs the layers itself and never calls the inner model.
        if inputs.get("past_key_values") is not None and _token_count(inputs) == 1:
            _prepare(self.model, inputs)
        return forward(self, *args, **kwargs)

    return prepared


def _prepare(decoder: Any, inputs: Mapping[str, Any]) -> None:
    if not tables.manages(decoder.rotary_emb):
        return
    if not torch.compiler.is_compiling():
        _update_tables(decoder, inputs)
    elif not hasattr(decoder.rotary_emb, "_unsloth_recompute_inv_freq") or read_scaling(decoder.config).follows_length:
        # A graph break is worth its cost only where Unsloth's own table would be wrong at every position.
        torch.compiler.disable(_update_tables)(decoder, inputs)


def _update_tables(decoder: Any, inputs: Mapping[str, Any]) -> None:
    rotary = decoder.rotary_emb
    if (plan := tables.plan_of(rotary)) is None:  # loaded before `apply`, or copied
        loading.correct_scaling(decoder.config)
        plan = adopt_tables(decoder)
    warn_if_uncovered(decoder.config)
    cached = _cached_length(inputs.get("past_key_values"))
    if not cached and read_scaling(decoder.config).parameters != plan.scaling.parameters:
        notices.say_once(
            "config_frequencies",
            "the config's rotary settings were edited after the model was loaded, and the model has not changed. "
            "Call rope_patch.apply(model) to give it the new ones.",
        )
    length = cached + _token_count(inputs)
    needed = length if inputs.get("position_ids") is None else _rows_needed(inputs["position_ids"])
    if not cached and needed > max(rotary.current_rope_size, _unsloth_grows_to(decoder)):
        message = (
            f"Unsloth's rotary table ends at {rotary.current_rope_size:,} positions, so it was extended to {needed:,}."
        )
        notices.repaired("unsloth_table", message)
    regime = plan.scaling.regime(needed)
    if regime is not None:
        notices.repaired(
            "unsloth_scaling", f"Unsloth does not rescale {plan.scaling} with the sequence length, so rope_patch does."
        )
    rows = max(needed, length + (_DECODE_SLACK if cached else 0), engine.settings.max_seq_length or 0)
    tables.provide(rotary, plan, rows, regime)


def _unsloth_grows_to(decoder: Any) -> int:
    grows = "extend_rope_embedding" in inspect.unwrap(type(decoder).forward).__code__.co_names
    return decoder.config.max_position_embeddings if grows else 0


def _rows_needed(position_ids: torch.Tensor) -> int:
    """Return how many table rows these positions need. This is the only host sync in a forward pass."""
    if (bound := getattr(position_ids, "_unsloth_position_bound", None)) is not None:
        return bound  # `generate` knows it, and avoids a sync between replayed steps
    lowest, highest = map(int, torch.stack(position_ids.aminmax()).tolist())
    if lowest < 0 or highest >= LONGEST:
        raise RopePatchError(
            f"position_ids run from {lowest:,} to {highest:,}. Unsloth looks them up in a table, so they must be "
            f"from 0 to {LONGEST - 1:,}. Give padding the position 0."
        )
    return highest + 1


def _token_count(inputs: Mapping[str, Any]) -> int:
    tokens = tokens_of(inputs)
    return 0 if tokens is None else tokens.shape[1]


def _cached_length(cache: Any) -> int:
    if hasattr(cache, "get_seq_length"):
        return int(cache.get_seq_length())
    return cache[0][0].shape[-2] if cache else 0
