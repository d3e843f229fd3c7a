"""Puts `RopePatchCallback`'s counts into a trainer's logs.

The callback's own `on_log` would be too late: the trainer tells TensorBoard and W&B before any callback of the user's.
"""

from types import ModuleType
from typing import Any

from rope_patch._patching import Ledger, parameter_names, require
from rope_patch._patching.ledger import Function


def install(module: ModuleType, ledger: Ledger) -> None:
    ledger.wrap(require(module, "Trainer"), "log", _add_counts)


def _add_counts(original: Function) -> Function:
    parameter_names(original, "logs")

    def log(self: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        # Other logs double as the metrics that `evaluate` and `train` return.
        for callback in self.callback_handler.callbacks if "loss" in logs else ():
            if hasattr(callback, "_repair_logs"):
                logs.update(callback._repair_logs())
        return original(self, logs, *args, **kwargs)

    return log
