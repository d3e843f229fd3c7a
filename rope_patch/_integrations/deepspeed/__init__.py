"""Patches for DeepSpeed's Ulysses sequence parallelism."""

from collections.abc import Collection, Iterator

from rope_patch._forward.sequence_parallel import NAME
from rope_patch._integrations.deepspeed import ulysses
from rope_patch._models import Family
from rope_patch._patching import Patch


def patches(families: Collection[Family]) -> Iterator[Patch]:
    yield Patch(NAME, ulysses.MODULE, ulysses.install)
    yield Patch("packing", ulysses.MODULE, ulysses.leave_shards_alone)
