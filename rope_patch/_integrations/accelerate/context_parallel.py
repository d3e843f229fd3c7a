"""Context parallelism drops the attention mask and gives each rank a part of the row, so packed rows are refused."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.arguments import Arguments
from rope_patch._batch.host import to_host
from rope_patch._batch.samples import has_later_samples
from rope_patch._errors import RopePatchError
from rope_patch._models import distributed, third_party
from rope_patch._patching import Ledger, NotNeeded, origin, parameter_names, require
from rope_patch._patching.ledger import Function

_REFUSAL = (
    "This batch packs several samples into a row, but accelerate's context parallelism drops the attention mask, so "
    'they would see each other. Turn packing and padding_free off, or pass skip=["packing"] to accept that.'
)


def install(module: ModuleType, ledger: Ledger) -> None:
    accelerator = require(module, "Accelerator")
    if not hasattr(accelerator, "maybe_context_parallel"):
        raise NotNeeded("this release has no context parallelism")
    ledger.wrap(accelerator, "maybe_context_parallel", _checking_whole_rows)
    third_party.leave_packing_to(_has_part_of_a_row, ledger)


def _checking_whole_rows(original: Function) -> Function:
    """Only here is the row still whole: a boundary may fall just where two ranks' parts meet."""
    parameter_names(original, "buffers")

    def maybe_context_parallel(self: Any, buffers: Any = None, *args: Any, **kwargs: Any) -> Any:
        if getattr(self.parallelism_config, "cp_enabled", False):
            # The buffers have no names. The position ids are those that only ever count up or go back to 0.
            for rows in to_host([each for each in buffers or () if each.ndim == 2 and each.dtype == torch.long]):
                counts = ((rows[:, 1:] == rows[:, :-1] + 1) | (rows[:, 1:] == 0)).all() and rows.max() > 1
                if counts and has_later_samples(torch.from_numpy(rows)):
                    raise RopePatchError(_REFUSAL)
        return original(self, buffers, *args, **kwargs)

    return maybe_context_parallel


def _has_part_of_a_row(model: Any, arguments: Arguments) -> bool:
    if not distributed.several_ranks():
        return False
    layer = next((layer for name, layer in model.named_modules() if name.endswith("self_attn")), None)
    if layer is None or all(origin(hook) != "accelerate.big_modeling" for hook in layer._forward_pre_hooks.values()):
        return False
    positions, cu_seqlens = arguments.get("position_ids"), arguments.get("cu_seq_lens_q")
    if not torch.compiler.is_compiling():
        told = cu_seqlens is not None and len(cu_seqlens) > 2 and positions is None
        if told or (isinstance(positions, Tensor) and positions.ndim == 2 and has_later_samples(positions)):
            raise RopePatchError(_REFUSAL)
    return True
