"""Keeps a prompt's completions in one micro-batch, where that costs less than the micro-batches that TRL has cut.

TRL's own buffer is never changed. The plan is attached to the batches of one optimiser step and is dropped with them,
so an interrupt or a resume leaves nothing behind.
"""

import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch import micro_batches
from rope_patch._batch.micro_batches import Row
from rope_patch._forward import context, savings
from rope_patch._forward.context import BOTH_SAVINGS, DROPPED_PADDING, SHARED_PREFIXES
from rope_patch._integrations.trl import known_trainers
from rope_patch._integrations.trl.savings import unsloths_grpo_trainer
from rope_patch._models import backbones, distributed
from rope_patch._patching import Function, Ledger, require
from rope_patch._reporting import optimisations

_NAME, _SCORE = "grouped_completions", "_get_per_token_logps_and_entropies"


@dataclass
class _Plan:
    """New micro-batches for some of TRL's, which all belong to one optimiser step."""

    originals: list[dict[str, Any]]
    groups: list[list[Row]]
    # The scores of each row, by its place in TRL's micro-batches. The logged metrics are recomputed from them.
    scores: dict[tuple[int, int], list[Tensor | None]] = field(default_factory=dict)


class _StepBatch(list[Any]):
    """One of the dataloader's batches. `plans` is shared by all batches of the optimiser step."""

    position: int
    step_size: int
    plans: dict[int, tuple[_Plan, int] | None]


class _Regrouped(dict[str, Any]):
    plan: _Plan
    position: int


def install(name: str, module: ModuleType, ledger: Ledger) -> None:
    trainer = require(module, name)
    _install(trainer, ledger)
    ledger.wrap(trainer, "_compute_loss", _logging_as_unpatched)


def install_for_unsloth(unsloth: ModuleType, ledger: Ledger) -> None:
    _install(unsloths_grpo_trainer(ledger), ledger)


def _install(trainer: Any, ledger: Ledger) -> None:
    helpers = inspect.unwrap(require(trainer, "_prepare_inputs")).__globals__
    ledger.wrap(trainer, "get_batch_samples", _marking_the_step)
    ledger.wrap(trainer, "_prepare_inputs", partial(_regrouping, helpers))


def _marking_the_step(original: Function) -> Function:
    def get_batch_samples(*args: Any, **kwargs: Any) -> Any:
        batches, *rest = original(*args, **kwargs)
        if not all(type(batch) is list for batch in batches):
            return batches, *rest
        marked, plans = list(map(_StepBatch, batches)), dict[int, Any]()
        for position, batch in enumerate(marked):
            batch.position, batch.step_size, batch.plans = position, len(marked), plans
        return marked, *rest

    return get_batch_samples


def _regrouping(helpers: dict[str, Any], original: Function) -> Function:
    def prepare_inputs(trainer: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = original(trainer, batch, *args, **kwargs)
        if not isinstance(batch, _StepBatch):
            return inputs
        if batch.position not in batch.plans:
            originals = _rest_of_the_step(trainer, inputs, batch.step_size - batch.position)
            plan = _plan(trainer, originals, helpers.get("split_pixel_values_by_grid", dict))
            for index in range(len(originals)):
                batch.plans[batch.position + index] = None if plan is None else (plan, index)
        if (planned := batch.plans[batch.position]) is None:
            return inputs
        joined = micro_batches.join(planned[0].groups[planned[1]])
        regrouped = _Regrouped(helpers.get("unsplit_pixel_values_by_grid", dict)(joined))
        regrouped.plan, regrouped.position = planned
        return regrouped

    return prepare_inputs


def _rest_of_the_step(trainer: Any, inputs: dict[str, Any], remaining: int) -> list[dict[str, Any]]:
    """This micro-batch and the next ones of its step. TRL generates anew only once it has reached the buffer's end."""
    buffer = getattr(trainer, "_buffered_inputs", None) or []
    start = next((index for index, micro_batch in enumerate(buffer) if micro_batch is inputs), None)
    return [inputs] if start is None else buffer[start : start + remaining]


def _plan(trainer: Any, originals: list[dict[str, Any]], split_pixels: Function) -> _Plan | None:
    reason, plan, before, after = known_trainers.why_rows_must_stay(trainer), None, 1.0, 1.0
    text_model = next(iter(backbones.inside(trainer.model)), trainer.model)
    if reason is None and len(originals) > 1:
        with context.updated(savings=BOTH_SAVINGS, approved=False, trainer_model=trainer.model):
            allowed = savings.allowed(text_model)
        if SHARED_PREFIXES not in allowed:
            reason = f"it only helps {SHARED_PREFIXES}, which is off."
        elif savings.why_padding_moves_positions(text_model):
            reason = "with dynamic NTK and LongRoPE, the rotary frequencies depend on each micro-batch's length."
        elif (own := micro_batches.split(list(map(split_pixels, originals)))) is None:
            reason = "TRL's micro-batches hold a value that does not have one entry for each row."
        else:
            drops = DROPPED_PADDING in allowed
            plan = _Plan(originals, micro_batches.by_prompt(own))
            before, after = (
                sum(savings.estimated_cost(text_model, *micro_batches.tokens(rows, drops)) for rows in groups)
                for groups in (own, plan.groups)
            )
    # Recomputing the metrics talks to the other ranks, so all ranks decide together.
    reasons, befores, afters = zip(*distributed.from_every_rank((reason, before, after)), strict=True)
    if reason := next(filter(None, reasons), None):
        optimisations.record_off(_NAME, reason)
        return None
    pays = sum(afters) <= (1 - savings.WORTH_SAVING) * sum(befores)
    optimisations.record_saving(_NAME, given=sum(befores), computed=sum(afters if pays else befores))
    return plan if pays else None


def _logging_as_unpatched(compute_loss: Function) -> Function:
    """Logged metrics are recomputed over TRL's original micro-batches, so they match an unpatched run."""

    def loss_with(score: Function, trainer: Any, model: Any, inputs: dict[str, Any], logged: bool) -> Any:
        swap = Ledger()
        swap.replace(trainer, _SCORE, score)
        if not logged:
            swap.replace(trainer, "_metrics", defaultdict(lambda: defaultdict(list)))
        try:
            return compute_loss(trainer, model, inputs)
        finally:
            swap.undo()

    def loss(trainer: Any, model: Any, inputs: dict[str, Any]) -> Any:
        if not isinstance(inputs, _Regrouped):
            return compute_loss(trainer, model, inputs)
        plan, score = inputs.plan, getattr(trainer, _SCORE)

        def remember(*args: Any, **kwargs: Any) -> Any:
            scores = score(*args, **kwargs)
            for index, row in enumerate(plan.groups[inputs.position]):
                plan.scores[row.place] = [None if part is None else part[index].detach() for part in scores]
            return scores

        result = loss_with(remember, trainer, model, inputs, logged=False)
        for number, original in enumerate(plan.originals if inputs.position == len(plan.groups) - 1 else ()):
            rows, width = original["completion_ids"].shape
            parts = zip(*(plan.scores[number, index] for index in range(rows)), strict=True)
            scores = [None if part[0] is None else torch.stack([row[:width] for row in part]) for part in parts]
            with torch.no_grad():
                loss_with(lambda *_, scores=scores, **__: scores, trainer, model, original, logged=True)
        return result

    return loss
