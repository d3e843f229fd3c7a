"""Long context on plain transformers: exact frequencies, no state between calls, and YaRN on request."""

from collections.abc import Collection, Iterator
from functools import partial

import torch

from rope_patch._errors import RopePatchError
from rope_patch._integrations.transformers.long_context import config_keys, dynamic, length, precision
from rope_patch._patching import Patch
from rope_patch._patching.engine import engine
from rope_patch._registry import Family


def patches(families: Collection[Family]) -> Iterator[Patch]:
    yield Patch("config_keys", "transformers.configuration_utils", config_keys.install)
    for family in families:
        yield Patch("dynamic_ntk", family.module, partial(dynamic.install, family), family.name)
        yield Patch("fp32_frequencies", family.module, precision.install, family.name)
        yield Patch("length_warning", family.module, partial(length.install, family), family.name)


def prepare(model: torch.nn.Module, *, yarn: bool) -> None:
    """Do at once, for a model that `apply` was handed, what would otherwise wait for its first forward."""
    precision.restore_all(model)
    if (longest := engine.settings.max_seq_length) is None:
        return
    decoders = length.text_models(model)
    if yarn and not decoders:
        raise RopePatchError(f"scaling= needs a model of a known family, and {type(model).__name__} holds none.")
    for decoder in decoders:
        if yarn:
            length.set_yarn(decoder, longest)
        length.warn_if_uncovered(decoder.config)
