"""Stores the RoPE deltas on each key-value cache instead of on the model, so that no request depends on another.

The history is one plain tensor on the cache, ``[2, rows, columns]``. For each column it holds two deltas: the next
text position and the next M-RoPE position, each minus the next column's index. Text tokens do not change the deltas, so
decoding leaves the history alone.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.record import Batch
from rope_patch._errors import RopePatchError
from rope_patch._patching import Ledger, require
from rope_patch._patching.ledger import Function

_HISTORY = "_rope_patch_ahead"
# What `rope_deltas` held when the cache was filled, where the host knows it.
DELTAS = "_rope_patch_deltas"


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
            setattr(self, DELTAS, None)
        return result

    return method
