"""Gives the reference model the policy's RoPE scaling. TRL loads it from the checkpoint, which may lack the scaling."""

import contextlib
import copy
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from rope_patch._integrations.trl import vllm
from rope_patch._integrations.trl.models import checkpoint_of, unsaved_yarn
from rope_patch._patching import Function, Ledger, argument_binder, require
from rope_patch._reporting import notices
from rope_patch._rotary import length, settings


def install(module: ModuleType, ledger: Ledger) -> None:
    """Hook `Trainer` itself, to reach every trainer and any scaling that was set after the trainer was built."""
    for method in ("train", "evaluate"):
        ledger.around(require(module, "Trainer"), method, _align_before)


def install_trainer(name: str, module: ModuleType, ledger: Ledger) -> None:
    trainer = require(module, name)
    ledger.around(trainer, "__init__", _align_once_built)
    if "_precompute_ref_logps" in vars(trainer):
        ledger.wrap(trainer, "_precompute_ref_logps", _precomputing_with_the_scaling)


def install_adapters(module: ModuleType, ledger: Ledger) -> None:
    ledger.around(require(module, "PeftModel"), "save_pretrained", _say_how_to_load)


@contextlib.contextmanager
def _align_before(trainer: Any, arguments: dict[str, Any]) -> Iterator[None]:
    _align_reference(trainer)
    vllm.check(trainer)
    yield


@contextlib.contextmanager
def _align_once_built(trainer: Any, arguments: dict[str, Any]) -> Iterator[None]:
    with vllm.building(trainer):
        yield
    _align_reference(trainer)
    vllm.check(trainer)


def _precomputing_with_the_scaling(original: Function) -> Function:
    bind = argument_binder(original, "dataset")

    def precompute(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        from datasets.fingerprint import Hasher

        _align_reference(trainer)
        arguments = bind(args, kwargs)
        # TRL caches these log-probs under hashes of the dataset and the weights, and a scaling changes neither.
        if hasattr(arguments["dataset"], "_fingerprint") and (yarn := unsaved_yarn(trainer.model)):
            dataset = arguments["dataset"] = copy.copy(arguments["dataset"])
            dataset._fingerprint = Hasher.hash((dataset._fingerprint, str(yarn)))
        return original(trainer, **arguments)

    return precompute


def _align_reference(trainer: Any) -> None:
    if not isinstance(reference := getattr(trainer, "ref_model", None), torch.nn.Module):
        return
    for policy, other in zip(length.text_models(trainer.model), length.text_models(reference), strict=False):
        wanted, found = settings.read_scaling(policy.config), settings.read_scaling(other.config)
        if wanted.kind != "yarn" or wanted.parameters == found.parameters:
            continue
        same = type(policy) is type(other) and checkpoint_of(trainer.model) == checkpoint_of(reference)
        # DeepSeek's layers take their softmax scale from the factor when they are built.
        if same and not wanted.parameters.get("mscale_all_dim"):
            settings.write_scaling(other.config, wanted)
            if hasattr(other.rotary_emb, "config"):  # Unsloth's has none, and reads the model's config
                length.rebuild(other.rotary_emb, other.config)
            message = f"the reference model was loaded without the policy's scaling, {wanted}, so it was added."
            notices.repaired("reference_scaling", message)
        else:
            notices.say_once(
                "other_reference",
                f"the policy's scaling is {wanted} and the reference model's is {found}, so equal weights would not "
                "give a KL of 0. If that is not intended, load the reference model with the policy's config.",
            )


@contextlib.contextmanager
def _say_how_to_load(model: Any, arguments: dict[str, Any]) -> Iterator[None]:
    if yarn := unsaved_yarn(model):
        notices.say_once(
            "adapter_scaling",
            f"an adapter is saved without its base model's scaling, {yarn}. After loading both, call "
            f'rope_patch.apply(model, max_seq_length={yarn.covered_length}, scaling="yarn"). Or save model.config '
            "to a folder of its own now, and pass it to the base model's from_pretrained as config=.",
        )
    yield
