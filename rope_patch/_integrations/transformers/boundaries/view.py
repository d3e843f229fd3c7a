"""Lets upstream's own forward run with a few attributes swapped, without touching the layer."""

from typing import Any


class View:
    def __init__(self, target: Any, **swapped: Any) -> None:
        self._target = target
        for name, value in swapped.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)
