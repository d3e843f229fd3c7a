"""Keeps track of what each optimisation saved in this run or why it was off, and prints that once."""

import contextlib
import copy
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch.distributed as dist

from rope_patch._patching.engine import engine
from rope_patch._reporting.report import Optimisation

_SCORED = "of the tokens in training and scoring passes (generation is not counted)"
# For each optimisation's patch name, the words that follow the percentage in "saved 40% ...".
_MEASURES = {
    "shared_prefixes": _SCORED,
    "dropped_padding": _SCORED,
    "grouped_completions": "of the estimated cost of TRL's own micro-batches",
    "merged_micro_batches": "of the forward and backward passes",
    "shared_prefill": "of the prompt tokens in the calls of generate() that repeated some",
    "graph_decoding": "of the decode steps' passes through Python, by replaying a CUDA graph",
}


@dataclass
class _Record:
    given: float = 0
    computed: float = 0
    reasons: list[str] = field(default_factory=list)


# With token savings on: how many tokens the text models were "given", and how many they had to "run". Never reset.
tokens: Counter[str] = Counter()
_records: dict[str, _Record] = {}
# For each optimisation that has been announced, how many reasons for being off it had at that time.
_announced: dict[str, int] = {}


def record_saving(name: str, *, given: float, computed: float) -> None:
    record = _records.setdefault(name, _Record())
    record.given, record.computed = record.given + given, record.computed + computed


def record_off(name: str, reason: str) -> None:
    """Record why an optimisation is off. `reason` completes "off, because ...", and should say what to do about it."""
    reason = "it is named in skip=." if name in engine.settings.skip else reason
    if reason not in (reasons := _records.setdefault(name, _Record()).reasons):
        reasons.append(reason)


def is_recorded(name: str) -> bool:
    return name in _records


def is_on(name: str) -> bool:
    return name in _records and _records[name].given > 0


def share_saved(since: Counter[str]) -> float | None:
    counted = tokens - since
    return 1 - counted["run"] / counted["given"] if counted["given"] else None


def summary() -> tuple[Optimisation, ...]:
    return tuple(_describe(name, _records[name]) for name in _MEASURES if name in _records)


def _describe(name: str, record: _Record) -> Optimisation:
    reasons = " Also, ".join(record.reasons)
    if not record.given:
        return Optimisation(name, on=False, saved=0.0, detail=f"off, because {reasons}")
    saved = 1 - record.computed / record.given
    detail = f"on, and saved {saved:.0%} {_MEASURES[name]}." if saved else "on, but no batch so far had enough to save."
    detail += f" It was off for some batches, because {reasons}" if reasons else ""
    return Optimisation(name, on=True, saved=saved, detail=detail)


def announce() -> None:
    """Print each optimisation's state the first time, and again whenever it has a new reason for being off."""
    for optimisation in summary():
        if _announced.get(name := optimisation.name) != len(_records[name].reasons):
            _announced[name] = len(_records[name].reasons)
            if not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0:
                print(f"rope_patch: {name} is {optimisation.detail}", file=sys.stderr, flush=True)


def reset() -> None:
    _records.clear()
    _announced.clear()


@contextlib.contextmanager
def not_recorded() -> Iterator[None]:
    """Leave the forward passes in this block out of the statistics, because they are not part of training."""
    before = tokens.copy(), copy.deepcopy(_records)
    try:
        yield
    finally:
        tokens.clear()
        tokens.update(before[0])
        _records.clear()
        _records.update(before[1])
