"""Makes dynamic NTK scaling a function of the call alone. Stock keeps the frequencies of the longest call so far."""

import inspect
import sys
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch import _notices
from rope_patch._integrations.transformers import releases
from rope_patch._patching import Ledger, Unsupported, require
from rope_patch._patching.ledger import Function
from rope_patch._patching.views import twin
from rope_patch._registry import Family
from rope_patch._tracing import under_other_tracer

# The length that stock would be holding the frequencies of, which tells when it would have been wrong.
_held_on_stock: "weakref.WeakKeyDictionary[torch.nn.Module, int]" = weakref.WeakKeyDictionary()


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    rotary = require(module, family.class_name(family.rotary))
    state = {"rope_type", "max_seq_len_cached", "original_max_seq_len"}
    if missing := state.difference(inspect.unwrap(rotary.__init__).__code__.co_names):
        raise Unsupported(f"{rotary.__name__} no longer keeps {', '.join(sorted(missing))}")
    ledger.wrap(rotary, "forward", _without_history)
    ledger.on_undo(_held_on_stock.clear)


def _without_history(forward: Function) -> Function:
    rescaled = torch.compiler.disable(_rescaled)

    def stateless(self: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if "dynamic" in self.rope_type and not under_other_tracer(position_ids):
            self = rescaled(self, position_ids, x.device)
        return forward(self, x, position_ids, *args, **kwargs)

    return stateless


def _rescaled(rotary: Any, position_ids: Tensor, device: torch.device) -> Any:
    """A twin with this call's frequencies, for one read where stock makes two. Threads do not share it."""
    rope_utils = sys.modules["transformers.modeling_rope_utils"]
    reach, limit = position_ids.max() + 1, rotary.original_max_seq_len
    length, held = int(reach), max(int(value) for name, value in vars(rotary).items() if name.endswith("_len_cached"))
    if length > limit:
        inv_freq = rope_utils.ROPE_INIT_FUNCTIONS[rotary.rope_type](rotary.config, device, seq_len=reach)[0]
    else:
        inv_freq = rotary.original_inv_freq.to(device) if held > limit else rotary.inv_freq
    held = _held_on_stock.get(rotary, held)
    if releases.loses_dynamic_length(rope_utils):
        on_stock = length if length > limit else held
    else:
        on_stock = limit if length < limit else max(length, held)
    _held_on_stock[rotary] = on_stock
    if on_stock > max(length, limit):
        _notices.repaired(
            "dynamic_ntk", "dynamic NTK would have kept a longer call's frequencies. Each call gets its own."
        )
    return twin(rotary, inv_freq=inv_freq, rope_type="default")
