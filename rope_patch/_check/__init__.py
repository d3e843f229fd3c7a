"""Tests a user's own model on their own batch: each sample must score in the batch as it does alone."""

from rope_patch._check.comparison import check

__all__ = ["check"]
