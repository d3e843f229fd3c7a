"""Keeps a config's rotary settings in step with the dict that was assigned to it.

Transformers stores the assigned dict itself, so later edits to that dict reach the config. rope_patch stores a
completed copy instead. Completing the user's dict in place would leak one model's theta into the next config that it
is assigned to.
"""

from collections.abc import Mapping
from typing import Any

import torch

from rope_patch._patching import Function
from rope_patch._rotary.merging import FULL
from rope_patch._rotary.spelling import by_layer_type, rope_type_for


def link(completed: Any, source: Any) -> Any:
    """Return the `completed` settings as a dict that picks up later edits to `source`."""
    if not isinstance(completed, dict) or not isinstance(source, Mapping) or completed is source:
        return completed
    if not by_layer_type(completed):
        return _LinkedSettings(completed, source)
    if not by_layer_type(source):
        return {**completed, FULL: link(completed[FULL], source)}
    return _LinkedSettings({name: link(layer, source.get(name)) for name, layer in completed.items()}, source)


class _LinkedSettings(dict[str, Any]):
    def __init__(self, completed: dict[str, Any], source: Mapping[str, Any]) -> None:
        super().__init__(completed)
        self._source, self._last_source, self._last_type = source, _snapshot(source), completed.get("type")

    def _apply_source_edits(self) -> None:
        source, before = _snapshot(self._source), self._last_source
        for key in before.keys() - source.keys():
            dict.pop(self, key, None)
        dict.update(self, {key: value for key, value in source.items() if key not in before or before[key] != value})
        # A "rope_type" that the plugin derived from the older key "type" must not hide an edit to that key.
        older_key = dict.get(self, "type")
        if self._type_is_derived() and dict.get(self, "rope_type") == rope_type_for(self._last_type):
            dict.update(self, rope_type=rope_type_for(older_key))
        self._last_source, self._last_type = source, older_key

    def _type_is_derived(self) -> bool:
        source = self._source
        return source._type_is_derived() if isinstance(source, _LinkedSettings) else "rope_type" not in source

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Copies and pickles are plain dicts."""
        return dict, (dict(self),)


def _snapshot(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, list) else value for key, value in settings.items()}


def _with_edits_first(name: str) -> Function:
    def call(self: _LinkedSettings, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._apply_source_edits()
        # Dynamo can trace a dict's methods through `super`, but not as unbound functions.
        return getattr(super(_LinkedSettings, self), name)(*args, **kwargs)

    return call


for _name in (
    "__contains__", "__delitem__", "__eq__", "__getitem__", "__iter__", "__len__", "__ne__", "__repr__", "__setitem__",
    "get", "items", "keys", "pop", "setdefault", "update", "values",
):  # fmt: skip
    setattr(_LinkedSettings, _name, _with_edits_first(_name))
