"""Attention that knows where each sample, window or image ends."""

from collections.abc import Collection, Iterator
from functools import partial

from rope_patch._integrations.transformers.boundaries import linear_attention, text_model, vision
from rope_patch._patching import Patch
from rope_patch._registry import Family


def patches(families: Collection[Family]) -> Iterator[Patch]:
    for family in families:
        installers = {"packing": partial(text_model.install, family)}
        for name in ("varlen_packing", "varlen_padding"):
            installers[name] = partial(text_model.install_varlen, name, family)
        if family.linear_attention is not None:
            installers["linear_attention_packing"] = partial(linear_attention.install, family)
            installers["linear_attention_padding"] = partial(linear_attention.install_padding, family)
        if family.multimodal_model is not None:
            installers["varlen_vision"] = partial(vision.install, family)
        for name, install in installers.items():
            yield Patch(name, family.module, install, family.name)
