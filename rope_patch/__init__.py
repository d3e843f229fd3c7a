"""Fixes position bugs in transformers, TRL and Unsloth, and speeds up fine-tuning. Call ``rope_patch.apply()``."""

import importlib
from typing import TYPE_CHECKING, Any

from rope_patch._api import apply, each_token_once, register_family, register_module, revert, status
from rope_patch._errors import RopePatchError

if TYPE_CHECKING:
    from rope_patch import ops
    from rope_patch._batch.split import split_batch
    from rope_patch._callback import RopePatchCallback
    from rope_patch._check import check
    from rope_patch._turns import expand_turns

__version__ = "0.3.0"
__all__ = [
    "RopePatchCallback",
    "RopePatchError",
    "apply",
    "check",
    "each_token_once",
    "expand_turns",
    "ops",
    "register_family",
    "register_module",
    "revert",
    "split_batch",
    "status",
]

# Loaded on first use. The callback imports transformers, and Unsloth must be imported before that.
_LAZY = {
    "RopePatchCallback": "rope_patch._callback",
    "check": "rope_patch._check",
    "expand_turns": "rope_patch._turns",
    "split_batch": "rope_patch._batch.split",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("rope_patch.ops")
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'rope_patch' has no attribute {name!r}")
