"""Stores the RoPE deltas on each key-value cache instead of on the model, so that no request depends on another.

The history is one plain tensor on the cache, ``[2, rows, columns]``. For each column it holds two deltas: the next
text position and the next M-RoPE position, each minus the next column's index. Text tokens do not change the deltas, so
decoding leaves the history alone.

The model's own `rope_deltas` is kept up to date for other code, and is read only for a cache that has no history.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rope_patch._batch.host import Array
from rope_patch._batch.record import Batch
from rope_patch._errors import RopePatchError
from rope_patch._models.rope_index_rules import RopeIndexRules
from rope_patch._patching import Ledger, require
from rope_patch._patching.ledger import Function
from rope_patch._reporting import notices

_HISTORY = "_rope_patch_delta_history"
# What `rope_deltas` held when the cache was filled, where the host knows it.
_DELTAS = "_rope_patch_deltas"
# For each `rope_deltas` tensor set here: its values if the host knows them, and the first column for which they hold.
_published: Any = WeakIdKeyDictionary()


def recall(cache: Any, batch: Batch, before_beams: bool = False) -> Tensor | None:
    """The ``[2, rows, 1]`` deltas at the end of this cache, or None if no patched model has filled it."""
    history = getattr(cache, _HISTORY, None)
    if history is None or (isinstance(batch.past, int) and batch.past == 0):
        return None
    rows = history.shape[1]
    if batch.rows % rows == 0:
        # `generate` repeats each row for its beams.
        return history[..., -1:] if batch.rows == rows else history[..., -1:].repeat_interleave(batch.rows // rows, 1)
    if before_beams and rows % batch.rows == 0:
        return history[:, :: rows // batch.rows, -1:]
    # The caller has selected rows of the cache's layers by hand. That is harmless if the cache holds only text.
    if torch.equal(history[0], history[1]):
        return None
    raise RopePatchError(
        f"The cache was filled with {rows} rows, but this call has {batch.rows}. Choose its rows with "
        "cache.batch_select_indices, or start from an empty cache."
    )


def remember(cache: Any, batch: Batch, positions: Tensor, rope_delta: Tensor | None) -> None:
    """Add the batch's ``[4, rows, length]`` positions to the history, whose last deltas were ``rope_delta``."""
    past, reached = batch.past, torch.stack([positions[0], positions[1:].amax(0)])
    columns = torch.arange(batch.length, device=positions.device)
    if batch.attention_mask is not None:
        # A padding column repeats the position of the last real token before it.
        last = torch.where(batch.on_device(batch.attention_mask), columns, -1).cummax(1).values
        reached = reached.gather(2, last.clamp(min=0).expand(2, -1, -1))
        reached = torch.where(last >= 0, reached, past - 1 if rope_delta is None else rope_delta + (past - 1))
    history = reached - (columns + past)
    if past:
        old = history.new_zeros(2, 1, 1) if rope_delta is None else getattr(cache, _HISTORY, None)
        old = rope_delta if old is None else old
        assert old is not None
        old = old.repeat_interleave(batch.rows // old.shape[1], 1)[..., :past]
        history = torch.cat([old, old[..., -1:].expand(-1, -1, past - old.shape[2]), history], 2)
    setattr(cache, _HISTORY, history)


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
        setattr(cache, _DELTAS, _known(model)[0] if are_its_own else (0,))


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
    on_model, own = _known(model)[0], getattr(cache, _DELTAS, None)
    stale = upstream_fails or batch.rows % len(model.rope_deltas)
    if not stale and on_model and own and batch.rows % len(own) == 0:
        stale = (np.repeat(on_model, batch.rows // len(on_model)) != np.repeat(own, batch.rows // len(own))).any()
    if stale:
        message = "the rope_deltas that another request left on the model did not fit this one. Its own are used."
        notices.repaired("stale_deltas", message)


def _known(model: Any) -> tuple[tuple[int, ...] | None, int]:
    deltas = getattr(model, "rope_deltas", None)
    return _published.get(deltas, (None, 0)) if isinstance(deltas, Tensor) else (None, 0)


def _select(cache: Any, history: Tensor, indices: Any) -> Tensor:
    return history[:, indices.to(history.device) if isinstance(indices, Tensor) else indices]


def _reorder(cache: Any, history: Tensor, order: Tensor) -> Tensor:
    # As in `recall`, the rows may have been repeated or picked by hand since the history was made.
    copies, rest = divmod(len(order), history.shape[1])
    return history if rest else _select(cache, history, order // copies)


_EDITS: dict[str, Callable[..., Tensor]] = {
    "reorder_cache": _reorder,
    "batch_select_indices": _select,
    "batch_repeat_interleave": lambda cache, history, repeats: history.repeat_interleave(repeats, 1),
    "crop": lambda cache, history, *_: history[..., : int(cache.get_seq_length())],
    "reset": lambda cache, history: history[..., :0],
}


def install(module: ModuleType, ledger: Ledger) -> None:
    cache_class = require(module, "Cache")
    require(cache_class, "reorder_cache")
    follow_edits(cache_class, ledger)


def follow_edits(cache_class: type, ledger: Ledger) -> None:
    """Wrap the methods that edit the cache's rows and columns, so that they edit the history too."""
    for name, edit in _EDITS.items():
        if name in vars(cache_class):
            ledger.wrap(cache_class, name, partial(_following, edit))


def _following(edit: Callable[..., Tensor], original: Function) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if (history := getattr(self, _HISTORY, None)) is not None:
            history = edit(self, history, *args, *kwargs.values())
            setattr(self, _HISTORY, history if history.numel() else None)
            setattr(self, _DELTAS, None)
        return result

    return method
