"""What keeps a check on several ranks from hanging."""

from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rope_patch._batch.arguments import Arguments, tokens_of
from rope_patch._check.result import Unchecked
from rope_patch._forward.context import Hints
from rope_patch._integrations import deepspeed
from rope_patch._integrations.accelerate import context_parallel
from rope_patch._models import third_party


def is_sharded(model: Any) -> bool:
    """Whether each forward talks to the other ranks."""
    return third_party.several_ranks() and (
        any(hasattr(weight, "ds_id") or hasattr(weight, "device_mesh") for weight in model.parameters())
        or any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules())
        or bool(getattr(model, "_tp_size", None))
    )


def of_the_first(arguments: Arguments, hints: Hints) -> tuple[dict[str, Any], Hints]:
    """Rank 0's batch. With the same one, all ranks make the same calls, and fail in the same ones."""
    on_device = {
        key: each.detach().cpu() for key, each in arguments.items() if isinstance(each, Tensor) and not each.is_cpu
    }
    labels = hints.labels.cpu() if isinstance(hints.labels, Tensor) else hints.labels
    sent: list[Any] = [{**arguments, **on_device}, list(on_device), replace(hints, labels=labels, model=None)]
    dist.broadcast_object_list(sent)
    (first, moved, shared), device = sent, tokens_of(arguments).device
    labels = shared.labels.to(device) if isinstance(shared.labels, Tensor) else shared.labels
    return first | {key: first[key].to(device) for key in moved}, replace(shared, labels=labels, model=hints.model)


def refuse_parts_of_rows(text_model: Any) -> None:
    if third_party.several_ranks() and any(
        each._has_part_of_a_row(text_model, {}) for each in (context_parallel, deepspeed)
    ):
        raise Unchecked("Under sequence parallelism, no rank has a whole sample. Check a run without it.")


def from_each(value: Any) -> list[Any]:
    if not third_party.several_ranks():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
