"""Logs each notice once, and counts the batches that were repaired."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator

import torch

from rope_patch._reporting import worker_counts
from rope_patch._reporting.repairs import REPAIRS


class Withheld(Counter[str]):
    """The repair counts of an internal run, and in `said` the notices that it would have logged, by topic."""

    said: dict[str, str]


_log = logging.getLogger("rope_patch")
_said: dict[str, str] = {}
_repairs: Counter[str] = Counter()
_withheld: list[Withheld] = []


def say_once(topic: str, message: str, while_tracing: bool = False) -> None:
    """Log a warning, unless one with the same topic has been logged since `reset`."""
    # Logging would break a compiled graph.
    if torch.compiler.is_compiling() and not while_tracing:
        return
    if _withheld:
        _withheld[-1].said.setdefault(topic, message)
    elif topic not in _said:
        _said[topic] = message
        _log.warning("rope_patch: %s", message + _how_to_skip(topic))


def _how_to_skip(topic: str) -> str:
    if topic not in REPAIRS:
        return ""
    return f" skip={list(REPAIRS[topic].patches)} turns this repair off.".replace("'", '"')


def repaired(kind: str, message: str) -> None:
    """Count a batch that the unpatched libraries would have got wrong, and explain the first of its kind.

    Args:
        kind: A key of `REPAIRS`.
    """
    if torch.compiler.is_compiling():
        return
    if _withheld or not worker_counts.add(kind):
        (_withheld[-1] if _withheld else _repairs)[kind] += 1
    elif worker_counts.totals()[kind] > 1:
        return  # Dataloader workers restart in each epoch, and do not know what the others have logged.
    say_once(kind, message)


@contextlib.contextmanager
def withheld() -> Iterator[Withheld]:
    """Collect notices and repair counts instead of reporting them, for rope_patch's own test passes."""
    _withheld.append(Withheld())
    _withheld[-1].said = {}
    try:
        yield _withheld[-1]
    finally:
        _withheld.pop()


def repair_counts() -> dict[str, int]:
    return dict(_repairs + worker_counts.totals())


def repairs_made() -> dict[str, str]:
    """Return the notice for each kind of repair made so far, including the kinds that are not counted."""
    in_workers = dict.fromkeys(worker_counts.totals(), "a dataloader worker had to repair a batch.")
    return in_workers | {topic: message for topic, message in _said.items() if topic in REPAIRS}


def reset() -> None:
    _said.clear()
    _repairs.clear()
    worker_counts.reset()
