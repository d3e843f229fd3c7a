"""Hooks into transformers, TRL, Unsloth and other libraries. Importing this package imports none of them."""

from collections.abc import Collection

from rope_patch._integrations import accelerate, deepspeed, liger, megatron, transformers, trl, unsloth
from rope_patch._models import Family
from rope_patch._patching import Patch


def all_patches(families: Collection[Family]) -> list[Patch]:
    """List every patch in installation order. If two patches wrap the same function, the later one is outermost."""
    libraries = (transformers, trl, unsloth, megatron, accelerate, deepspeed, liger)
    return unsloth.adapt((patch for library in libraries for patch in library.patches(families)), families)
