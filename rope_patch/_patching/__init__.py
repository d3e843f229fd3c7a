"""Putting patches in and taking them out again. Knows nothing of models."""

from rope_patch._patching.ledger import Ledger
from rope_patch._patching.patch import NotNeeded, Patch, Unsupported, origin, parameter_names, require

__all__ = ["Ledger", "NotNeeded", "Patch", "Unsupported", "origin", "parameter_names", "require"]
