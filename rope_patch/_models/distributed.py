"""Whether other ranks take part in a model's forward pass."""

from typing import Any

import torch.distributed as dist

from rope_patch._models.third_party import is_checkpointed


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def several_ranks() -> bool:
    return has_process_group() and dist.get_world_size() > 1


def from_every_rank(value: Any) -> list[Any]:
    if not several_ranks():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def is_sharded(model: Any) -> bool:
    """Whether FSDP, ZeRO-3 or tensor parallelism manages its weights, so that a forward pass may need every rank."""
    return several_ranks() and (
        bool(getattr(model, "_tp_size", None))
        or any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules())
        or any(hasattr(weight, "ds_id") or hasattr(weight, "device_mesh") for weight in model.parameters())
    )


def is_gathered(weight: Any) -> bool:
    """Whether this rank holds the whole of a weight at the moment."""
    if hasattr(weight, "ds_status"):
        return weight.ds_status.name == "AVAILABLE"
    return not any(hasattr(weight, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "device_mesh"))


def ranks_run_in_step(model: Any) -> bool:
    """Whether each rank must call the model equally often: its weights are sharded, or DDP sees each recomputation."""
    options = getattr(getattr(model, "_gradient_checkpointing_func", None), "keywords", {})
    return several_ranks() and (is_sharded(model) or (options.get("use_reentrant", True) and is_checkpointed(model)))
