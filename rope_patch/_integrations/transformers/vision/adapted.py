"""Hooks into each vision model that has an adapter and no M-RoPE, once a model of its class is built or called."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from rope_patch._forward.vision.adapted_model import wrap_forward
from rope_patch._generation import distinct_images
from rope_patch._integrations.accelerate import device_map
from rope_patch._models import adapters, backbones
from rope_patch._models.adapters import MediaAdapter
from rope_patch._patching import Ledger, Unsupported, origin
from rope_patch._patching.engine import engine

NAME = "vision_adapters"
# The classes of the models seen so far, so that a later `apply` patches them too.
_seen: dict[type, MediaAdapter] = {}


def install(module: ModuleType, ledger: Ledger) -> None:
    for model_class, adapter in _seen.items():
        _patch(model_class, adapter, ledger)


def register(part: Any) -> None:
    if (adapter := adapters.adapter_of(part)) is None or adapter.mrope is not None:
        return
    _seen[model_class := backbones.own_class(part)] = adapter
    if (ledger := engine.active.get((NAME, "transformers.modeling_utils"))) is not None:
        _patch(model_class, adapter, ledger)


def _patch(model_class: Any, adapter: MediaAdapter, ledger: Ledger) -> None:
    # The model sweep has tested only transformers' own code, and `families=` cannot name these models.
    is_own_code = "unsloth" not in sys.modules and origin(model_class.forward) == model_class.__module__
    if not is_own_code or engine.settings.families is not None or adapters.is_patched(model_class):
        return
    if adapter.bidirectional == "prefix" and not adapters.masks_follow_token_types():
        return
    try:
        ledger.wrap(model_class, "forward", partial(wrap_forward, adapter))
    except Unsupported as reason:
        ledger.note(str(reason))
    else:
        ledger.wrap(model_class, distinct_images.FEATURES, partial(distinct_images.wrap_get_image_features, adapter))
        device_map.reach_hooked(model_class, ledger)
