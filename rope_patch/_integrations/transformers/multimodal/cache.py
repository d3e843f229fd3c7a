"""Lets each key-value cache carry the positions that come after it, so that no request depends on another.

The record is one plain tensor on the cache, ``[2, batch, columns]``: after each column, how far the next text position
and the next M-RoPE position are ahead of the next column. Plain text adds nothing, so decoding leaves it alone.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._errors import RopePatchError
from rope_patch._patching import Ledger, require
from rope_patch._patching.ledger import Function

_RECORD = "_rope_patch_ahead"


def cache_in(values: Mapping[str, Any] | tuple[Any, ...]) -> Any:
    """The cache among a call's arguments or outputs."""
    if not isinstance(values, tuple):
        # An output warns when it is asked for the older name.
        values = tuple(value for name, value in values.items() if name in ("cache", "past_key_values"))
    for value in values:
        if hasattr(value, "get_seq_length"):
            return value
    return None


def recall(cache: Any, past: Any, batch: int) -> Tensor | None:
    """``[2, batch, 1]`` for the end of this cache; None if no patched model has filled it."""
    record = getattr(cache, _RECORD, None)
    if record is None or (isinstance(past, int) and past == 0):
        return None
    rows = record.shape[1]
    if batch % rows:
        # Someone has picked rows out of the layers by hand, which text survives.
        if torch.equal(record[0], record[1]):
            return None
        raise RopePatchError(
            f"The cache was filled with {rows} rows, but this call has {batch}. Choose its rows with "
            "cache.batch_select_indices, or start from an empty cache."
        )
    # `generate` repeats each row for its beams.
    return record[..., -1:] if batch == rows else record[..., -1:].repeat_interleave(batch // rows, 1)


def remember(cache: Any, past: int, positions: Tensor, real: Tensor | None) -> None:
    """Record the ``[4, batch, seq]`` positions of the columns that were just added after ``past`` others."""
    batch, length = positions.shape[1:]
    reached = torch.stack([positions[0], positions[1:].amax(0)])
    earlier = recall(cache, past, batch)
    if real is not None:
        reached = torch.where(real, reached, past - 1 if earlier is None else earlier + (past - 1))
    record = reached.cummax(2).values - torch.arange(past, past + length, device=positions.device)
    if past:
        old = record.new_zeros(2, batch, 1) if earlier is None else getattr(cache, _RECORD)
        old = old.repeat_interleave(batch // old.shape[1], 1)[..., :past]
        record = torch.cat([old, old[..., -1:].expand(-1, -1, past - old.shape[2]), record], 2)
    setattr(cache, _RECORD, record)


def _select(cache: Any, record: Tensor, indices: Any) -> Tensor:
    return record[:, indices.to(record.device) if isinstance(indices, Tensor) else indices]


def _reorder(cache: Any, record: Tensor, order: Tensor) -> Tensor:
    # As in `recall`, the rows may have been repeated or picked by hand since the record was made.
    copies, rest = divmod(len(order), record.shape[1])
    return record if rest else _select(cache, record, order // copies)


_EDITS: dict[str, Callable[..., Tensor]] = {
    "reorder_cache": _reorder,
    "batch_select_indices": _select,
    "batch_repeat_interleave": lambda cache, record, repeats: record.repeat_interleave(repeats, 1),
    "crop": lambda cache, record, *_: record[..., : int(cache.get_seq_length())],
    "reset": lambda cache, record: record[..., :0],
}


def install(module: ModuleType, ledger: Ledger) -> None:
    cache_class = require(module, "Cache")
    require(cache_class, "reorder_cache")
    follow_edits(cache_class, ledger)


def follow_edits(cache_class: type, ledger: Ledger) -> None:
    """Make the record follow whatever is done to the cache's rows and columns."""
    for name, edit in _EDITS.items():
        if name in vars(cache_class):
            ledger.wrap(cache_class, name, partial(_following, edit))


def _following(edit: Callable[..., Tensor], original: Function) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if (record := getattr(self, _RECORD, None)) is not None:
            record = edit(self, record, *args, *kwargs.values())
            setattr(self, _RECORD, record if record.numel() else None)
        return result

    return method
