"""Unsloth's GRPOTrainer, which is a rewritten copy of TRL's source and so inherits none of the patches to it."""

import contextlib
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from rope_patch import _hints, _notices
from rope_patch._batch.media import IMAGE, take
from rope_patch._integrations.trl import grpo
from rope_patch._patching import Ledger, NotNeeded, parameter_names
from rope_patch._patching.ledger import Function

TRL_MODULE = "trl.trainer.grpo_trainer"


def replaces_trls(module: ModuleType | None) -> str | None:
    name = getattr(getattr(module, "GRPOTrainer", None), "__name__", "")
    return "Unsloth has its own copy of this trainer" if name.startswith("Unsloth") else None


def install(unsloth: ModuleType, ledger: Ledger) -> None:
    module = sys.modules.get(TRL_MODULE)
    if module is None or not replaces_trls(module):
        raise NotNeeded("Unsloth has not replaced TRL's GRPOTrainer")
    trainer = module.GRPOTrainer
    if "pixel_values" not in (source := inspect.getsource(trainer.compute_loss)):
        raise NotNeeded("this release's GRPOTrainer takes no images")
    # Changes nothing, but lets the engine see when a later load has generated the trainer anew.
    ledger.replace(module, "GRPOTrainer", trainer)
    if "num_images" not in source:
        ledger.wrap(trainer, "_get_per_token_logps_and_entropies", _score_with_each_rows_images)
        ledger.wrap(trainer, "compute_loss", _loss_with_each_rows_images)
    ledger.wrap(trainer, "_generate_and_score_completions", grpo.accept_rows_without_images)
    ledger.wrap(trainer, "_get_per_token_logps_and_entropies", grpo.score_completions_as_text)
    ledger.wrap(trainer, "compute_loss", _loss_on_completions_as_text)
    ledger.note("put back on Unsloth's GRPOTrainer")


def _loss_on_completions_as_text(compute_loss: Function) -> Function:
    """Unsloth's loss calls the model itself, not through the method that scores the other passes."""
    parameter_names(compute_loss, "model", "inputs")

    def loss(self: Any, model: Any, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        with _hints.given(prompt_columns=inputs["prompt_ids"].shape[1]):
            return compute_loss(self, model, inputs, *args, **kwargs)

    return loss


def _loss_with_each_rows_images(compute_loss: Function) -> Function:
    def loss(self: Any, model: Any, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        with _dealing_images(self.accelerator.unwrap_model(self.model), inputs):
            return compute_loss(self, model, inputs, *args, **kwargs)

    return loss


def _score_with_each_rows_images(score: Function) -> Function:
    def scores(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with _dealing_images(self.accelerator.unwrap_model(model), kwargs):
            return score(self, model, *args, **kwargs)

    return scores


@contextlib.contextmanager
def _dealing_images(model: Any, batch: Mapping[str, Any]) -> Iterator[None]:
    """Unsloth runs the rows in chunks, in order, and gives a chunk one image for each row. Give it the rows' own."""
    counts, grids = batch.get("num_images") or (), batch.get(IMAGE.grids)
    if grids is None or all(count == 1 for count in counts):
        yield
        return
    starts, host_grids, row = [0, *itertools.accumulate(counts)], grids.cpu().numpy(), 0

    def deal(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        nonlocal row
        first, row = row, row + len(kwargs["input_ids"])
        own = range(starts[first], starts[row])
        if own != range(min(first, len(grids)), min(row, len(grids))):
            message = "Unsloth's GRPO trainer assumes one image in every row. Each row now gets its own."
            _notices.repaired("images_per_row", message)
        return args, {**kwargs, **take(batch, IMAGE, host_grids, own)[0]}

    with model.register_forward_pre_hook(deal, with_kwargs=True):
        yield
