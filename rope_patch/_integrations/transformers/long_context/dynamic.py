"""Makes dynamic NTK scaling a function of the call alone. Stock keeps the frequencies of the longest call so far."""

import copy
import inspect
import weakref
from types import ModuleType
from typing import Any

import torch

from rope_patch import _notices
from rope_patch._patching import Ledger, Unsupported, require
from rope_patch._patching.ledger import Function
from rope_patch._registry import Family

# The length whose frequencies stock would be holding, which tells whether it would have been wrong.
_stock_length: "weakref.WeakKeyDictionary[torch.nn.Module, int]" = weakref.WeakKeyDictionary()


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    rotary = require(module, family.class_name(family.rotary))
    state = {"rope_type", "max_seq_len_cached", "original_max_seq_len"}
    if missing := state.difference(inspect.unwrap(rotary.__init__).__code__.co_names):
        raise Unsupported(f"{rotary.__name__} no longer keeps {', '.join(sorted(missing))}")
    ledger.wrap(rotary, "forward", _without_history)
    ledger.on_undo(_stock_length.clear)


def _without_history(forward: Function) -> Function:
    def stateless(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "dynamic" not in self.rope_type:
            return forward(self, *args, **kwargs)
        # Upstream's own update runs on a copy, which also keeps threads out of each other's way.
        scratch = copy.copy(self)
        scratch._buffers = dict(self._buffers)
        if self.max_seq_len_cached > self.original_max_seq_len:
            scratch.inv_freq = self.original_inv_freq.to(self.inv_freq.device)
            scratch.max_seq_len_cached = self.original_max_seq_len
        tables = forward(scratch, *args, **kwargs)
        if not torch.compiler.is_compiling():
            _compare_with_stock(self, kwargs["position_ids"] if "position_ids" in kwargs else args[1])
        return tables

    return stateless


def _compare_with_stock(rotary: Any, position_ids: torch.Tensor) -> None:
    length, held = int(position_ids.max()) + 1, _stock_length.get(rotary, int(rotary.max_seq_len_cached))
    if rotary.original_max_seq_len <= length < held:
        _notices.repaired(
            "dynamic_ntk",
            f"dynamic NTK scaling would have given these {length:,} positions the frequencies of an earlier call "
            f"of {held:,}. Each call now gets its own.",
        )
    else:
        _stock_length[rotary] = max(length, rotary.original_max_seq_len)
