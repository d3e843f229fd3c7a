"""Patches to transformers."""
