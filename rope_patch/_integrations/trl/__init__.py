"""TRL's trainers on vision data."""

from collections.abc import Collection, Iterator

from rope_patch._integrations.trl import grpo, sft
from rope_patch._patching import Patch
from rope_patch._registry import Family, with_vision


def patches(families: Collection[Family]) -> Iterator[Patch]:
    yield Patch("trl_vision", "trl.trainer.grpo_trainer", grpo.install, serves=with_vision(families))
    yield Patch("trl_vision", "trl.trainer.sft_trainer", sft.install, serves=with_vision(families))
