"""Compares the loss and the gradients of two ways to run a few rows, and leaves every weight's `grad` as it was."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rope_patch._batch.arguments import IGNORED_LABEL, Arguments, tokens_of
from rope_patch._batch.split import split_batch
from rope_patch._check import bound, frequencies, scoring
from rope_patch._errors import RopePatchError
from rope_patch._forward import context
from rope_patch._models import backbones
from rope_patch._patching import Ledger
from rope_patch._reporting import notices

_MOST_TOKENS, _MOST_WEIGHTS = 2048, 2**26
# A result may be off by this many times its noise, plus a share of its size. In a MoE, a tipped expert moves more.
_ALLOWANCE, _SHARE, _SHARE_WITH_EXPERTS = 5.0, 1e-3, 0.05
# Gradients that differ by more than this share do not agree, however noisy they are.
_MOST_ERROR = 0.5
_LOSS_ARGUMENTS = ("labels", "shift_labels", "output_router_logits", "router_aux_loss_coef")

Way = Callable[[], AbstractContextManager[Any]]


class Comparison:
    def __init__(self, called: Any, model: Any, arguments: Arguments, batch: Arguments, targets: Tensor) -> None:
        self.called, self.model = called, model
        # The smallest weights, such as norms and adapters, are in every layer, and their gradients take little memory.
        trained = sorted(
            ((name, weight) for name, weight in called.named_parameters() if weight.requires_grad),
            key=lambda pair: pair[1].numel(),
        )
        totals = accumulate(weight.numel() for _, weight in trained)
        self.weights = dict(pair for pair, total in zip(trained, totals, strict=True) if total <= _MOST_WEIGHTS)
        # A trainer that takes log-probs from a fused head does not use the model's own loss.
        loss = (
            {}
            if batch.get("fused_lm_head")
            else {key: batch[key] for key in _LOSS_ARGUMENTS if batch.get(key) is not None}
        )
        whole = {**arguments, **loss, "_targets": targets, "_labels": context.current().labels}
        # Detached, or the backward pass would free a graph that the caller still needs.
        self.part = _a_few_rows(
            {key: value.detach() if isinstance(value, Tensor) else value for key, value in whole.items()}
        )
        self.targets, self.labels = self.part.pop("_targets"), self.part.pop("_labels")
        _ignore_outputs_of_left_padding(self.part)

    def mismatch(self, reference: Way) -> tuple[float, str | None]:
        """The relative error of the gradients as patched, and what is off by more than rounding explains."""
        with reference():
            expected = self._run()
        try:
            with notices.withheld():
                found = self._run()
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            return 0.0, f"the loss or its backward pass fails with {type(error).__name__}: {str(error)[:200]}"
        sizes = torch.stack([value.norm() for value in expected])
        errors, has_experts = _distances(found, expected), scoring.chooses_experts(self.model)
        overall = float(errors[1:].norm() / sizes[1:].norm().clamp(min=1e-30))
        # A gradient that should be zero is all rounding, so it is measured against the others.
        sizes[1:] = sizes[1:].clamp(min=sizes[1:].norm() if has_experts else 0.1 * sizes[1:].mean())
        allowed = sizes * (_SHARE_WITH_EXPERTS if has_experts else _SHARE)
        if not (errors <= allowed).all():
            noise = torch.stack([_distances(self._rounded(reference, sign), expected) for sign in (1, -1)]).amax(0)
            allowed += _ALLOWANCE * noise.maximum(sizes * noise[1:].norm() / sizes[1:].norm().clamp(min=1e-30))
        if (errors <= allowed).all() or not (sizes + allowed).isfinite().all():
            if overall > _MOST_ERROR:
                raise FloatingPointError(f"they differ by {overall:.0%}, but rounding or randomness may explain that")
            return overall, None
        if not errors[0] <= allowed[0]:
            return overall, f"the loss is {float(found[0]):.4g} instead of {float(expected[0]):.4g}"
        worst = int((errors / allowed).nan_to_num(torch.inf)[1:].argmax())
        return (
            overall,
            f"the gradient of {list(self.weights)[worst]} is off by {errors[worst + 1] / sizes[worst + 1]:.1%}",
        )

    def _rounded(self, reference: Way, sign: int) -> list[Tensor]:
        step = bound.least_step(tokens_of(self.part).shape[1])
        with reference(), scoring.rounded_otherwise(self.model, 0, sign, step, set()):
            return self._run()

    def _run(self) -> list[Tensor]:
        """The loss, then each weight's gradient. Without labels, the loss is the mean score of the targets."""
        with (
            context.updated(labels=self.labels),
            frequencies.history_kept(self.model),
            scoring.deltas_kept(self.model),
            _with_a_backward_pass_of_its_own(self.called),
        ):
            if "labels" in self.part:
                loss = self.called(**scoring.with_own_embeddings(self.part))["loss"]
            else:
                loss = -scoring.score(self.called, self.model, self.part, self.targets).mean()
            weights = list(self.weights.values())
            with _without_hooks(weights):
                gradients = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
        return [value.detach().float().cpu() for value in (loss, *gradients)]


@contextlib.contextmanager
def _without_hooks(weights: list[Any]) -> Iterator[None]:
    """Those of `register_hook`. Autograd holds on to their dict, so it is emptied in place."""
    with contextlib.ExitStack() as stack:
        for hooks in filter(None, (weight._backward_hooks for weight in weights)):
            stack.callback(hooks.update, hooks.copy())
            hooks.clear()
        yield


def _distances(found: list[Tensor], expected: list[Tensor]) -> Tensor:
    return torch.stack([(one - other).norm() for one, other in zip(found, expected, strict=True)])


def _a_few_rows(batch: dict[str, Any]) -> dict[str, Any]:
    """Two or more consecutive rows, from the part with the most padding. All of them, if the batch cannot be split."""
    rows, length = tokens_of(batch).shape[:2]
    try:
        parts = split_batch(batch, max(min(rows // 2, rows * length // _MOST_TOKENS), 1))
    except RopePatchError:
        return batch
    return min(parts, key=lambda part: float((part["_targets"] >= 0).float().mean()) or 1.0)


def _ignore_outputs_of_left_padding(batch: dict[str, Any]) -> None:
    """Those outputs attend to nothing, and each attention kernel gives them other values."""
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if isinstance(mask, Tensor) and labels is not None and mask.shape == labels.shape:
        follows_padding = torch.nn.functional.pad((mask != 0).cumsum(1)[:, :-1] == 0, (1, 0))
        batch["labels"] = labels.masked_fill(follows_padding.to(labels.device), IGNORED_LABEL)


@contextlib.contextmanager
def _with_a_backward_pass_of_its_own(model: Any) -> Iterator[None]:
    """Reentrant checkpointing would add to each weight's `grad`, and activation offloading would count this pass."""
    ledger = Ledger()
    try:
        for module in model.modules():
            if not getattr(module, "gradient_checkpointing", False):
                continue
            if backbones.is_layer(module):
                ledger.replace(module, "_gradient_checkpointing_func", partial(checkpoint, use_reentrant=False))
                ledger.replace(module, "training", True)
            else:
                ledger.replace(module, "gradient_checkpointing", False)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            yield
    finally:
        ledger.undo()
