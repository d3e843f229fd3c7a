"""Gets any batch through Ulysses' dataloader adapter, which by itself takes only ``[rows, length]`` tensors.

The adapter also needs position ids, and the same keys on every rank. It copies other objects to all ranks, so all
but the ids and the labels travel in one dict.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rope_patch._forward.sequence_parallel import Shard, is_per_token
from rope_patch._patching import Function

_OTHERS = "rope_patch_other_inputs"
_SHARDED_BY_DEEPSPEED = ("input_ids", "labels")


def wrap_refill(original: Function) -> Function:
    def refill(adapter: Any) -> None:
        source = adapter.iter
        adapter.iter = wrapped = map(_bundle, source)
        try:
            original(adapter)
        finally:
            # At the end of an epoch, the adapter has put a new iterator there.
            if adapter.iter is wrapped:
                adapter.iter = source
        for batch in adapter.micro_batches:
            _unbundle(batch, Shard(adapter.sp_group, adapter.sp_rank, adapter.sp_world_size))

    return refill


def _bundle(batch: Mapping[str, Any]) -> dict[str, Any]:
    # A pickled tensor would go back to its sender's device, and a view would bring its whole storage.
    others = {
        name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value
        for name, value in batch.items()
        if name not in _SHARDED_BY_DEEPSPEED
    }
    tensors = {name: batch[name] for name in _SHARDED_BY_DEEPSPEED}
    return {**tensors, "position_ids": torch.zeros_like(batch["input_ids"]), _OTHERS: others}


def _unbundle(batch: dict[str, Any], shard: Shard) -> None:
    # These only got the batch past the adapter. If it has none of its own, the model computes them from whole rows.
    rows, length = batch.pop("position_ids").shape
    # On a CPU the adapter leaves this a slice, which transformers' loss cannot flatten.
    batch["shift_labels"] = batch["shift_labels"].contiguous()
    for name, value in batch.pop(_OTHERS).items():
        is_sharded = is_per_token(name, value, (rows, length * shard.ranks))
        batch.setdefault(name, shard.of(value).contiguous() if is_sharded else value)
