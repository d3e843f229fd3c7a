"""Keeps a rank with no image or audio in step with the others, by sending a blank one through its tower."""

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rope_patch._batch.arguments import ENCODED
from rope_patch._batch.media import AUDIO, MODALITIES, Modality
from rope_patch._models import MediaSpec, distributed
from rope_patch._reporting import notices

# What each tower takes, and the model's attributes that make it up.
_TOWERS = {MODALITIES: ("visual", "projector"), (AUDIO,): ("audio_tower",)}


def tower_is_shared(model: Any) -> bool:
    """Whether other ranks would wait for this rank to run a tower, to gather its weights or reduce its gradients."""
    ddp = DistributedDataParallel._active_ddp_module
    if not (distributed.is_sharded(model.visual) or (ddp is not None and not ddp.find_unused_parameters)):
        return False
    return any(_is_trained(model, parts) for parts in _TOWERS.values()) or _is_sharded(model)


def missing_passes(
    model: Any, spec: MediaSpec, arguments: dict[str, Any], device: torch.device, modalities: Collection[Modality]
) -> dict[Modality, dict[str, Any]]:
    """Blank inputs for each pass of a tower that this rank must add. With sharded weights, every rank must call."""
    towers = [inputs for inputs, parts in _TOWERS.items() if inputs[0] in modalities and hasattr(model, parts[0])]
    absent = [[modality for modality in inputs if arguments.get(modality.pixels) is None] for inputs in towers]
    if _is_sharded(model):
        passes = _most_passes(
            model, [len(inputs) - len(own) for inputs, own in zip(towers, absent, strict=True)], device
        )
    else:
        passes = [int(_is_trained(model, _TOWERS[inputs])) for inputs in towers]
    missing = [
        modality
        for inputs, own, needed in zip(towers, absent, passes, strict=True)
        for modality in own[: max(needed - len(inputs) + len(own), 0)]
        # A caller who brings the vision tower's output runs that tower itself.
        if modality is AUDIO or not arguments.get(ENCODED)
    ]
    if missing:
        notices.repaired(
            "idle_tower",
            f"this rank has no {missing[0].name} where others may, so a blank one keeps its tower in step. It adds "
            "nothing to outputs or gradients.",
        )
    return {modality: spec.blank(model.config, modality, device) for modality in missing}


def _is_trained(model: Any, parts: tuple[str, ...]) -> bool:
    weights = (weight for part in parts if hasattr(model, part) for weight in getattr(model, part).parameters())
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)


def _is_sharded(model: Any) -> bool:
    """Whether the unpatched forward would talk to the other ranks. With its weights gathered, a rank may run alone."""
    return distributed.is_sharded(model.visual) and not all(map(distributed.is_gathered, model.parameters()))


def _most_passes(model: Any, own: list[int], device: torch.device) -> list[int]:
    """The most passes that any rank needs. If none has media, the tower is skipped and its gradients stay None."""
    mesh = next((weight.device_mesh for weight in model.parameters() if hasattr(weight, "device_mesh")), None)
    passes = torch.tensor(own, device=device)
    for group in [None] if mesh is None else mesh.get_all_groups():
        dist.all_reduce(passes, dist.ReduceOp.MAX, group)
    return passes.tolist()
