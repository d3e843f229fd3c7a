"""Compares a loss and its gradients with those of a reference run, and leaves every weight's `grad` as it was."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rope_patch._batch.arguments import IGNORED_LABEL, Arguments, tokens_of
from rope_patch._batch.split import split_batch
from rope_patch._check import isolation, rounding, scoring
from rope_patch._check.result import Unchecked, describe_error
from rope_patch._errors import RopePatchError
from rope_patch._forward import context
from rope_patch._reporting import notices

_MOST_TOKENS, _MOST_WEIGHTS = 2048, 2**26
# A value may be off by this many times its noise, plus a share of its norm. In a MoE, a change of expert moves more.
_ALLOWANCE, _SHARE, _SHARE_WITH_EXPERTS = 5.0, 1e-3, 0.05
# Gradients that differ by more than this share are not said to agree, however noisy they are.
_MOST_ERROR = 0.5
_LOSS_ARGUMENTS = ("labels", "shift_labels", "output_router_logits", "router_aux_loss_coef")

Weights = dict[str, Tensor]


class Outputs(NamedTuple):
    """What one run gave, in fp32 on the host."""

    loss: Tensor
    gradients: list[Tensor]
    # A summary of what the trainer would pass to `compute_metrics`.
    predictions: Tensor = torch.zeros(0, device="cpu")

    def distances(self, other: "Outputs") -> Tensor:
        return Outputs(
            self.loss - other.loss,
            [ours - theirs for ours, theirs in zip(self.gradients, other.gradients, strict=True)],
            self.predictions - other.predictions,
        ).norms()

    def norms(self) -> Tensor:
        return torch.stack([value.norm() for value in (self.loss, self.predictions, *self.gradients)])


# Where each output is in `Outputs.norms`.
_LOSS, _PREDICTIONS, _GRADIENTS = 0, 1, slice(2, None)


def smallest_weights(model: Any) -> Weights:
    """Small trained weights, such as norms and adapters, are in every layer, and their gradients take little memory."""
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    trained.sort(key=lambda pair: pair[1].numel())
    totals = accumulate(weight.numel() for _, weight in trained)
    return dict(pair for pair, total in zip(trained, totals, strict=True) if total <= _MOST_WEIGHTS)


def differentiate(loss: Tensor, weights: Weights) -> Outputs:
    gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True, materialize_grads=True)
    return Outputs(loss.detach().float().cpu(), [gradient.detach().float().cpu() for gradient in gradients])


def compare(
    run: Callable[[Weights], Outputs],
    reference: Callable[[], AbstractContextManager[None]],
    model: Any,
    weights: Weights,
    length: int,
    on_any_rank: Callable[[bool], bool] = bool,
) -> tuple[float, str | None]:
    """The gradients' relative error, and a clause on what differs by more than rounding explains, if anything does.

    Args:
        run: Called as patched, inside `reference`, and twice more inside it if the noise must be measured.
        length: The length of the rows.
        on_any_rank: Keeps the number of calls equal on all ranks, for a `run` that needs them all.
    """
    with reference():
        expected = run(weights)
    try:
        with notices.withheld():
            found = run(weights)
    except (torch.cuda.OutOfMemoryError, Unchecked):
        raise
    except Exception as error:
        return 0.0, f"the loss or its backward pass fails with {describe_error(error)}"
    sizes, errors, has_experts = expected.norms(), found.distances(expected), rounding.has_experts(model)
    total = sizes[_GRADIENTS].norm().clamp(min=1e-30)
    overall = float(errors[_GRADIENTS].norm() / total)
    # A value near zero is all rounding error: a gradient that cancels out, or GRPO's loss, which sums advantages.
    sizes[_LOSS].clamp_(min=1.0)
    sizes[_GRADIENTS].clamp_(min=total if has_experts else 0.1 * sizes[_GRADIENTS].mean())
    allowed = sizes * (_SHARE_WITH_EXPERTS if has_experts else _SHARE)
    if on_any_rank(not (errors <= allowed).all()):
        noise = torch.zeros_like(sizes)
        for sign in (1, -1):
            with reference(), rounding.perturbed(model, 0, sign, length):
                noise = noise.maximum(run(weights).distances(expected))
        # Two passes may happen to leave one value nearly unmoved, so each gets at least the overall relative noise.
        allowed += _ALLOWANCE * noise.maximum(sizes * noise[_GRADIENTS].norm() / sizes[_GRADIENTS].norm())
    is_wrong = ~(errors <= allowed)
    if not expected.norms()[_GRADIENTS].any() and not errors[_GRADIENTS].any():
        raise Unchecked("All the gradients are zero, as when every completion has the same reward.")
    if not is_wrong.any() or not (sizes + allowed).isfinite().all():
        if not overall <= _MOST_ERROR:
            raise Unchecked(f"The gradients differ by {overall:.0%}, but rounding or randomness may explain that.")
        return overall, None
    if is_wrong[_LOSS]:
        return overall, f"the loss is {float(found.loss):.4g} instead of {float(expected.loss):.4g}"
    if is_wrong[_PREDICTIONS]:
        return overall, f"the predictions for compute_metrics are off by {(errors / sizes)[_PREDICTIONS]:.1%}"
    worst = int((errors / allowed).nan_to_num(torch.inf)[_GRADIENTS].argmax())
    return overall, f"the gradient of {list(weights)[worst]} is off by {(errors / sizes)[_GRADIENTS][worst]:.1%}"


class FewRows:
    """A small part of a batch, with the model's own loss. Without labels, the loss is the targets' mean score."""

    def __init__(self, outer: Any, model: Any, arguments: Arguments, batch: Arguments, targets: Tensor) -> None:
        self._outer, self._model = outer, model
        # A trainer that takes log-probs from a fused head does not use the model's own loss.
        for_loss = () if batch.get("fused_lm_head") else _LOSS_ARGUMENTS
        whole = {**arguments, **{key: batch[key] for key in for_loss if batch.get(key) is not None}}
        whole |= {"_targets": targets, "_labels": context.current().labels}
        # Detached, or the backward pass would free a graph that the caller still needs.
        rows = _most_padded_part(
            {key: value.detach() if torch.is_tensor(value) else value for key, value in whole.items()}
        )
        self._targets, self._labels = rows.pop("_targets"), rows.pop("_labels")
        self._rows, self.length = without_labels_after_left_padding(rows), tokens_of(rows).shape[1]

    def run(self, weights: Weights) -> Outputs:
        with (
            context.updated(labels=self._labels),
            isolation.restoring_rotary_state(self._model),
            isolation.separate_backward_pass(self._outer, weights.values()),
        ):
            if "labels" in self._rows:
                loss = self._outer(**scoring.with_copied_embeddings(self._rows))["loss"]
            else:
                loss = -scoring.score(self._outer, self._model, self._rows, self._targets).mean()
            return differentiate(loss, weights)


def _most_padded_part(batch: dict[str, Any]) -> dict[str, Any]:
    """Two or more consecutive rows, or all of them if the batch cannot be split."""
    rows, length = tokens_of(batch).shape[:2]
    try:
        parts = split_batch(batch, max(min(rows // 2, rows * length // _MOST_TOKENS), 1))
    except RopePatchError:
        return batch
    return min(parts, key=lambda part: float((part["_targets"] >= 0).float().mean()) or 1.0)


def left_padding(batch: Any, shape: torch.Size) -> Tensor | None:
    """Marks the left padding, whose outputs attend to nothing and so differ from one attention kernel to another."""
    mask = batch.get("attention_mask")
    return (mask != 0).cumsum(1) == 0 if isinstance(mask, Tensor) and mask.shape == shape and mask.ndim == 2 else None


def without_labels_after_left_padding(batch: Any) -> Any:
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or (padding := left_padding(batch, labels.shape)) is None:
        return batch
    follows_padding = torch.nn.functional.pad(padding[:, :-1], (1, 0))
    return {**batch, "labels": labels.masked_fill(follows_padding.to(labels.device), IGNORED_LABEL)}
