"""What the plugin tells the user: each thing once, and a running count of repairs."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator

import torch

_log = logging.getLogger("rope_patch")
_said: set[str] = set()
_repairs: Counter[str] = Counter()
_withheld: list[Counter[str]] = []


def say_once(topic: str, message: str, while_tracing: bool = False) -> None:
    # Logging would break a compiled graph.
    if (torch.compiler.is_compiling() and not while_tracing) or topic in _said or _withheld:
        return
    _said.add(topic)
    _log.warning("rope_patch: %s", message)


def repaired(kind: str, message: str) -> None:
    """Count one batch on which stock would have failed or been wrong, and explain the first of its kind."""
    if not torch.compiler.is_compiling():
        (_withheld[-1] if _withheld else _repairs)[kind] += 1
        say_once(kind, message)


@contextlib.contextmanager
def withheld() -> Iterator[Counter[str]]:
    """For runs of our own: nothing is said, and the repairs are counted apart."""
    _withheld.append(Counter())
    try:
        yield _withheld[-1]
    finally:
        _withheld.pop()


def repair_counts() -> dict[str, int]:
    return dict(_repairs)


def reset() -> None:
    _said.clear()
    _repairs.clear()
