"""`check` for one batch: validates the input, runs the comparisons, and adds advice to the result."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from rope_patch._batch.arguments import tokens_of
from rope_patch._check import gradients, isolation, ranks, scoring
from rope_patch._check.result import Finding, Result, Unchecked, describe_error
from rope_patch._check.scores import ScoreComparison
from rope_patch._errors import RopePatchError
from rope_patch._forward import context, support
from rope_patch._models import backbones, distributed, releases
from rope_patch._patching.engine import engine
from rope_patch._reporting.repairs import REPAIRS

# These arguments choose what the model returns, and do not change its log-probs.
_OUTPUT_OPTIONS = (
    "labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "num_logits_to_keep", "return_dict",
    "output_attentions", "output_hidden_states", "output_router_logits", "router_aux_loss_coef", "fused_lm_head",
    "support_ids", "score_ids", "skip_logits", "return_token_accuracy", "use_token_scaling",
)  # fmt: skip


def check(model: torch.nn.Module, batch: Mapping[str, Any]) -> Result:
    """Test that each sample gets the same log-probs in this batch as it does alone, both patched and unpatched.

    If it does, the patched loss and gradients of a few rows are compared with the unpatched ones too. Raises
    `RopePatchError` if the batch cannot be checked. With sharded weights, every rank must call it.

    Args:
        model: A causal language, vision-language or reward model, in the mode in which it is used.
        batch: The arguments, as they would be passed to the model.
    """
    return check_collated(model, batch, None)


def check_collated(model: torch.nn.Module, batch: Mapping[str, Any], collator: Any) -> Result:
    """`check`, with advice that fits the trainer's `collator`. That is None for a batch that the user has built."""
    if not isinstance(model, torch.nn.Module):
        raise RopePatchError(f"model must be a loaded torch.nn.Module, not {type(model).__name__}.")
    tokens = tokens_of(batch) if isinstance(batch, Mapping) else None
    if not isinstance(tokens, Tensor) or tokens.ndim < 2:
        raise RopePatchError("batch must be a dict with input_ids or inputs_embeds as a tensor of [rows, length].")
    outer = model.module if isinstance(model, DataParallel | DistributedDataParallel) else model
    inner = next(filter(backbones.is_model, outer.modules()), None)
    text_models = [backbone for backbone in backbones.inside(outer) if backbones.is_causal(backbone, inner)]
    if not text_models or not scoring.has_head(inner):
        raise Unchecked(f"{type(inner or outer).__name__} is not a causal model of transformers with a head.")
    ranks.refuse_sequence_parallelism(text_models[0])
    # The labels decide whether padding may be left out.
    current = replace(context.current(), **context.labels_in(batch))
    arguments, notes = _without_output_options(batch), []
    # A wrong `register_module` shows only when tokens are rearranged, so that is forced on.
    if declared := sorted({type(module).__name__ for module in outer.modules() if type(module) in support.declared}):
        current = replace(current, savings=current.savings | context.BOTH_SAVINGS, always_flatten=True)
    if distributed.is_sharded(inner):
        arguments, current = ranks.broadcast_from_rank_zero(arguments, current)
        notes.append(Finding("The weights are sharded, so every rank checked the batch of rank 0."))
    with context.updated(**vars(current)), isolation.leaving_no_trace(outer), _randomising_zero_weights(outer):
        scores = ScoreComparison(outer, inner, arguments, collator)
        result = scores.run()
        if result.ok and engine.applied and not torch.is_inference_mode_enabled():
            result = _with_gradients(result, scores, batch)
    if declared and engine.applied:
        notes.append(_verdict_on_declarations(", ".join(declared), outer, result, len(tokens)))
    if not result.ok and (advice := _advice_on_inactive_patches()):
        notes.append(Finding(advice))
    return replace(result, notes=(*result.notes, *notes))


def _without_output_options(batch: Mapping[str, Any]) -> dict[str, Any]:
    cache = releases.cache_of(batch)
    if cache is not None and (not hasattr(cache, "get_seq_length") or cache.get_seq_length()):
        raise Unchecked("The call continues a cache or a tuned prefix, so its samples cannot be scored alone.")
    kept = {key: value for key, value in batch.items() if value is not None and value is not cache}
    # TRL's fused head turns the cache off.
    options = {"use_cache": cache is not None} if cache is not None or batch.get("fused_lm_head") else {}
    return {key: value for key, value in kept.items() if key not in _OUTPUT_OPTIONS} | options


@contextlib.contextmanager
def _randomising_zero_weights(model: torch.nn.Module) -> Iterator[None]:
    """An adapter usually starts at zero, which would hide that a declared module mixes tokens."""
    declared = (module for module in model.modules() if type(module) in support.declared)
    weights = [weight.data for module in declared for weight in module.parameters() if distributed.is_gathered(weight)]
    zeros = [weight for weight in weights if weight.is_floating_point() and not weight.any()]
    try:
        for weight in zeros:
            weight.normal_(std=0.1)
        yield
    finally:
        for weight in zeros:
            weight.zero_()


def _with_gradients(result: Result, scores: ScoreComparison, batch: Mapping[str, Any]) -> Result:
    # Where the unpatched log-probs are wrong, the reference is the patched run without the optimisations.
    unpatched_is_right = result.stock.ok and not result.causes
    if not unpatched_is_right and not context.current().savings:
        return result
    if distributed.is_sharded(scores.model):
        return replace(result, notes=(*result.notes, Finding("Gradients are not compared with sharded weights.")))
    try:
        if not (weights := gradients.smallest_weights(scores.outer)):
            return result
        rows = gradients.FewRows(scores.outer, scores.model, scores.arguments, batch, scores.targets)
        reference = isolation.unpatched if unpatched_is_right else isolation.unoptimised
        error, mismatch = gradients.compare(rows.run, reference, scores.model, weights, rows.length)
    except Exception as failure:
        note = Finding(f"Gradients were not compared: {describe_error(failure)}")
        return replace(result, notes=(*result.notes, note))
    if mismatch is None:
        return replace(result, gradient_error=error)
    name = "the unpatched run" if unpatched_is_right else "a run without the optimisations"
    advice = f"Pass skip={sorted(context.BOTH_SAVINGS)}" if context.current().savings else "Call rope_patch.revert()"
    text = f"The log-probs are right, but compared with {name}, {mismatch}. {advice}, and report this."
    return replace(result, gradient_error=error, mismatches=(Finding(text),))


def _verdict_on_declarations(names: str, model: torch.nn.Module, result: Result, rows: int) -> Finding:
    reason = (
        "a batch of one row is not rearranged. Check one with several." if rows == 1 else support.unknown_code(model)
    )
    if reason is not None:
        return Finding(f"register_module({names}) was not tested, because {reason}")
    if result.ok:
        return Finding(f"register_module({names}) is confirmed: the results are the same with the tokens rearranged.")
    return Finding(f"register_module({names}) is not confirmed. Remove that call, and check again.")


def _advice_on_inactive_patches() -> str | None:
    if not engine.applied:
        return "The plugin is not applied. Call rope_patch.apply(), and check again."
    fixing = {name for repair in REPAIRS.values() for name in repair.patches}
    skipped = sorted(fixing.intersection(patch.name for patch in engine.entries() if patch.state == "skipped"))
    return f"These patches are skipped, and might fix this: {', '.join(skipped)}." if skipped else None
