"""Asks for shared prefixes and dropped padding around the trainers' scoring passes, where their losses allow it."""

import contextlib
import sys
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import Any

import torch

from rope_patch._batch.arguments import Arguments
from rope_patch._forward import context
from rope_patch._forward.context import BOTH_SAVINGS, DROPPED_PADDING, SHARED_PREFIXES
from rope_patch._models import backbones
from rope_patch._models.code_origin import unknown_method
from rope_patch._patching import Ledger, NotNeeded, origin, require
from rope_patch._reporting import optimisations

# The methods that score rows, in any release of TRL.
_SCORING = (
    "_get_per_token_logps_and_entropies", "_get_last_hidden_state", "compute_ref_log_probs", "concatenated_forward",
    "compute_reference_log_probs", "_compute_kl_logps",
)  # fmt: skip
# The methods that are given per-token scores or logits, and must mask those of the padding.
_LOSSES = ("compute_loss", "_compute_loss", "compute_liger_loss", "get_batch_logps")
_GRPO = "trl.trainer.grpo_trainer"


def install_for_labels(name: str, module: ModuleType, ledger: Ledger) -> None:
    if origin((trainer := _trls_own(module, name)).compute_loss).startswith("unsloth"):
        raise NotNeeded("Unsloth has its own loss, and its own way to drop padding")
    ledger.around(trainer, "compute_loss", _loss_on_labels, "inputs", "return_outputs")


def install_for_pairs_and_groups(name: str, module: ModuleType, ledger: Ledger) -> None:
    trainer = _trls_own(module, name)
    # DPO and KTO call the model from their losses.
    wanted = (*_SCORING, "_compute_loss") if name in ("DPOTrainer", "KTOTrainer") else _SCORING
    if not (methods := [method for method in wanted if hasattr(trainer, method)]):
        raise NotNeeded(f"this release's {name} scores its rows in another way, so each is computed whole")
    for method in methods:
        ledger.around(trainer, method, _scoring)
    if hasattr(trainer, "forward"):
        reason = f"this release's {name} logs the sum of all logits, the padding's too. Upgrade TRL."
        ledger.around(trainer, "forward", partial(_scoring, padding_is_read=reason))


def install_for_unsloth(unsloth: ModuleType, ledger: Ledger) -> None:
    trainer = unsloths_grpo_trainer(ledger)
    for method in ("compute_loss", "_get_per_token_logps_and_entropies"):
        if hasattr(trainer, method):
            ledger.around(trainer, method, _scoring)


def unsloths_grpo_trainer(ledger: Ledger) -> Any:
    trainer = getattr(sys.modules.get(_GRPO), "GRPOTrainer", None)
    if not getattr(trainer, "__name__", "").startswith("Unsloth"):
        raise NotNeeded("Unsloth has not replaced TRL's GRPOTrainer")
    # This changes nothing, but lets the engine see when a later load has generated the trainer anew.
    ledger.replace(sys.modules[_GRPO], "GRPOTrainer", trainer)
    return trainer


def _trls_own(module: ModuleType, name: str) -> Any:
    if (trainer := require(module, name)).__name__ != name:
        raise NotNeeded("Unsloth has its own copy of this trainer")
    return trainer


def _scoring(trainer: Any, arguments: Arguments, padding_is_read: str | None = None) -> AbstractContextManager[None]:
    """Sharing leaves every output as it was. Dropping the padding leaves zeros there, which the loss must not read."""
    # A pairwise loss that a subclass calls through `super` returns one number, so only what runs inside it matters.
    is_per_token = hasattr(trainer, "num_generations")
    if code := unknown_method(trainer, _LOSSES if is_per_token else _LOSSES[2:]):
        padding_is_read = f"the trainer runs {code}, which may read the scores of the padding."
    if padding_is_read is not None:
        optimisations.record_off(DROPPED_PADDING, padding_is_read)
    keeps_padding = padding_is_read is not None or arguments.get("return_outputs")
    return _requesting(frozenset({SHARED_PREFIXES}) if keeps_padding else BOTH_SAVINGS, trainer, arguments)


def _loss_on_labels(trainer: Any, arguments: Arguments) -> AbstractContextManager[None]:
    inputs = arguments["inputs"]
    if arguments.get("return_outputs") or inputs.get("labels") is None:
        return contextlib.nullcontext()
    if getattr(trainer, "compute_loss_func", None) is not None or unknown_method(trainer, ["label_smoother"]):
        reason = "the trainer's compute_loss_func or label_smoother may read the logits of the padding."
        optimisations.record_off(DROPPED_PADDING, reason)
        return contextlib.nullcontext()
    # The caller may have asked for shared prefixes too, with `each_token_once`.
    return _requesting(context.current().savings | {DROPPED_PADDING}, trainer, arguments, **context.labels_in(inputs))


def _requesting(
    savings: frozenset[str], trainer: Any, arguments: Arguments, **more: Any
) -> AbstractContextManager[None]:
    model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    if not (backbones.is_model(model) and model.can_generate()):
        for name in savings:
            reason = f"{type(model).__name__} is not a language model of transformers, so its head may read any token."
            optimisations.record_off(name, reason)
        return contextlib.nullcontext()
    called = arguments["model"] if isinstance(arguments.get("model"), torch.nn.Module) else trainer.model
    return context.updated(savings=savings, approved=False, trainer_model=called, **more)
