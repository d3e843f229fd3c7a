"""Installs patches and removes them again. Nothing in this package knows about models."""

from rope_patch._patching.ledger import Function, Ledger
from rope_patch._patching.patch import (
    NotNeeded,
    Patch,
    Unsupported,
    UpstreamChanged,
    argument_binder,
    origin,
    parameter_names,
    require,
)

__all__ = [
    "Function",
    "Ledger",
    "NotNeeded",
    "Patch",
    "Unsupported",
    "UpstreamChanged",
    "argument_binder",
    "origin",
    "parameter_names",
    "require",
]
