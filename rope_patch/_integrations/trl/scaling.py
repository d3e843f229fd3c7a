"""One scaling for a whole run. A trainer loads its other models from the checkpoint, which has the old one."""

from types import ModuleType
from typing import Any

import torch

from rope_patch._integrations.trl import vllm
from rope_patch._integrations.trl.models import checkpoint_of, unsaved_yarn
from rope_patch._patching import Ledger, require
from rope_patch._patching.ledger import Function
from rope_patch._reporting import notices
from rope_patch._rotary import length, settings


def install(module: ModuleType, ledger: Ledger) -> None:
    """Reaches every trainer, also where the scaling was set after the trainer was built."""
    for method in ("train", "evaluate"):
        ledger.wrap(require(module, "Trainer"), method, _align_first)


def install_trainer(name: str, module: ModuleType, ledger: Ledger) -> None:
    trainer = require(module, name)
    ledger.wrap(trainer, "__init__", _build_aligned)
    if hasattr(trainer, "_precompute_ref_logps"):
        ledger.wrap(trainer, "_precompute_ref_logps", _precompute_aligned)


def install_adapters(module: ModuleType, ledger: Ledger) -> None:
    ledger.wrap(require(module, "PeftModel"), "save_pretrained", _say_how_to_load)


def _align_first(original: Function) -> Function:
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        _align_reference(self)
        vllm.check(self)
        return original(self, *args, **kwargs)

    return run


def _build_aligned(original: Function) -> Function:
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        with vllm.building(self):
            original(self, *args, **kwargs)
        _align_reference(self)
        vllm.check(self)

    return init


def _precompute_aligned(original: Function) -> Function:
    def precompute(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        _align_reference(self)
        # TRL caches these log-probs under a hash of the weights, which a scaling leaves as they were.
        if (weights := getattr(self, "_precompute_model_hash", None)) and (yarn := unsaved_yarn(self.model)):
            self._precompute_model_hash = f"{weights.partition(' ')[0]} {yarn}"
        return original(self, *args, **kwargs)

    return precompute


def _align_reference(trainer: Any) -> None:
    if not isinstance(reference := getattr(trainer, "ref_model", None), torch.nn.Module):
        return
    for policy, copy in zip(length.text_models(trainer.model), length.text_models(reference), strict=False):
        wanted, found = settings.read_scaling(policy.config), settings.read_scaling(copy.config)
        if wanted.kind != "yarn" or wanted.parameters == found.parameters:
            continue
        same = type(policy) is type(copy) and checkpoint_of(trainer.model) == checkpoint_of(reference)
        # DeepSeek's layers take their softmax scale from the factor when they are built.
        if same and not wanted.parameters.get("mscale_all_dim"):
            settings.write_scaling(copy.config, wanted)
            if hasattr(copy.rotary_emb, "config"):  # Unsloth's has none, and its tables follow the model's
                length.rebuild(copy.rotary_emb, copy.config)
            message = f"the reference model was loaded without the policy's scaling, {wanted}. It now has it."
            notices.repaired("reference_scaling", message)
        else:
            notices.say_once(
                "other_reference",
                f"the policy's scaling is {wanted} and the reference model's is {found}, so equal weights would not "
                "give a KL of 0. If that is not meant, load the reference model with the policy's config.",
            )


def _say_how_to_load(original: Function) -> Function:
    def save_pretrained(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if yarn := unsaved_yarn(self):
            notices.say_once(
                "adapter_scaling",
                f"an adapter is saved without its base model's scaling, {yarn}. After loading both, call "
                f'rope_patch.apply(model, max_seq_length={yarn.covered_length}, scaling="yarn"). Or save model.config '
                "to a folder of its own now, and pass it to the base model's from_pretrained as config=.",
            )
        return original(self, *args, **kwargs)

    return save_pretrained
