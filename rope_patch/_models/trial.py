"""Verifies the packing patch on a tiny model of a user-registered family."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from rope_patch._kernels import availability
from rope_patch._models import Family
from rope_patch._patching import Ledger, Unsupported, require
from rope_patch._reporting import notices

_LENGTHS = (7, 2, 9)


def install_and_verify(
    name: str, install: Callable[..., None], family: Family, module: ModuleType, ledger: Ledger
) -> None:
    """Install a patch. Only packing needs a whole model as its test; the others probe the functions they replace."""
    install(family, module, ledger)
    if name != ("linear_attention_packing" if family.linear_attention else "packing"):
        return
    # Call `forward` directly, because calling the model would use the unpacking fallback.
    model = _tiny(require(module, family.class_name(family.text_model)))
    ids = torch.randint(5, 200, (1, sum(_LENGTHS)))
    positions = torch.cat([torch.arange(length) for length in _LENGTHS])[None]
    with torch.no_grad(), availability.without_kernels(), notices.withheld() as repairs:
        alone = torch.cat([model.forward(input_ids=part, use_cache=False)[0] for part in ids.split(_LENGTHS, 1)], 1)
        packed = model.forward(input_ids=ids, position_ids=positions, attention_mask=torch.ones_like(ids))[0]
    if "unpacked samples" in repairs or not torch.allclose(packed, alone, atol=1e-3):
        raise Unsupported("in a tiny test model, masks did not keep packed samples apart, so they are unpacked instead")


def _tiny(model_class: Any) -> Any:
    from rope_patch.testing._shrink import shrunk

    config_class = model_class.config_class
    config = shrunk(config_class.sub_configs.get("text_config", config_class)())
    with torch.device("meta"):
        if (size := model_class(config).num_parameters()) > 30_000_000:
            raise Unsupported(f"no tiny model could be built to test the patch: the smallest had {size:,} parameters")
    return model_class(config).float().eval()
