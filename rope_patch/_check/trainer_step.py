"""Replays a trainer's step with and without the optimisations, and compares its own loss, gradients and predictions.

This sees what a check of the model alone cannot: a loss that the trainer computes, and rows that change micro-batches.
"""

import contextlib
import copy
import random
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rope_patch._check import gradients, isolation, ranks
from rope_patch._check.gradients import Outputs, Weights
from rope_patch._check.result import Finding, Unchecked, describe_error
from rope_patch._forward.context import BOTH_SAVINGS
from rope_patch._generation import logprob_gap
from rope_patch._models import backbones, distributed
from rope_patch._patching import Ledger
from rope_patch._reporting import optimisations

_OPTIMISATIONS = (*sorted(BOTH_SAVINGS), "grouped_completions")


def check_step(trainer: Any, batch: Any, num_items_in_batch: Any) -> tuple[Finding, bool] | None:
    """A finding and whether it shows a fault, or None if nothing is optimised.

    Every rank must call it, after its first `training_step` and with that call's arguments.
    """
    if not _on_any_rank(any(map(optimisations.is_on, _OPTIMISATIONS))):
        return None
    model = trainer.model
    try:
        if distributed.is_sharded(model):
            raise Unchecked("The weights are sharded.")
        for text_model in backbones.inside(model):
            ranks.refuse_sequence_parallelism(text_model)
        replay, weights = _Replay(trainer, batch, num_items_in_batch), gradients.smallest_weights(model)
        error, mismatch = gradients.compare(
            replay.run, isolation.unoptimised, model, weights, replay.length, _on_any_rank
        )
    except Exception as failure:
        return Finding(f"The trainer's own loss was not compared: {describe_error(failure)}"), False
    if mismatch is None:
        text = (
            f"The optimisations leave the trainer's own loss and gradients as they are (gradient error: {error:.2%})."
        )
        return Finding(text), False
    advice = f"Pass skip={list(_OPTIMISATIONS)} to turn them off, and report this."
    return Finding(f"The optimisations change the result of {type(trainer).__name__}: {mismatch}. {advice}"), True


def _on_any_rank(flag: bool) -> bool:
    return any(distributed.from_every_rank(flag))


class _Replay:
    """The first micro-batch again. For GRPO and RLOO it is the whole optimiser step, whose rows may be regrouped."""

    def __init__(self, trainer: Any, batch: Any, num_items_in_batch: Any) -> None:
        self._trainer, self._batch, self._num_items = trainer, batch, num_items_in_batch
        self._generates = hasattr(trainer, "_buffered_inputs")
        first = (trainer._buffered_inputs or [None])[0] if self._generates else batch
        keys = ("input_ids", "prompt_ids", "completion_ids") if isinstance(first, Mapping) else ()
        self.length = sum(first[key].shape[-1] for key in keys if torch.is_tensor(first.get(key)))

    def run(self, weights: Weights) -> Outputs:
        try:
            with _restoring_trainer(self._trainer):
                outputs = self._step(weights)
        except Exception:
            if all(distributed.from_every_rank(True)):
                raise
            has_failed = True
        else:
            has_failed = _on_any_rank(False)
        # All ranks stop together, or the next collective call would be unmatched.
        if has_failed:
            raise Unchecked("It failed on some ranks, which may have run out of memory.")
        return outputs

    def _step(self, weights: Weights) -> Outputs:
        trainer, total = self._trainer, None
        for inputs in map(gradients.without_labels_after_left_padding, self._micro_batches()):
            with isolation.separate_backward_pass(trainer.model, weights.values()):
                # DDP's wrapper is left out, since it would wait for these gradients.
                with trainer.compute_loss_context_manager():
                    loss = trainer.compute_loss(trainer.model, inputs, num_items_in_batch=self._num_items)
                part = gradients.differentiate(loss.mean(), weights)
            if total is not None:
                part = Outputs(part.loss + total.loss, list(map(torch.add, part.gradients, total.gradients)))
            total = part
        assert total is not None
        if trainer.compute_metrics is None or self._generates:
            return total
        return total._replace(predictions=self._predictions())

    def _micro_batches(self) -> list[Any]:
        trainer = self._trainer
        if not self._generates:
            return [trainer._prepare_inputs(copy.copy(self._batch))]
        if not (buffer := trainer._buffered_inputs):
            _refuse_to_generate()
        if not hasattr(trainer, "num_iterations"):
            return buffer[:1]
        # In a second iteration over its buffer, TRL trains on the same rollouts and generates nothing.
        with contextlib.ExitStack() as stack:
            stack.callback((ledger := Ledger()).undo)
            ledger.replace(trainer, "num_iterations", 2)
            ledger.replace(trainer, "_generate_and_score_completions", _refuse_to_generate)
            count, prepared = min(trainer.args.gradient_accumulation_steps, len(buffer)), []
            batches = (list(self._batch) for _ in range(count))
            for index, batch in enumerate(trainer.get_batch_samples(batches, count, trainer.args.device)[0]):
                trainer._step = len(buffer) + index
                prepared.append(trainer._prepare_inputs(batch))
        return prepared

    def _predictions(self) -> Tensor:
        """What `compute_metrics` would get for this batch. Logits are large, so only each token's norm is kept."""
        predictions = self._trainer.prediction_step(self._trainer.model, copy.copy(self._batch), False)[1]
        parts = [torch.zeros(0, device="cpu")]
        for tensor in filter(torch.is_tensor, tree_leaves(predictions)):
            if tensor.ndim > 2:
                tensor = torch.stack([row.float().norm(dim=-1) for row in tensor])
            if (padding := gradients.left_padding(self._batch, tensor.shape)) is not None:
                tensor = tensor.masked_fill(padding.to(tensor.device), 0)
            parts.append(tensor.float().flatten().cpu())
        return torch.cat(parts)


def _refuse_to_generate(*_: Any, **__: Any) -> NoReturn:
    raise Unchecked("This trainer would have to generate new rollouts for that.")


@contextlib.contextmanager
def _restoring_trainer(trainer: Any) -> Iterator[None]:
    """Undo what a loss does besides returning a number: it logs metrics, counts tokens and may draw random numbers."""
    model, gap = trainer.model, logprob_gap.running_for(trainer.model)
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(isolation.leaving_no_trace(model))
        stack.enter_context(isolation.restoring_rotary_state(model))
        for owner in (trainer, trainer.accelerator) if gap is None else (trainer, trainer.accelerator, gap):
            stack.callback(setattr, owner, "__dict__", vars(owner))
            owner.__dict__ = dict(vars(owner))
        vars(trainer).update({name: _copied(value) for name, value in vars(trainer).items() if "dataset" not in name})
        trainer.log = lambda *_, **__: None
        # Metrics are not gathered, so that a rank that runs out of memory leaves no other waiting.
        for name in ("gather", "gather_for_metrics", "reduce", "pad_across_processes"):
            setattr(trainer.accelerator, name, lambda tensor, *_, **__: tensor)
        # TRL reads the mode from the outermost module, for which `leaving_no_trace` may have cleared the flag.
        model.training = True
        yield


def _copied(value: Any, depth: int = 3) -> Any:
    """A copy that is deep enough for TRL's `_metrics` and `_buffered_inputs`. Large tensors are shared."""
    if isinstance(value, Tensor):
        return value.clone() if value.ndim <= 1 and not value.requires_grad else value
    if not depth or not isinstance(value, dict | list | deque | set):
        return value
    duplicate: Any = copy.copy(value)
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            duplicate[key] = _copied(item, depth - 1)
    return duplicate
