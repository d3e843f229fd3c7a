"""Refuses to continue from a recurrent or linear-attention state that does not belong to the cached tokens."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.arguments import Arguments, tokens_of
from rope_patch._batch.host import is_traced
from rope_patch._batch.record import Batch
from rope_patch._errors import RopePatchError
from rope_patch._models import releases
from rope_patch._patching import Ledger, require
from rope_patch._patching.ledger import Function

_RECURRENT_LAYERS = frozenset({"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba"})
_ATTENTION_LAYERS = frozenset({"attention", "full_attention", "sliding_attention"})
# Why the cache's state cannot be used, if it cannot.
_INVALID = "_rope_patch_invalid_state"
# For each row, whether that holds for it. None stands for all rows.
_INVALID_ROWS = "_rope_patch_invalid_rows"


def install(cache_utils: ModuleType, ledger: Ledger) -> None:
    def build(original: Function) -> Function:
        def crop(cache: Any, *args: Any, **kwargs: Any) -> Any:
            if not releases.crop_leaves_state_behind(cache):
                return original(cache, *args, **kwargs)
            before, result = releases.length_of(cache), original(cache, *args, **kwargs)
            if releases.length_of(cache) != before:
                cause = "it was cropped, which this transformers does not do to that state. Use 5.27, or start again"
                _mark(cache, cause, None)
            return result

        return crop

    ledger.wrap(require(cache_utils, "Cache"), "crop", build)

    def follow_rows(original: Function) -> Function:
        def reorder_cache(cache: Any, beam_idx: Tensor) -> Any:
            result = original(cache, beam_idx)
            # A model's own cache class may keep a state that this method does not reorder.
            if (rows := getattr(cache, _INVALID_ROWS, None)) is not None and type(cache) is cache_utils.DynamicCache:
                _mark(cache, getattr(cache, _INVALID), rows[beam_idx.to(rows.device)])
            return result

        return reorder_cache

    def forget_rows(original: Function) -> Function:
        def change_rows(cache: Any, *args: Any, **kwargs: Any) -> Any:
            vars(cache).pop(_INVALID_ROWS, None)
            return original(cache, *args, **kwargs)

        return change_rows

    ledger.wrap(cache_utils.Cache, "reorder_cache", follow_rows)
    for method in ("batch_select_indices", "batch_repeat_interleave"):
        ledger.wrap(cache_utils.Cache, method, forget_rows)


def _mark(cache: Any, cause: str, rows: Tensor | None) -> None:
    is_invalid = rows is None or bool(rows.any())
    setattr(cache, _INVALID, cause if is_invalid else None)
    setattr(cache, _INVALID_ROWS, rows if is_invalid else None)


def check(cache: Any) -> None:
    if (cause := getattr(cache, _INVALID, None)) and _has_state(cache):
        raise RopePatchError(
            f"The recurrent or linear-attention state in this cache does not match its tokens: {cause}."
        )


def _has_state(cache: Any) -> bool:
    """False once the cache has been reset. Some caches of recurrent states alone count no tokens."""
    if hasattr(cache, "get_seq_length") and releases.length_of(cache):
        return True
    has_state = getattr(cache, "has_previous_state", not hasattr(cache, "get_seq_length"))
    return bool(has_state() if callable(has_state) else has_state)


def has_recurrent_layers(model: Any) -> bool:
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    is_stateful = getattr(model, "_is_stateful", False)
    # A hybrid may be built with only attention layers. But some releases call Falcon-H1's mixed layers that too.
    if is_stateful and layer_types and _ATTENTION_LAYERS.issuperset(layer_types):
        return any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
    return is_stateful or not _RECURRENT_LAYERS.isdisjoint(layer_types)


def guarded(arguments: Arguments, run: Function) -> Any:
    """Call any recurrent text model. Its state decays and its convolution moves on through padding after a token."""
    check(given := releases.cache_of(arguments))
    output, mask = run(), arguments.get("attention_mask")
    cache = given if given is not None or isinstance(output, Tensor) else releases.cache_of(output)
    if not isinstance(mask, Tensor) or mask.ndim != 2 or is_traced(mask):
        return output
    if hasattr(cache, "__dict__") and tokens_of(arguments).shape[1] > 1:
        cause = "it ran through padding that follows a token. Pad on the left, and start each turn with a new cache"
        _mark(cache, cause, ((mask[:, :-1] != 0) & (mask[:, 1:] == 0)).any(1))
    return output


def note(model: Any, cache: Any, batch: Batch) -> None:
    """Mark the cache if padding entered the convolution's state, which holds the last few columns unmasked."""
    rows = torch.zeros(0, dtype=torch.bool, device="cpu")
    if batch.attention_mask is not None:
        began = (
            batch.attention_mask.cumsum(1) + batch.past - (0 if batch.past_padding is None else batch.past_padding) > 0
        )
        rows = (began & ~batch.attention_mask)[:, 1 - model.config.linear_conv_kernel_dim :].any(1)
    if cache is not None and (hasattr(cache, _INVALID) or rows.any()):
        cause = "a row ended in padding, or just after some. Pad on the left, and start each turn with a new cache"
        _mark(cache, cause, rows)
