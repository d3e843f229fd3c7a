"""Vision models: positions from each batch's own tokens, checked inputs, and no state between requests."""

from collections.abc import Collection, Iterator
from functools import partial
from types import ModuleType

from rope_patch._integrations.transformers.multimodal import cache, forward, generation, processor
from rope_patch._integrations.transformers.multimodal.release import Release
from rope_patch._integrations.transformers.multimodal.rope_index import build_get_rope_index
from rope_patch._patching import Ledger, Patch, require
from rope_patch._registry import Family


def patches(families: Collection[Family]) -> Iterator[Patch]:
    yield Patch("multimodal_positions", "transformers.cache_utils", cache.install)
    for family in families:
        if family.multimodal_model is not None:
            install = partial(_install, family, family.class_name(family.multimodal_model))
            yield Patch("multimodal_positions", family.module, install, family.name)
    yield from processor.patches()


def _install(family: Family, class_name: str, module: ModuleType, ledger: Ledger) -> None:
    model_class = require(module, class_name)
    require(model_class, "get_placeholder_mask")
    release = Release(model_class, family)
    ledger.wrap(model_class, "get_rope_index", partial(build_get_rope_index, release))
    ledger.wrap(model_class, "get_placeholder_mask", forward.build_get_placeholder_mask)
    ledger.wrap(model_class, "forward", partial(forward.build_forward, release))
    generation.install(require(module, family.class_name(family.generation_model)), release, ledger)
    # The first releases of Qwen3.5 have a cache class of their own.
    if (own_cache := getattr(module, family.class_name("{}DynamicCache"), None)) is not None:
        cache.follow_edits(own_cache, ledger)
