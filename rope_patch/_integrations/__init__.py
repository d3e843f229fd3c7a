"""The only code that knows another library's internals. Importing it imports none of those libraries."""

from collections.abc import Collection

from rope_patch._integrations import megatron, trl, unsloth
from rope_patch._integrations.transformers import boundaries, long_context, multimodal, rotation
from rope_patch._patching import Patch
from rope_patch._registry import Family


def all_patches(families: Collection[Family]) -> list[Patch]:
    """Where two patches wrap one function, the later one here is the outer."""
    modeling = unsloth.follow_generated_code(rotation.patches(families), families)
    modeling += [patch for area in (long_context, boundaries, multimodal) for patch in area.patches(families)]
    others = [patch for area in (trl, unsloth, megatron) for patch in area.patches(families)]
    return unsloth.give_way(modeling, families) + others
