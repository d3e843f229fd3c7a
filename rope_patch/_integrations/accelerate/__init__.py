"""Patches that concern accelerate."""

from collections.abc import Collection, Iterator
from functools import partial

from rope_patch._integrations.accelerate import context_parallel, device_map
from rope_patch._models import Family
from rope_patch._patching import Patch


def patches(families: Collection[Family]) -> Iterator[Patch]:
    yield Patch("packing", "accelerate.accelerator", context_parallel.install)
    yield Patch("sequence_parallel", "transformers.trainer", context_parallel.install_for_trainers)
    for family in families:
        yield Patch("device_map_hooks", family.module, partial(device_map.install, family), family.name)
