"""Keeps a prompt's completions in one micro-batch, which TRL's shuffle would scatter.

Rows move only among micro-batches that always belong to one optimiser step. The logged means depend on the cut, so
they are taken again from the rows' scores, under TRL's own cut.
"""

import inspect
import sys
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.nn import functional

from rope_patch._forward.once import SHARING
from rope_patch._integrations.sharing.switches import unsloths_grpo_trainer
from rope_patch._models import backbones
from rope_patch._patching import Ledger, NotNeeded, origin, require
from rope_patch._patching.engine import engine
from rope_patch._patching.ledger import Function

_ORIGIN = "rope_patch_row"
_SCORE = "_get_per_token_logps_and_entropies"
# Each of these is a sum over rows, divided by something that does not depend on the cut.
_SUMS_OVER_ROWS = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


@dataclass
class _Cuts:
    """One trainer's generation batch, as TRL cut it and as it is run."""

    global_step: int = -1
    # How many micro-batches of the present optimiser step have been fetched.
    fetched: int = 0
    trls: list[dict[str, Any]] = field(default_factory=list)
    # For each micro-batch that is run: its rows' places in TRL's order, and the micro-batches of its step.
    rows: list[list[int]] = field(default_factory=list)
    steps: list[list[int]] = field(default_factory=list)
    scores: dict[int, Any] = field(default_factory=dict)


_cuts: "weakref.WeakKeyDictionary[Any, _Cuts]" = weakref.WeakKeyDictionary()
_preparing = threading.local()


def install(name: str, module: ModuleType, ledger: Ledger) -> None:
    trainer = require(module, name)
    _install(trainer, module, ledger)
    ledger.wrap(trainer, "_compute_loss", _logging_by_trls_cut)


def install_for_unsloth(unsloth: ModuleType, ledger: Ledger) -> None:
    trainer = unsloths_grpo_trainer(ledger)
    module = sys.modules.get(inspect.unwrap(trainer._prepare_inputs).__globals__["__name__"])
    if module is None or "shuffle_sequence_dict" not in inspect.unwrap(trainer._prepare_inputs).__code__.co_names:
        raise NotNeeded("this release does not shuffle a generation batch")
    _install(trainer, module, ledger)


def _install(trainer: Any, module: ModuleType, ledger: Ledger) -> None:
    ledger.wrap(module, "shuffle_sequence_dict", _numbering_rows)
    ledger.wrap(module, "split_tensor_dict", _cutting_by_prompt)
    ledger.wrap(trainer, "_prepare_inputs", partial(_preparing_inputs, ledger))


