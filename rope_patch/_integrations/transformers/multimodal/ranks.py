"""Keeps a rank with no image in step with the others, by sending a blank one through its tower."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rope_patch import _notices
from rope_patch._integrations.transformers.multimodal.layout import ENCODED
from rope_patch._positions.media import MODALITIES, Modality


def tower_is_shared(model: Any) -> bool:
    """Whether other ranks wait for this one's tower. Costs next to nothing where they do not."""
    if not (dist.is_available() and dist.is_initialized()):
        return False
    return _is_sharded(model.visual) or _ddp_awaits_gradients(model.visual)


def missing_passes(model: Any, inputs: dict[str, Any], device: torch.device) -> dict[Modality, dict[str, Any]]:
    """Blank inputs for each pass of the tower that this rank must add. With a sharded tower, every rank must call."""
    absent = [modality for modality in MODALITIES if inputs.get(modality.pixels) is None]
    own = len(MODALITIES) - len(absent)
    missing = absent[: max((_most_passes(model, own, device) if _is_sharded(model.visual) else 1) - own, 0)]
    # A caller who brings the tower's output has taken charge of running it.
    if not missing or inputs.get(ENCODED):
        return {}
    _notices.repaired(
        "idle_tower",
        "this rank has no image or video where others may, so a blank one keeps its vision tower in step. "
        "It adds nothing to outputs or gradients.",
    )
    return {modality: _blank(model.config.vision_config, modality, device) for modality in missing}


def _is_sharded(tower: Any) -> bool:
    # Both FSDP versions mark their modules, and ZeRO-3 its parameters.
    marked = getattr(tower, "_is_fsdp_managed_module", False) or hasattr(next(tower.parameters()), "ds_id")
    return marked and dist.get_world_size() > 1


def _ddp_awaits_gradients(tower: Any) -> bool:
    ddp = DistributedDataParallel._active_ddp_module
    if ddp is None or ddp.find_unused_parameters or not torch.is_grad_enabled():
        return False
    return any(parameter.requires_grad for parameter in tower.parameters())


def _most_passes(model: Any, own: int, device: torch.device) -> int:
    """Asking spares a text-only run the tower, and leaves its gradients None as on stock."""
    mesh = next((weight.device_mesh for weight in model.parameters() if hasattr(weight, "device_mesh")), None)
    passes = torch.tensor(own, device=device)
    for group in [None] if mesh is None else mesh.get_all_groups():
        dist.all_reduce(passes, dist.ReduceOp.MAX, group)
    return int(passes)


def _blank(config: Any, modality: Modality, device: torch.device) -> dict[str, Any]:
    """One token's worth: a single feature broadcasts to the no places that it is given."""
    merge, width = config.spatial_merge_size, config.in_channels * config.temporal_patch_size * config.patch_size**2
    return {
        modality.pixels: torch.zeros(merge * merge, width, device=device),
        modality.grids: torch.tensor([[1, merge, merge]], device=device),
    }
