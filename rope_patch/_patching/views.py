"""Lets upstream's own forward run with a few attributes swapped, without touching the layer."""

from typing import Any

import torch


class View:
    """Reads every attribute from `target`, except those that are swapped. torch.compile can trace it."""

    def __init__(self, target: Any, **swapped: Any) -> None:
        self._target = target
        for name, value in swapped.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


class LayerView(View):
    """A view for one eager call. Hooks may receive it, so it compares equal to the layer and writes to the layer."""

    def __init__(self, layer: torch.nn.Module, **swapped: Any) -> None:
        # Copying the attributes is cheaper than a dozen lookups that fail first, and decoding is bound by the host.
        object.__setattr__(self, "__dict__", {**vars(layer), **layer._modules, **swapped, "_target": layer})

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop(name, None)
        setattr(self._target, name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._target

    def __hash__(self) -> int:
        return hash(self._target)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)


def shallow_copy(module: torch.nn.Module, **swapped: Any) -> Any:
    """A second instance with the same weights and children. Unlike a view's, its methods see the swapped attributes."""
    other = object.__new__(type(module))
    vars(other).update(vars(module), **swapped)
    return other
