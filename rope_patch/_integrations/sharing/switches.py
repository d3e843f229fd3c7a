"""Switches saving on around the trainers' scoring passes, and only where their losses leave the padding unread."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from rope_patch._forward import context
from rope_patch._models import backbones
from rope_patch._patching import Ledger, NotNeeded, origin, parameter_names, require
from rope_patch._patching.ledger import Function

# The methods that score rows, in any release of TRL.
_SCORING = (
    "_get_per_token_logps_and_entropies", "_get_last_hidden_state", "compute_ref_log_probs", "concatenated_forward",
    "compute_reference_log_probs", "_compute_kl_logps",
)  # fmt: skip
_GRPO = "trl.trainer.grpo_trainer"
_KNOWN_MODELS = ("transformers.", "liger_kernel.", "unsloth")


def install_for_labels(name: str, module: ModuleType, ledger: Ledger) -> None:
    if origin((trainer := _trls_own(module, name)).compute_loss).startswith("unsloth"):
        raise NotNeeded("Unsloth has its own loss, and its own way to drop padding")
    ledger.wrap(trainer, "compute_loss", partial(_dropping_padding, ledger))


def install_for_pairs_and_groups(name: str, module: ModuleType, ledger: Ledger) -> None:
    trainer = _trls_own(module, name)
    # DPO and KTO call the model from their losses.
    methods = [
        each for each in (*_SCORING, *["_compute_loss"] * (name[:3] in ("DPO", "KTO"))) if hasattr(trainer, each)
    ]
    if not methods:
        raise NotNeeded(f"this release's {name} scores its rows in another way, so each is computed whole")
    for method in methods:
        ledger.wrap(trainer, method, partial(_sharing, ledger))
    if hasattr(trainer, "forward"):
        # The first KTOTrainer logs the sum of all its logits.
        ledger.wrap(trainer, "forward", partial(_sharing, ledger, drop=False))
        ledger.note("this release logs the logits of the padding, which is therefore computed")


def install_for_unsloth(unsloth: ModuleType, ledger: Ledger) -> None:
    trainer = unsloths_grpo_trainer(ledger)
    for method in ("compute_loss", "_get_per_token_logps_and_entropies"):
        if hasattr(trainer, method):
            ledger.wrap(trainer, method, partial(_sharing, ledger))


def unsloths_grpo_trainer(ledger: Ledger) -> Any:
    trainer = getattr(sys.modules.get(_GRPO), "GRPOTrainer", None)
    if not getattr(trainer, "__name__", "").startswith("Unsloth"):
        raise NotNeeded("Unsloth has not replaced TRL's GRPOTrainer")
    # Changes nothing, but lets the engine see when a later load has generated the trainer anew.
    ledger.replace(sys.modules[_GRPO], "GRPOTrainer", trainer)
    return trainer


def _trls_own(module: ModuleType, name: str) -> Any:
    if (trainer := require(module, name)).__name__ != name:
        raise NotNeeded("Unsloth has its own copy of this trainer")
    return trainer


def _sharing(ledger: Ledger, original: Function, drop: bool = True) -> Function:
    def score(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _has_a_known_head(trainer, ledger):
            return original(trainer, *args, **kwargs)
        with context.given(share=True, drop=drop):
            return original(trainer, *args, **kwargs)

    return score


def _dropping_padding(ledger: Ledger, original: Function) -> Function:
    names = parameter_names(original, "inputs", "return_outputs")

    def compute_loss(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        inputs = arguments["inputs"]
        if arguments.get("return_outputs") or inputs.get("labels") is None or not _has_a_known_head(trainer, ledger):
            return original(trainer, *args, **kwargs)
        if getattr(trainer, "compute_loss_func", None) is not None:
            ledger.note("padding is computed for a compute_loss_func, which may read it")
            return original(trainer, *args, **kwargs)
        with context.given(drop=True, **context.labels_in(inputs)):
            return original(trainer, *args, **kwargs)

    return compute_loss


def _has_a_known_head(trainer: Any, ledger: Ledger) -> bool:
    model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    known = backbones.is_model(model) and model.can_generate() and origin(type(model).forward).startswith(_KNOWN_MODELS)
    if not known:
        ledger.note(f"not for {type(model).__name__}, whose forward may read what would be left out")
    return known
