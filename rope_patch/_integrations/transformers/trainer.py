"""Hooks into `Trainer`: the callback's numbers in its logs, and one line per optimisation after the first step."""

import contextlib
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from rope_patch._batch.arguments import Arguments
from rope_patch._forward.context import BOTH_SAVINGS
from rope_patch._patching import Ledger, require
from rope_patch._patching.engine import engine
from rope_patch._reporting import optimisations

_FOR_GROUPS = frozenset({"grouped_completions", "merged_micro_batches"})
# The trainers that have been under the plugin since their run began, by id, since some cannot be hashed.
_running: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def install(module: ModuleType, ledger: Ledger) -> None:
    trainer = require(module, "Trainer")
    ledger.around(trainer, "log", _adding_counts, "logs")
    for method in ("evaluate", "predict"):
        ledger.around(trainer, method, _left_out_of_training_logs)
    ledger.on_undo(_running.clear)
    ledger.around(trainer, "train", _starting_a_run)
    # The trainer calls this after every optimiser step.
    ledger.around(trainer, "_maybe_log_save_evaluate", announcing)


@contextlib.contextmanager
def _adding_counts(trainer: Any, arguments: Arguments) -> Iterator[None]:
    """A callback's own `on_log` would be too late, since TensorBoard and W&B are told before any user's callback."""
    # Other logs double as the metrics that `evaluate` and `train` return.
    for callback in trainer.callback_handler.callbacks if "loss" in arguments["logs"] else ():
        if hasattr(callback, "_repair_logs"):
            arguments["logs"].update(callback._repair_logs())
    yield


@contextlib.contextmanager
def _left_out_of_training_logs(trainer: Any, arguments: Arguments) -> Iterator[None]:
    """Evaluation may save tokens where training saves none, as under sequence parallelism."""
    callbacks = [callback for callback in trainer.callback_handler.callbacks if hasattr(callback, "_repair_logs")]
    unlogged = [optimisations.tokens - callback._tokens_at_last_log for callback in callbacks]
    yield
    for callback, tokens in zip(callbacks, unlogged, strict=True):
        callback._tokens_at_last_log = optimisations.tokens - tokens


@contextlib.contextmanager
def _starting_a_run(trainer: Any, arguments: Arguments) -> Iterator[None]:
    optimisations.reset()
    _running[id(trainer)] = trainer
    yield


@contextlib.contextmanager
def announcing(trainer: Any, arguments: Arguments) -> Iterator[None]:
    for name in BOTH_SAVINGS if id(trainer) in _running else ():
        if not optimisations.is_recorded(name):
            reason = (
                f"{type(trainer).__name__} does not use it for this model and loss. The position fixes still apply."
            )
            optimisations.record_off(name, reason)
    for name in _FOR_GROUPS & engine.settings.skip if hasattr(trainer, "_buffered_inputs") else ():
        optimisations.record_off(name, "it is named in skip=.")
    optimisations.announce()
    yield
