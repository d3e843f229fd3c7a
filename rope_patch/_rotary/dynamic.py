"""Makes dynamic NTK scaling a function of the call alone. Stock keeps the frequencies of the longest call so far."""

import inspect
import sys
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.host import under_other_tracer
from rope_patch._models import Family, releases
from rope_patch._patching import Ledger, UpstreamChanged, require
from rope_patch._patching.ledger import Function
from rope_patch._patching.views import shallow_copy
from rope_patch._reporting import notices

# For each type of layer, the length that stock would be holding the frequencies of. It tells when stock would be wrong.
_held_on_stock: "weakref.WeakKeyDictionary[torch.nn.Module, dict[str | None, int]]" = weakref.WeakKeyDictionary()


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    rotary = require(module, family.class_name(family.rotary))
    state = {"rope_type", "max_seq_len_cached", "original_max_seq_len"}
    if missing := state.difference(inspect.unwrap(rotary.__init__).__code__.co_names):
        raise UpstreamChanged(f"{rotary.__name__} no longer keeps {', '.join(sorted(missing))}")
    ledger.wrap(rotary, "forward", _without_history)
    ledger.on_undo(_held_on_stock.clear)


def _without_history(forward: Function) -> Function:
    rescaled = torch.compiler.disable(_rescaled)

    def stateless(self: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer_type = None if isinstance(self.rope_type, str) else args[0] if args else kwargs.get("layer_type")
        kind = self.rope_type.get(layer_type, "") if isinstance(self.rope_type, dict) else self.rope_type
        if "dynamic" in kind and not under_other_tracer(position_ids):
            self = rescaled(self, kind, layer_type, position_ids, x.device)
        return forward(self, x, position_ids, *args, **kwargs)

    return stateless


def _rescaled(rotary: Any, kind: str, layer_type: str | None, position_ids: Tensor, device: torch.device) -> Any:
    """A twin with this call's frequencies, for one read where stock makes two. Threads do not share it."""
    rope_utils = sys.modules["transformers.modeling_rope_utils"]
    prefix, options = (f"{layer_type}_", {"layer_type": layer_type}) if layer_type else ("", {})
    reach, limit = position_ids.max() + 1, rotary.original_max_seq_len
    length = int(reach)
    held = int(max(rotary.max_seq_len_cached, getattr(rotary, f"{layer_type}_max_seq_len_cached", 0)))
    if length > limit:
        inv_freq = rope_utils.ROPE_INIT_FUNCTIONS[kind](rotary.config, device, seq_len=reach, **options)[0]
    else:
        inv_freq = getattr(rotary, f"{prefix}original_inv_freq" if held > limit else f"{prefix}inv_freq").to(device)
    history = _held_on_stock.setdefault(rotary, {})
    held = history.get(layer_type, held)
    if layer_type is None and releases.loses_dynamic_length(rope_utils):
        history[layer_type] = length if length > limit else held
    else:
        history[layer_type] = limit if length < limit else max(length, held)
    if history[layer_type] > max(length, limit):
        notices.repaired(
            "dynamic_ntk", "dynamic NTK would have kept a longer call's frequencies. Each call gets its own."
        )
    rope_type = {**rotary.rope_type, layer_type: "default"} if layer_type else "default"
    return shallow_copy(rotary, rope_type=rope_type, **{f"{prefix}inv_freq": inv_freq})
