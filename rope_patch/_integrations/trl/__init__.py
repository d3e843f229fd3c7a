"""The table of patches to TRL's trainers: images and videos, token savings, and consistent RoPE scaling."""

from collections.abc import Collection, Iterator
from functools import partial
from types import ModuleType

from rope_patch._integrations.trl import (
    audio,
    collators,
    conversations,
    grpo,
    ignored,
    precision,
    regrouping,
    savings,
    scaling,
    vllm,
)
from rope_patch._integrations.trl.models import replaced_by_unsloth
from rope_patch._models import Family, third_party, with_vision
from rope_patch._patching import Ledger, Patch, require

_MODULES = {name: f"trl.trainer.{name.lower()}_trainer" for name in ("GRPO", "RLOO", "SFT", "DPO", "KTO", "Reward")}
_EXPERIMENTAL_KTO = "trl.experimental.kto.kto_trainer"
_ONLINE_DPO = ("trl.trainer.online_dpo_trainer", "trl.experimental.online_dpo.online_dpo_trainer")
_ON_POLICY_DISTILLATION = (
    ("GKD", "trl.trainer.gkd_trainer"),
    ("GKD", "trl.experimental.gkd.gkd_trainer"),
    ("GOLD", "trl.experimental.gold.gold_trainer"),
)


def patches(families: Collection[Family]) -> Iterator[Patch]:
    vision = partial(Patch, "trl_vision", serves=with_vision(families))
    for name in ("GRPO", "RLOO"):
        trainer = f"{name}Trainer"
        yield vision(_MODULES[name], partial(grpo.install, trainer), superseded=partial(replaced_by_unsloth, trainer))
    for name in ("SFT", "DPO", "KTO"):
        yield vision(_MODULES[name], partial(collators.install, f"{name}Trainer"))
    for name in ("SFT", "GRPO", "RLOO"):
        yield Patch("trl_audio", _MODULES[name], partial(audio.install, f"{name}Trainer"))
    yield vision(_EXPERIMENTAL_KTO, partial(collators.install, "KTOTrainer"))
    yield vision(_MODULES["Reward"], ignored.install_reward)
    for module in _ONLINE_DPO:
        yield vision(module, ignored.install_online_dpo)
    for name, module in _ON_POLICY_DISTILLATION:
        yield Patch("missing_media", module, partial(ignored.install_distillation, f"{name}Trainer"))

    yield from savings.patches()
    yield Patch("grouped_turns", _MODULES["SFT"], conversations.install)
    for name in ("GRPO", "RLOO"):
        install = partial(regrouping.install, f"{name}Trainer")
        yield Patch("grouped_completions", _MODULES[name], install, requires=("trainer_switches",))
        install = partial(regrouping.install_merging, f"{name}Trainer")
        yield Patch("merged_micro_batches", _MODULES[name], install, requires=("grouped_completions",))
    yield Patch("packing", "trl.trainer.async_grpo_trainer", _leave_tree_attention_alone)
    yield Patch("generation_guards", "transformers.trainer", precision.install)

    yield Patch("trainer_scaling", "transformers.trainer", scaling.install)
    yield Patch("trainer_scaling", "peft.peft_model", scaling.install_adapters)
    yield Patch("trainer_scaling", "vllm.entrypoints.llm", vllm.install)
    yield Patch("trainer_scaling", "trl.generation.vllm_generation", vllm.install_for_any_trainer)
    with_reference = [(name, _MODULES[name]) for name in ("GRPO", "RLOO", "DPO", "KTO")] + [("KTO", _EXPERIMENTAL_KTO)]
    for name, module in (*with_reference, *(("OnlineDPO", module) for module in _ONLINE_DPO)):
        yield Patch("trainer_scaling", module, partial(scaling.install_trainer, f"{name}Trainer"))


def _leave_tree_attention_alone(module: ModuleType, ledger: Ledger) -> None:
    """AsyncGRPOTrainer packs prefix trees into a row, and its own attention function keeps their branches apart."""
    name = require(module, "TREE_ATTENTION")
    third_party.leave_packing_to(lambda model, _: model.config._attn_implementation == name, ledger)
