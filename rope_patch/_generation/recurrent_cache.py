"""Refuses to continue from a linear-attention state that does not belong to the cached tokens."""

from types import ModuleType
from typing import Any

from rope_patch._batch.record import Batch
from rope_patch._errors import RopePatchError
from rope_patch._models import releases
from rope_patch._patching import Ledger, require
from rope_patch._patching.ledger import Function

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
    if (cause := getattr(cache, _INVALID, None)) and cache.get_seq_length():
        raise RopePatchError(f"The linear-attention state in this cache does not match its tokens: {cause}.")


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
