"""Long context on plain transformers: exact frequencies, no state between calls, and YaRN on request."""

import torch

from rope_patch._errors import RopePatchError
from rope_patch._patching.engine import engine
from rope_patch._rotary import length, precision


def prepare_rotary(model: torch.nn.Module, *, yarn: bool) -> None:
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
