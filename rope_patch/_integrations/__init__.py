"""The only code that knows another library's internals. Importing it imports none of those libraries."""

from collections.abc import Collection

from rope_patch._integrations import accelerate, megatron, trl, unsloth
from rope_patch._integrations.transformers import boundaries, long_context, multimodal, rotation
from rope_patch._patching import Patch
from rope_patch._registry import Family


def all_patches(families: Collection[Family]) -> list[Patch]:
    """Where two patches wrap one function, the later one here is the outer."""
    areas = (rotation, long_context, boundaries, multimodal, trl, unsloth, megatron, accelerate)
    return unsloth.adapt((patch for area in areas for patch in area.patches(families)), families)