def _preparing_inputs(ledger: Ledger, original: Function) -> Function:
    def prepare(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not trainer.model.training:
            return original(trainer, *args, **kwargs)
        if reason := _obstacle(trainer):
            ledger.note(f"TRL's own micro-batches are kept {reason}")
            return original(trainer, *args, **kwargs)
        cuts, step = _cuts.setdefault(trainer, _Cuts()), trainer.state.global_step
        cuts.global_step, cuts.fetched = step, cuts.fetched + 1 if step == cuts.global_step else 1
        _preparing.trainer = trainer
        try:
            return original(trainer, *args, **kwargs)
        finally:
            _preparing.trainer = None

    return prepare


def _obstacle(trainer: Any) -> str | None:
    if (loss := getattr(trainer, "loss_type", "grpo")) not in _SUMS_OVER_ROWS:
        return f"for the loss {loss!r}, whose gradient may depend on them"
    if getattr(trainer, "top_entropy_quantile", 1) < 1 or getattr(trainer, "_entropy_bonus_enabled", False):
        return "with an entropy quantile or bonus, which is taken within each"
    if getattr(trainer, "aux_loss_enabled", False) or getattr(trainer, "use_liger_loss", False):
        return "for a balancing loss or Liger's, which is normalised within each"
    if not origin(type(trainer).compute_loss).startswith(("trl.", "Unsloth")) or not origin(
        type(trainer)._compute_loss
    ).startswith(("trl.", "Unsloth")):
        return "for a loss of your own"
    if trainer not in _cuts and not any(
        (SHARING, origin(type(each).forward)) in engine.active for each in backbones.inside(trainer.model)
    ):
        return "for a model that does not share prefixes"
    return None


def _numbering_rows(shuffle: Function) -> Function:
    def numbered(batch: dict[str, Any]) -> Any:
        if getattr(_preparing, "trainer", None) is not None:
            batch = {**batch, _ORIGIN: torch.arange(len(batch["prompt_ids"]), device="cpu")}
        return shuffle(batch)

    return numbered


def _cutting_by_prompt(split: Function) -> Function:
    def cut(batch: dict[str, Any], count: int) -> Any:
        if _ORIGIN not in batch:
            return split(batch, count)
        batch, trainer = dict(batch), _preparing.trainer
        origins, cuts = batch.pop(_ORIGIN).tolist(), _cuts[trainer]
        size, steps = len(origins) // count, defaultdict(list)
        for part in range(count):
            uses = range(cuts.fetched - 1 + part, cuts.fetched - 1 + count * trainer.num_iterations, count)
            steps[tuple(use // trainer.args.gradient_accumulation_steps for use in uses)].append(part)
        cuts.steps, cuts.scores = [parts for parts in steps.values() for _ in parts], {}
        # Before the shuffle, a prompt's completions were neighbours.
        order = [
            row
            for parts in steps.values()
            for row in sorted(
                range(parts[0] * size, (parts[-1] + 1) * size), key=lambda row: origins[row] if parts[1:] else row
            )
        ]
        cuts.rows = [order[part * size : (part + 1) * size] for part in range(count)]
        cuts.trls = split({name: value for name, value in batch.items() if "pixel" not in name}, count)
        return split({name: _reordered(value, order) for name, value in batch.items()}, count)

    return cut


def _reordered(value: Any, order: list[int]) -> Any:
    if isinstance(value, torch.Tensor):
        return value[order] if value.ndim else value
    return None if value is None else [value[row] for row in order]


def _logging_by_trls_cut(compute_loss: Function) -> Function:
    def loss(trainer: Any, model: Any, inputs: dict[str, Any]) -> Any:
        cuts = _cuts.get(trainer)
        part = next((index for index, each in enumerate(trainer._buffered_inputs or ()) if each is inputs), None)
        if cuts is None or part is None or len(cuts.steps) <= part or len(step := cuts.steps[part]) == 1:
            return compute_loss(trainer, model, inputs)
        score, metrics = getattr(trainer, _SCORE), trainer._metrics["train"]
        logged = {name: len(values) for name, values in metrics.items()}

        def remember(*args: Any, **kwargs: Any) -> Any:
            scores = score(*args, **kwargs)
            cuts.scores[part] = [each.detach() if each is not None and each.ndim == 2 else each for each in scores]
            return scores

        result = _with_scores(remember, compute_loss, trainer, model, inputs)
        for name in list(metrics):
            del metrics[name][logged.get(name, 0) :]
        if part == step[-1]:
            _log_again(compute_loss, trainer, model, cuts, step)
        return result

    return loss


@torch.no_grad()
def _log_again(compute_loss: Function, trainer: Any, model: Any, cuts: _Cuts, step: list[int]) -> None:
    width = cuts.trls[0]["completion_ids"].shape[1]
    order = torch.tensor([row for part in step for row in cuts.rows[part]], device="cpu").argsort()

    def by_trls_cut(parts: tuple[Any, ...]) -> Any:
        if parts[0] is None or parts[0].ndim != 2:
            return parts
        return torch.cat([functional.pad(each, (0, width - each.shape[1])) for each in parts])[order].chunk(len(step))

    scores = zip(*map(by_trls_cut, zip(*(cuts.scores.pop(part) for part in step), strict=True)), strict=True)
    for part, own in zip(step, scores, strict=True):
        _with_scores(lambda *_, own=own, **__: own, compute_loss, trainer, model, cuts.trls[part])


def _with_scores(score: Function, compute_loss: Function, trainer: Any, *arguments: Any) -> Any:
    swap = Ledger()
    swap.replace(trainer, _SCORE, score)
    try:
        return compute_loss(trainer, *arguments)
    finally:
        swap.undo()
