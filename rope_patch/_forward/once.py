"""Runs a text model on each distinct token once, in one flat row, and puts the results back in the batch's places."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from rope_patch._batch import distinct, regroup
from rope_patch._batch.arguments import Arguments, has_plain_mask, tokens_of
from rope_patch._batch.distinct import Distinct
from rope_patch._batch.host import is_traced
from rope_patch._forward import context, linear_attention, unpacking
from rope_patch._forward.handoff import Handoff
from rope_patch._models import Family, releases, third_party
from rope_patch._patching import Ledger
from rope_patch._patching.engine import engine
from rope_patch._reporting import optimisations

SHARING, DROPPING = "shared_prefixes", "dropped_padding"
# Below this share of the tokens, moving the rest costs about as much as is saved.
_WORTH_SAVING = 1 / 16


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    """Changes nothing: that the patch is active is what lets `plan` use it."""


def is_asked_for(arguments: Arguments) -> bool:
    if torch.compiler.is_compiling() or not ((hints := context.current()).share or hints.drop):
        return False
    return has_plain_mask(arguments) and releases.cache_of(arguments) is None and not is_traced(tokens_of(arguments))


def plan(module: ModuleType, model: Any, arguments: Arguments, handoff: Handoff) -> Distinct | None:
    """None where the ordinary path is kept. The report then says why."""
    batch, hints = handoff.batch, context.current()
    sharing = engine.active.get((SHARING, module.__name__)) if hints.share else None
    dropping = engine.active.get((DROPPING, module.__name__)) if hints.drop else None
    ledgers, given = [ledger for ledger in (sharing, dropping) if ledger is not None], batch.rows * batch.length
    if not ledgers or not batch.is_on_host or (batch.attention_mask is not None and not batch.attention_mask.any()):
        return None
    optimisations.tokens.update(given=given, run=given)
    if dropping is not None and batch.attention_mask is not None and (reason := _padding_matters(model, handoff)):
        dropping.note(f"padding is computed {reason}")
        dropping = None
    keep_padding = dropping is None and batch.attention_mask is not None
    identities = distinct.identities_of(batch, handoff.same_as) if sharing is not None else None
    found = None
    if identities is not None or (dropping is not None and batch.attention_mask is not None):
        found = Distinct.of(batch, identities, keep_padding)
    if found is None or len(found.sources) > (1 - _WORTH_SAVING) * given:
        reason = "for a batch with little or nothing to save"
    else:
        reason = next(_obstacles(module, model, arguments, handoff, keep_padding), None)
    if found is None or reason:
        for ledger in ledgers:
            ledger.note(f"the ordinary path is kept {reason}")
        return None
    optimisations.tokens["run"] -= given - len(found.sources)
    return found


def flat_arguments(arguments: Arguments, handoff: Handoff, found: Distinct) -> dict[str, Any]:
    batch = handoff.batch
    kept = {name: value for name, value in arguments.items() if name not in unpacking.ABOUT_THE_ROW}
    if kept.get("position_ids") is None:
        kept["position_ids"] = torch.arange(batch.length, device=batch.device)[None]
    return regroup.select({**kept, "attention_mask": None, "use_cache": False}, batch, _as_rows(found))


def restore(output: Any, handoff: Handoff, found: Distinct) -> Any:
    return regroup.restore([output], [_as_rows(found)], handoff.batch.on_device(found.places), handoff.batch)


def _as_rows(found: Distinct) -> regroup.Rows:
    return regroup.Rows(found.sources[None], torch.ones_like(found.sources[None], dtype=torch.bool))


def _padding_matters(model: Any, handoff: Handoff) -> str | None:
    hints = context.current()
    if hints.labels is not None and handoff.batch.scored is None:
        return "where the labels are not one for each token"
    if distinct.padding_is_scored(handoff.batch, hints.prompt_length):
        return "where the loss may read what the model gives there, as it does for the first token after left padding"
    kinds = str(getattr(getattr(model, "rotary_emb", None), "rope_type", ""))
    return (
        "where the rotary frequencies follow the padded length" if "dynamic" in kinds or "longrope" in kinds else None
    )


def _obstacles(
    module: ModuleType, model: Any, arguments: Arguments, handoff: Handoff, keep_padding: bool
) -> Iterator[str]:
    if handoff.batch.unclear is not None:
        yield "for position ids that do not read as samples"
    if arguments.get("output_attentions") or model.config.output_attentions:
        yield "with output_attentions"
    both_ways = getattr(model.config, "use_bidirectional_attention", None) in (True, "all")
    if both_ways or arguments.get("is_causal") is False or not getattr(model.config, "is_causal", True):
        yield "for attention that is not causal"
    if linear_attention.is_in(model) and (
        keep_padding or ("linear_attention_packing", module.__name__) not in engine.active
    ):
        yield "for linear attention, unless it may skip the padding"
    if hasattr(model.get_input_embeddings(), "neftune_noise_alpha"):
        yield "with NEFTune, whose noise differs for each token and follows the length"
    mixers = [
        mixer
        for layer in model.layers
        for name, mixer in layer._modules.items()
        if mixer and "att" in name and "norm" not in name
    ]
    if third_party.may_read_the_mask([*model.layers, *mixers], module):
        yield "where other code runs in the layers"
    if hook := third_party.foreign_hook(context.current().model or model):
        yield f"while a hook of {hook} may look at the tokens"
