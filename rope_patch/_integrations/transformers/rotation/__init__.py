from collections.abc import Collection, Iterator

from rope_patch._patching import Patch
from rope_patch._registry import Family


def patches(families: Collection[Family]) -> Iterator[Patch]:
    yield from ()
