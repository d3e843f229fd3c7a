"""Makes dynamic NTK scaling depend on the current call only. Transformers keeps the longest call's frequencies."""

import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.host import under_other_tracer
from rope_patch._models import releases
from rope_patch._patching.views import shallow_copy
from rope_patch._reporting import notices

# For each layer type, the length whose frequencies the unpatched embedding would hold. It shows when to count a repair.
unpatched_lengths: "weakref.WeakKeyDictionary[torch.nn.Module, dict[str | None, int]]" = weakref.WeakKeyDictionary()


def dynamic_call(rotary: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...] | None:
    """The arguments for `for_this_call`, or None if this forward pass uses no dynamic scaling."""
    layer_type = None if isinstance(rotary.rope_type, str) else args[0] if args else kwargs.get("layer_type")
    kind = rotary.rope_type.get(layer_type, "") if isinstance(rotary.rope_type, dict) else rotary.rope_type
    if "dynamic" not in kind or under_other_tracer(position_ids):
        return None
    return kind, layer_type, position_ids, x.device


def for_this_call(rotary: Any, kind: str, layer_type: str | None, position_ids: Tensor, device: torch.device) -> Any:
    """A shallow copy with this call's frequencies, which threads do not share. It syncs to the host once, not twice."""
    rope_utils = sys.modules["transformers.modeling_rope_utils"]
    prefix, options = (f"{layer_type}_", {"layer_type": layer_type}) if layer_type else ("", {})
    seq_len, limit = position_ids.max() + 1, rotary.original_max_seq_len
    length = int(seq_len)
    cached_length = int(max(rotary.max_seq_len_cached, getattr(rotary, f"{layer_type}_max_seq_len_cached", 0)))
    if length > limit:
        inv_freq = rope_utils.ROPE_INIT_FUNCTIONS[kind](rotary.config, device, seq_len=seq_len, **options)[0]
    else:
        inv_freq = getattr(rotary, f"{prefix}original_inv_freq" if cached_length > limit else f"{prefix}inv_freq").to(
            device
        )
    history = unpatched_lengths.setdefault(rotary, {})
    cached_length = history.get(layer_type, cached_length)
    if layer_type is None and releases.loses_dynamic_length(rope_utils):
        history[layer_type] = length if length > limit else cached_length
    else:
        history[layer_type] = limit if length < limit else max(length, cached_length)
    if history[layer_type] > max(length, limit):
        notices.repaired(
            "dynamic_ntk", "dynamic NTK would have kept a longer call's frequencies. Each call gets its own."
        )
    rope_type = {**rotary.rope_type, layer_type: "default"} if layer_type else "default"
    return shallow_copy(rotary, rope_type=rope_type, **{f"{prefix}inv_freq": inv_freq})
