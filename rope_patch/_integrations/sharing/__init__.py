"""Where trainers switch on shared prefixes and dropped padding. The work itself is done at the model's entry."""

from collections.abc import Collection, Iterator
from functools import partial

from rope_patch._integrations.sharing import grouping, switches
from rope_patch._models import Family
from rope_patch._patching import Patch


def patches(families: Collection[Family]) -> Iterator[Patch]:
    yield Patch("trainer_switches", "transformers.trainer", partial(switches.install_for_labels, "Trainer"))
    yield Patch("trainer_switches", "trl.trainer.sft_trainer", partial(switches.install_for_labels, "SFTTrainer"))
    for name in ("GRPO", "RLOO", "DPO", "KTO"):
        module, trainer = f"trl.trainer.{name.lower()}_trainer", f"{name}Trainer"
        yield Patch("trainer_switches", module, partial(switches.install_for_pairs_and_groups, trainer))
        if name in ("GRPO", "RLOO"):
            yield Patch(
                "grouped_completions", module, partial(grouping.install, trainer), requires=("trainer_switches",)
            )
    yield Patch("trainer_switches", "unsloth", switches.install_for_unsloth)
    yield Patch("grouped_completions", "unsloth", grouping.install_for_unsloth, requires=("trainer_switches",))
