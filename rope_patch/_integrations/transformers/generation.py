"""Hooks shared prefill, graph decoding and the log-prob gap into `generate`, whose loop stays transformers' own."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch

from rope_patch._forward import context
from rope_patch._generation import (
    cuda_graph,
    distinct_images,
    eligibility,
    graph_decoding,
    graph_layers,
    logprob_gap,
    shared_prefill,
)
from rope_patch._integrations.transformers.vision import adapted
from rope_patch._models import adapters, backbones, releases
from rope_patch._patching import Function, Ledger, NotNeeded, Patch, argument_binder, require
from rope_patch._patching.engine import engine
from rope_patch._patching.ledger import Site
from rope_patch._patching.views import shallow_copy
from rope_patch._reporting import coverage, optimisations

_GENERATION, _MODELS = "transformers.generation.utils", "transformers.modeling_utils"
_OTHER_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}


def patches() -> Iterator[Patch]:
    yield Patch(shared_prefill.NAME, _GENERATION, _install_shared_prefill)
    # The hook on every model's call is what redirects the prefill.
    yield Patch(shared_prefill.NAME, _MODELS, lambda *_: _require_recent_loop(), requires=("other_architectures",))
    yield Patch(graph_decoding.NAME, _GENERATION, _install_graph_decoding)
    yield Patch(graph_decoding.NAME, _MODELS, _install_decode_attention)
    yield Patch("logprob_gap", _GENERATION, _install_recorder)
    for name in ("GRPO", "RLOO"):
        yield Patch(
            "logprob_gap", f"trl.trainer.{name.lower()}_trainer", partial(_install_comparison, f"{name}Trainer")
        )


def _require_recent_loop() -> None:
    if not releases.has_recent_sampling_loop():
        raise NotNeeded("generate() is left as it is before transformers 5.17")


def _mixin(name: str, utils: ModuleType, ledger: Ledger) -> Any:
    _require_recent_loop()
    mixin = require(utils, "GenerationMixin")

    def report(loop: str, model: Any, arguments: dict[str, Any]) -> Any:
        if name == shared_prefill.NAME or cuda_graph.is_available(model.device):
            optimisations.record_off(name, f"{loop} is left as it is.")
        return contextlib.nullcontext()

    for method, loop in _OTHER_LOOPS.items():
        ledger.around(mixin, method, partial(report, loop))
    return mixin


def _is_wanted(name: str, model: Any) -> bool:
    if (name, _MODELS) not in engine.active or torch.compiler.is_compiling() or model.config.is_encoder_decoder:
        return False
    return any(map(coverage.is_wanted, backbones.inside(model)))


def _install_shared_prefill(utils: ModuleType, ledger: Ledger) -> None:
    mixin = _mixin(shared_prefill.NAME, utils, ledger)

    def sharing(model: Any, parts: dict[Any, Function]) -> Any:
        # Asked at most once, and only when there is something to gain.
        obstacle = functools.cache(partial(eligibility.prefill_obstacle, model))
        joining, adapter = adapters.find(model)
        if adapter is not None and adapter.mrope is None:
            adapted.register(joining)  # The images may be encoded before the model's first call.
            parts = {**parts, (joining, distinct_images.FEATURES): distinct_images.run_with_adapter}
        elif (tower := getattr(model.base_model, "visual", None)) is not None and hasattr(tower, "spatial_merge_size"):
            parts = {**parts, tower: distinct_images.run}
        return context.updated(prefill_calls={part: partial(run, obstacle) for part, run in parts.items()})

    def prefill(model: Any, arguments: dict[str, Any]) -> Any:
        options, inputs = arguments["generation_config"], arguments["model_kwargs"]
        if len(arguments["input_ids"]) < 2 or not _is_wanted(shared_prefill.NAME, model):
            return contextlib.nullcontext()
        reason = eligibility.call_obstacle(model, options, inputs, releases.cache_of(inputs))
        if reason := reason or ("prefill_chunk_size is set." if options.prefill_chunk_size else None):
            optimisations.record_off(shared_prefill.NAME, reason)
            return contextlib.nullcontext()
        return sharing(model, dict.fromkeys(backbones.inside(model), shared_prefill.run))

    def encode(model: Any, arguments: dict[str, Any]) -> Any:
        return sharing(model, {}) if _is_wanted(shared_prefill.NAME, model) else contextlib.nullcontext()

    ledger.around(mixin, "_prefill", prefill, "input_ids", "generation_config", "model_kwargs")
    if hasattr(mixin, releases.ENCODE_AHEAD):
        ledger.around(mixin, releases.ENCODE_AHEAD, encode)


def _install_graph_decoding(utils: ModuleType, ledger: Ledger) -> None:
    mixin = _mixin(graph_decoding.NAME, utils, ledger)

    def build(original: Function) -> Function:
        bind = argument_binder(original, "input_ids", "generation_config")

        def sample(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not cuda_graph.is_available(model.device) or not _is_wanted(graph_decoding.NAME, model):
                return original(model, *args, **kwargs)
            arguments = bind(args, kwargs)
            if (decoder := _decoder_for(model, arguments)) is None:
                return original(model, *args, **kwargs)
            try:
                # The loop takes its steps through `self.__call__`. The prefill must run on the model itself.
                return original(shallow_copy(model, __call__=decoder, _prefill=model._prefill), **arguments)
            finally:
                decoder.close()

        return sample

    ledger.wrap(mixin, "_sample", build)
    ledger.around(mixin, "generate", lambda model, arguments: cuda_graph.generating())
    ledger.on_undo(graph_decoding.failures.clear)


def _decoder_for(model: Any, arguments: dict[str, Any]) -> graph_decoding.GraphDecoder | None:
    options, cache = arguments["generation_config"], releases.cache_of(arguments)
    new_tokens = options.max_length - arguments["input_ids"].shape[1]
    if new_tokens < graph_decoding.FEWEST_NEW_TOKENS:
        return None
    keyword = next((name for name, value in arguments.items() if value is cache), "")
    if eligibility.is_unsloths_uncompiled_cache(options, arguments):
        cache = sys.modules["transformers.cache_utils"].DynamicCache(config=model.config.get_text_config(decoder=True))
    reason = (
        eligibility.call_obstacle(model, options, arguments, cache)
        or ("synced_gpus is set, as it is for sharded weights." if arguments.get("synced_gpus") else None)
        or graph_decoding.failures.get(model)
        or eligibility.graph_obstacle(model, arguments, cache)
        or eligibility.cache_obstacle(model, options.max_length)
    )
    if reason:
        optimisations.record_off(graph_decoding.NAME, reason)
        return None
    arguments[keyword] = cache
    return graph_decoding.GraphDecoder(model, cache, new_tokens)


def _install_decode_attention(module: ModuleType, ledger: Ledger) -> None:
    def build(original: Function) -> Function:
        def get_interface(table: Any, /, *args: Any, **kwargs: Any) -> Function:
            function = original(table, *args, **kwargs)
            is_decoding = not torch.compiler.is_compiling() and context.current().decoding
            return partial(graph_layers.attend, function) if is_decoding else function

        return get_interface

    _require_recent_loop()
    ledger.wrap(require(module, "AttentionInterface"), "get_interface", build)


def _install_recorder(utils: ModuleType, ledger: Ledger) -> None:
    def build(original: Function) -> Function:
        bind = argument_binder(original, "logits_processor", "stopping_criteria", "generation_config")

        def sample(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (gap := logprob_gap.running_for(model)) is None:
                return original(model, *args, **kwargs)
            arguments, recorder = bind(args, kwargs), logprob_gap.Recorder(gap.temperature)
            processors = utils.LogitsProcessorList([recorder.before_sampling, *arguments["logits_processor"]])
            criteria = utils.StoppingCriteriaList([recorder.after_sampling, *arguments["stopping_criteria"]])
            output = original(model, **{**arguments, "logits_processor": processors, "stopping_criteria": criteria})
            sequences, prompts = output if torch.is_tensor(output) else output.sequences, arguments["input_ids"]
            mask = arguments.get("attention_mask")
            if recorder.log_probs and (mask is None or mask.shape == prompts.shape):
                log_probs = torch.cat(recorder.log_probs[: sequences.shape[1] - prompts.shape[1]], 1)
                gap.add_rollouts(sequences, mask, log_probs, arguments["generation_config"].eos_token_id)
            return output

        return sample

    ledger.wrap(require(utils, "GenerationMixin"), "_sample", build)


def _install_comparison(trainer_name: str, module: ModuleType, ledger: Ledger) -> None:
    def build(site: Site) -> Function:
        bind = argument_binder(getattr(site.owner, site.name), "input_ids", "attention_mask")

        def score(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            original, gap = site.original_of(trainer), logprob_gap.running_for(trainer.model)
            # The reference model is scored by this method too, but without gradients.
            if gap is None or not (site.is_on() and torch.is_grad_enabled()):
                return original(*args, **kwargs)
            arguments = bind(args, kwargs)
            with gap.training_pass(arguments["input_ids"]):
                result = original(*args, **kwargs)
            gap.compare(arguments["input_ids"], arguments["attention_mask"], result[0])
            return result

        return score

    if (trainer := require(module, trainer_name)).__name__ != trainer_name:
        raise NotNeeded("Unsloth's copy of this trainer computes its log-probs inside its loss")
    if not hasattr(trainer, "_get_per_token_logps_and_entropies"):
        raise NotNeeded(f"this release's {trainer_name} scores its rows in another way")
    ledger.intercept(trainer, "_get_per_token_logps_and_entropies", build)
