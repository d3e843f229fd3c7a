"""Hooks into vision towers and processors."""
