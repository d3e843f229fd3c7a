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

# Copies that do keep their history, and so tell when stock would have been wrong.
_as_on_stock: "weakref.WeakKeyDictionary[torch.nn.Module, torch.nn.Module]" = weakref.WeakKeyDictionary()


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    rotary = require(module, family.class_name(family.rotary))
    state = {"rope_type", "max_seq_len_cached", "original_max_seq_len"}
    if missing := state.difference(inspect.unwrap(rotary.__init__).__code__.co_names):
        raise Unsupported(f"{rotary.__name__} no longer keeps {', '.join(sorted(missing))}")
    ledger.wrap(rotary, "forward", _without_history)
    ledger.on_undo(_as_on_stock.clear)


def _without_history(forward: Function) -> Function:
    def stateless(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "dynamic" not in self.rope_type:
            return forward(self, *args, **kwargs)
        # Upstream's own update runs on a copy, which also keeps threads out of each other's way.
        fresh = _copy(self)
        # Some releases note the length under a prefixed name.
        if any(
            held > self.original_max_seq_len for name, held in vars(self).items() if name.endswith("seq_len_cached")
        ):
            fresh.inv_freq = self.original_inv_freq.to(self.inv_freq.device, copy=True)
            fresh.max_seq_len_cached = self.original_max_seq_len
        tables = forward(fresh, *args, **kwargs)
        if not torch.compiler.is_compiling():
            stock = _as_on_stock.get(self)
            if stock is None or stock.inv_freq.device != fresh.inv_freq.device:
                stock = _as_on_stock[self] = _copy(self)
            if not torch.equal(forward(stock, *args, **kwargs)[0], tables[0]):
                message = "dynamic NTK would have kept a longer call's frequencies. Each call gets its own."
                _notices.repaired("dynamic_ntk", message)
        return tables

    return stateless


def _copy(rotary: Any) -> Any:
    twin = copy.copy(rotary)
    twin._buffers = dict(rotary._buffers)
    return twin
