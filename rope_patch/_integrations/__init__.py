"""The only code that knows another library's internals. Importing it imports none of those libraries."""

from collections.abc import Collection

from rope_patch._integrations import accelerate, deepspeed, liger, megatron, transformers, trl, unsloth
from rope_patch._models import Family
from rope_patch._patching import Patch


def all_patches(families: Collection[Family]) -> list[Patch]:
    """Where two patches wrap one function, the later one here is the outer."""
    libraries = (transformers, trl, unsloth, megatron, accelerate, deepspeed, liger)
    return unsloth.adapt((patch for library in libraries for patch in library.patches(families)), families)
