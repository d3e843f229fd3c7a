"""Keeps the ranks of a distributed run from waiting for each other during a check."""

from dataclasses import replace
from typing import Any

import torch.distributed as dist

from rope_patch._batch.arguments import Arguments, tokens_of
from rope_patch._check.result import Unchecked
from rope_patch._forward.context import ForwardContext
from rope_patch._integrations.accelerate import context_parallel
from rope_patch._integrations.deepspeed import ulysses
from rope_patch._models import distributed


def broadcast_from_rank_zero(arguments: Arguments, current: ForwardContext) -> tuple[dict[str, Any], ForwardContext]:
    """Give every rank the batch of rank 0, so that all make the same calls and fail in the same ones."""
    settings = {name: getattr(current, name) for name in ("savings", "labels", "label_shift", "prompt_length")}
    # Tensors on a device travel by way of the host, and each rank moves them to its own device.
    sent: list[Any] = [
        {
            key: (value.detach().cpu(), True) if not getattr(value, "is_cpu", True) else (value, False)
            for key, value in part.items()
        }
        for part in (arguments, settings)
    ]
    dist.broadcast_object_list(sent)
    device = tokens_of(arguments).device
    first, settings = (
        {key: value.to(device) if moved else value for key, (value, moved) in part.items()} for part in sent
    )
    return first, replace(current, **settings)


def refuse_sequence_parallelism(text_model: Any) -> None:
    if distributed.several_ranks() and (context_parallel.is_hooked(text_model) or ulysses.is_registered(text_model)):
        raise Unchecked("Under sequence parallelism, no rank has a whole sample. Check a run without it.")
