"""What the plugin tells the user: each thing once, and a running count of repairs."""

import logging
from collections import Counter

import torch

_log = logging.getLogger("rope_patch")
_said: set[str] = set()
_repairs: Counter[str] = Counter()


def say_once(topic: str, message: str) -> None:
    # Logging would break a compiled graph.
    if torch.compiler.is_compiling() or topic in _said:
        return
    _said.add(topic)
    _log.warning("rope_patch: %s", message)


def repaired(kind: str, message: str) -> None:
    """Count one batch on which stock would have failed or been wrong, and explain the first of its kind."""
    if not torch.compiler.is_compiling():
        _repairs[kind] += 1
        say_once(kind, message)


def repair_counts() -> dict[str, int]:
    return dict(_repairs)


def reset() -> None:
    _said.clear()
    _repairs.clear()
