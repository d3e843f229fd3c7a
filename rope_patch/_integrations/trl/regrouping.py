"""Runs an optimiser step of GRPO or RLOO by its plan, with rows regrouped by prompt and micro-batches merged.

TRL's own buffer is never changed. The plan is attached to the batches of one optimiser step and is dropped with them,
so an interrupt or a resume leaves nothing behind.
"""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch import micro_batches
from rope_patch._batch.arguments import Arguments
from rope_patch._batch.micro_batches import Row, rows_of
from rope_patch._integrations.trl.savings import unsloths_grpo_trainer
from rope_patch._integrations.trl.step_plan import SCORE, Plan, plan_step, rows_per_scoring_pass
from rope_patch._patching import Function, Ledger, argument_binder, require


class _StepBatch(list[Any]):
    """One of the dataloader's batches. `plans` is shared by all batches of the optimiser step."""

    position: int
    step_size: int
    plans: dict[int, tuple[Plan, int] | None]


class _Planned(dict[str, Any]):
    """The rows of one pass. Without any groups, it only fills the place of a micro-batch that was merged."""

    plan: Plan
    groups: range


def install(name: str, module: ModuleType, ledger: Ledger) -> None:
    trainer = require(module, name)
    _install(trainer, ledger)
    ledger.wrap(trainer, "_compute_loss", _loss_by_the_plan)


def install_merging(name: str, module: ModuleType, ledger: Ledger) -> None:
    ledger.around(require(module, name), "_generate_and_score_completions", _scoring_in_larger_passes)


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
            plan = plan_step(trainer, originals, helpers.get("split_pixel_values_by_grid", dict))
            for index in range(len(originals)):
                batch.plans[batch.position + index] = None if plan is None else (plan, index)
        if (planned := batch.plans[batch.position]) is None:
            return inputs
        plan, groups = planned[0], planned[0].pass_at(planned[1])
        if groups:
            inputs = helpers.get("unsplit_pixel_values_by_grid", dict)(micro_batches.join(rows_of(plan.groups, groups)))
        inputs = _Planned(inputs)
        inputs.plan, inputs.groups = plan, groups
        return inputs

    return prepare_inputs


def _rest_of_the_step(trainer: Any, inputs: dict[str, Any], remaining: int) -> list[dict[str, Any]]:
    """This micro-batch and the next ones of its step. TRL generates anew only once it has reached the buffer's end."""
    buffer = getattr(trainer, "_buffered_inputs", None) or []
    start = next((index for index, micro_batch in enumerate(buffer) if micro_batch is inputs), None)
    return [inputs] if start is None else buffer[start : start + remaining]


def _loss_by_the_plan(compute_loss: Function) -> Function:
    def loss(trainer: Any, model: Any, inputs: dict[str, Any]) -> Any:
        if not isinstance(inputs, _Planned):
            return compute_loss(trainer, model, inputs)
        plan, groups = inputs.plan, inputs.groups
        if not groups:
            return torch.zeros((), device=inputs["prompt_ids"].device, requires_grad=True)
        score, scores = getattr(trainer, SCORE), dict[tuple[int, int], list[Any]]()

        def remember(*args: Any, **kwargs: Any) -> Any:
            found = score(*args, **kwargs)
            by_row = [None if part is None else part.unbind() for part in found]
            for index, row in enumerate(rows_of(plan.groups, groups)):
                scores[row.place] = [part and part[index] for part in by_row]
            return found

        def loss_of(rows: Sequence[Row], batch: dict[str, Any], known: dict[Any, list[Any]], logs: bool) -> Any:
            parts, width = zip(*(known[row.place] for row in rows), strict=True), batch["completion_ids"].shape[1]
            found = [None if part[0] is None else torch.stack([row[:width] for row in part]) for part in parts]
            with _scoring_with(trainer, lambda *_, **__: found, logs):
                return compute_loss(trainer, model, batch)

        # One call runs the model on the whole pass. TRL's loss is normalised for one micro-batch, so it is taken again.
        with _scoring_with(trainer, remember, logs=False):
            total = compute_loss(trainer, model, inputs)
        if not plan.moves_rows:
            return sum(loss_of(plan.groups[index], plan.originals[index], scores, logs=True) for index in groups)
        if len(groups) > 1:
            parts = (plan.groups[index] for index in groups)
            total = sum(loss_of(rows, micro_batches.join(rows, pixels=False), scores, logs=False) for rows in parts)
        plan.scores.update({place: [_detached(part) for part in row] for place, row in scores.items()})
        # Logged metrics are recomputed over TRL's original micro-batches, so they match an unpatched run.
        for rows in micro_batches.in_original_order(plan.groups) if groups.stop == len(plan.groups) else ():
            with torch.no_grad():
                loss_of(rows, plan.originals[rows[0].place[0]], plan.scores, logs=True)
        return total

    return loss


def _detached(scores: Tensor | None) -> Tensor | None:
    return None if scores is None else scores.detach()


@contextlib.contextmanager
def _scoring_with(trainer: Any, score: Function, logs: bool = True) -> Iterator[None]:
    swap = Ledger()
    swap.replace(trainer, SCORE, score)
    if not logs:
        swap.replace(trainer, "_metrics", defaultdict(lambda: defaultdict(list)))
    try:
        yield
    finally:
        swap.undo()


def _scoring_in_larger_passes(trainer: Any, _: Arguments) -> contextlib.AbstractContextManager[None]:
    """TRL scores a generation batch with the old policy and the reference model, one micro-batch at a time."""
    score, bind = getattr(trainer, SCORE), argument_binder(getattr(type(trainer), SCORE))

    @wraps(score)
    def merged(*args: Any, **kwargs: Any) -> Any:
        given = bind(args, kwargs)
        if torch.is_grad_enabled() or not (given.get("batch_size") and given.keys() >= {"model", "logits_to_keep"}):
            return score(*args, **kwargs)
        batch, start = {}, given["input_ids"].shape[1] - given["logits_to_keep"]
        for key, tensor in (("ids", given["input_ids"]), ("mask", given["attention_mask"])):
            batch[f"prompt_{key}"], batch[f"completion_{key}"] = tensor[:, :start], tensor[:, start:]
        return score(
            **given | {"batch_size": rows_per_scoring_pass(trainer, given["model"], batch, given["batch_size"])}
        )

    return _scoring_with(trainer, merged)
