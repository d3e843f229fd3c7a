"""Puts the kernels under each family's attention, without copying any of upstream's `forward`."""

from collections.abc import Collection, Iterator
from functools import partial

from rope_patch._integrations.transformers.rotation import functions, fusion
from rope_patch._patching import Patch
from rope_patch._registry import Family


def patches(families: Collection[Family]) -> Iterator[Patch]:
    for family in families:
        yield Patch("rope", family.module, partial(functions.install_text, family), family.name)
        if family.qk_norm:
            yield Patch("qk_norm_rope", family.module, partial(fusion.install, family), family.name)
        if family.multimodal_model:
            yield Patch("vision_rope", family.module, functions.install_vision, family.name)
