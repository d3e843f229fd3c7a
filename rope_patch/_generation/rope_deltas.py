"""Keeps the model's `rope_deltas` up to date for other code. It is read only for a cache that has no history."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rope_patch._batch.host import Array
from rope_patch._batch.record import Batch
from rope_patch._generation.position_history import DELTAS
from rope_patch._models.rope_index_rules import RopeIndexRules
from rope_patch._reporting import notices

# For each `rope_deltas` tensor set here: its values if the host knows them, and the first column for which they hold.
_published: Any = WeakIdKeyDictionary()


def publish(model: Any, rules: RopeIndexRules, batch: Batch, positions: Tensor, added: Array | None) -> None:
    """Set `rope_deltas` as transformers would. ``added`` is the part that is due to this batch's own images."""
    attention_mask, mrope = batch.on_device(batch.attention_mask), positions[1:].amax(0)
    following = (mrope if attention_mask is None else mrope.masked_fill(~attention_mask, -1)).amax(1, keepdim=True) + 1
    padding = (
        np.zeros((batch.rows, 1), np.int64)
        if batch.attention_mask is None
        else (~batch.attention_mask).sum(1, keepdim=True).numpy()
    )
    if not rules.deltas_count_padding:
        following = following + batch.on_device(torch.from_numpy(padding))
        following = following if batch.past_padding is None else following + batch.on_device(batch.past_padding)
    model.rope_deltas = following - (batch.past + batch.length)
    values = (0 if added is None else added) - padding * rules.deltas_count_padding
    ends = [((placed.end - 1) % batch.length + 1).max(initial=0) for placed in batch.media]
    known = None if batch.past or batch.positions is not None else tuple(values[:, 0].tolist())
    _published[model.rope_deltas] = known, batch.past + max(ends, default=batch.length)


def note_on(cache: Any, model: Any, are_its_own: bool, batch: Batch) -> None:
    if are_its_own or not batch.past:
        setattr(cache, DELTAS, _known(model)[0] if are_its_own else (0,))


def for_foreign_cache(model: Any, rules: RopeIndexRules, batch: Batch) -> Tensor | None:
    """The deltas for a cache that other code has filled or rebuilt. Like transformers, this trusts `rope_deltas`."""
    deltas = getattr(model, "rope_deltas", None)
    if not isinstance(deltas, Tensor) or batch.rows % len(deltas) or (isinstance(batch.past, int) and batch.past == 0):
        return None
    if not torch.compiler.is_compiling():
        values, hold_from = _known(model)
        # A shorter cache, such as a tuned prefix, cannot be the one that these deltas describe.
        if isinstance(batch.past, int) and batch.past < hold_from:
            return None
        if values is None or any(values):
            notices.say_once(
                "foreign_cache",
                "a cache was rebuilt, or filled without the plugin, so its positions follow the model's rope_deltas. "
                "That is wrong if another request has run since; keep the cache object itself to be sure.",
            )
    deltas = deltas.to(batch.device).reshape(-1, 1).repeat_interleave(batch.rows // len(deltas), 0)
    text = torch.zeros_like(deltas) if batch.past_padding is None else -batch.on_device(batch.past_padding)
    return torch.stack([text, deltas if rules.deltas_count_padding else deltas + text])


def count_if_stale(model: Any, cache: Any, batch: Batch, upstream_fails: bool) -> None:
    """Count a call to which transformers would give wrong positions, as far as that is known without a host sync."""
    if getattr(model, "rope_deltas", None) is None:
        return
    on_model, own = _known(model)[0], getattr(cache, DELTAS, None)
    stale = upstream_fails or batch.rows % len(model.rope_deltas)
    if not stale and on_model and own and batch.rows % len(own) == 0:
        stale = (np.repeat(on_model, batch.rows // len(on_model)) != np.repeat(own, batch.rows // len(own))).any()
    if stale:
        message = "the rope_deltas that another request left on the model did not fit this one. Its own are used."
        notices.repaired("stale_deltas", message)


def _known(model: Any) -> tuple[tuple[int, ...] | None, int]:
    deltas = getattr(model, "rope_deltas", None)
    return _published.get(deltas, (None, 0)) if isinstance(deltas, Tensor) else (None, 0)
