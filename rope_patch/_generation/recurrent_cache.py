"""Refuses to continue from a recurrent or linear-attention state that does not belong to the cached tokens."""

from types import ModuleType
from typing import Any

from torch import Tensor

from rope_patch._batch.arguments import Arguments, tokens_of
from rope_patch._batch.host import is_traced
from rope_patch._batch.record import Batch
from rope_patch._errors import RopePatchError
from rope_patch._models import releases
from rope_patch._patching import Ledger, require
from rope_patch._patching.ledger import Function

_RECURRENT_LAYERS = frozenset({"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba"})
# Why the cache's state cannot be used, if it cannot.
_INVALID = "_rope_patch_invalid_state"


def install(cache_utils: ModuleType, ledger: Ledger) -> None:
    def build(original: Function) -> Function:
        def crop(cache: Any, *args: Any, **kwargs: Any) -> Any:
            if not releases.crop_leaves_state_behind(cache):
                return original(cache, *args, **kwargs)
            before, result = releases.length_of(cache), original(cache, *args, **kwargs)
            if releases.length_of(cache) != before:
                cause = "it was cropped, which this transformers does not do to that state. Use 5.27, or start again"
                setattr(cache, _INVALID, cause)
            return result

        return crop

    ledger.wrap(require(cache_utils, "Cache"), "crop", build)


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
    return getattr(model, "_is_stateful", False) or not _RECURRENT_LAYERS.isdisjoint(layer_types)


def guarded(arguments: Arguments, run: Function) -> Any:
    """Call any recurrent text model. Its state decays and its convolution moves on through padding after a token."""
    check(given := releases.cache_of(arguments))
    output, mask = run(), arguments.get("attention_mask")
    cache = given if given is not None or isinstance(output, Tensor) else releases.cache_of(output)
    if not isinstance(mask, Tensor) or mask.ndim != 2 or is_traced(mask):
        return output
    if hasattr(cache, "__dict__") and tokens_of(arguments).shape[1] > 1:
        cause = "it ran through padding that follows a token. Pad on the left, and start each turn with a new cache"
        setattr(cache, _INVALID, cause if ((mask[:, :-1] != 0) & (mask[:, 1:] == 0)).any() else None)
    return output


def note(model: Any, cache: Any, batch: Batch) -> None:
    """Mark the cache if padding entered the convolution's state, which holds the last few columns unmasked."""
    is_invalid = False
    if batch.attention_mask is not None:
        began = (
            batch.attention_mask.cumsum(1) + batch.past - (0 if batch.past_padding is None else batch.past_padding) > 0
        )
        is_invalid = bool((began & ~batch.attention_mask)[:, 1 - model.config.linear_conv_kernel_dim :].any())
    if cache is not None and (is_invalid or hasattr(cache, _INVALID)):
        cause = "a row ended in padding, or just after some. Pad on the left, and start each turn with a new cache"
        setattr(cache, _INVALID, cause if is_invalid else None)
