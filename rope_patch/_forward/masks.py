"""Makes transformers' mask builders use the batch's boundaries instead of guessing their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rope_patch._forward.handoff import Handoff
from rope_patch._models import releases
from rope_patch._patching.ledger import Function

# Each causal mask builder, and whether it has a sliding window.
CAUSAL_BUILDERS = {"create_causal_mask": False, "create_sliding_window_causal_mask": True}
_OVERLAYS = ("or_mask_function", "and_mask_function", "block_sequence_ids")


class VarlenMask:
    """What an sdpa layer gets in place of a dense mask. Code that does not expect it fails at once."""

    def __init__(self, handoff: Handoff, window: int | None) -> None:
        self.handoff = handoff
        # How many tokens back and ahead each one sees; -1 is all of them.
        self.window = (-1 if window is None else window - 1, 0)


def causal(build: Function, sliding: bool) -> Function:
    def build_mask(*args: Any, **kwargs: Any) -> Any:
        handoff = kwargs.get("attention_mask")
        if not isinstance(handoff, Handoff):
            return build(*args, **kwargs)
        batch, config, position_ids = handoff.batch, kwargs["config"], kwargs.get("position_ids")
        kwargs.update(attention_mask=handoff.mask, position_ids=None)
        if handoff.flat is not None:
            releases.resize_for_mask(kwargs, batch.rows, batch.length)
        if "flash" in config._attn_implementation:
            return build(*args, **kwargs)
        # Stock looks for packing only when there is neither mask nor cache, and takes any step but +1 for a boundary.
        stock_cuts = handoff.mask is None and releases.cache_of(kwargs) is None and position_ids is not None
        stock_cuts = stock_cuts and handoff.position_ids is not None
        if batch.is_on_host:
            _compare_with_stock(handoff, stock_cuts)
        window = config.sliding_window if sliding and (config.sliding_window or batch.length) < batch.length else None
        # Only the dense mask gives stock's values at right padding under a window.
        plainly_causal = all(kwargs.get(name) is None for name in _OVERLAYS)
        fits = plainly_causal and (sliding or not handoff.varlen_needs_window)
        if handoff.varlen is not None and fits and (window is None or handoff.row_ends is None):
            return VarlenMask(handoff, window)
        if handoff.as_stock and handoff.flat is None:
            kwargs["position_ids"] = position_ids
        elif batch.packed or (stock_cuts and batch.unclear is not None):
            kwargs["and_mask_function"] = _same_sample(handoff, stock_cuts, kwargs.get("and_mask_function"))
        handoff.built_masks.append(mask := build(*args, **kwargs))
        return mask

    return build_mask


def padding_only(build: Function) -> Function:
    """For the builders of masks that say nothing of boundaries, such as linear attention's."""

    def build_mask(*args: Any, **kwargs: Any) -> Any:
        return build(*[_plain(each) for each in args], **{name: _plain(each) for name, each in kwargs.items()})

    return build_mask


def _plain(argument: Any) -> Any:
    if not isinstance(argument, Handoff):
        return argument
    return argument.mask if argument.flat is None else None


def _compare_with_stock(handoff: Handoff, stock_cuts: bool) -> None:
    batch = handoff.batch
    if stock_cuts:
        starts = batch.first_tokens()
        # Where the caller gave no position ids, those of an image are what stock would cut at.
        false_cuts = batch.positions is None and any((placed.blocks.sizes > 1).any() for placed in batch.media)
        jumps = torch.zeros_like(starts) if batch.jumps is None else batch.jumps
        starts = starts if batch.unclear is None else starts | (jumps & batch.unclear)
        if false_cuts or (jumps & ~starts).any():
            handoff.repairing(
                "false boundary",
                "transformers would have cut a sample in two where its position ids have a gap or an image. Only a "
                "restart begins a new sample, so it is kept whole.",
            )
            return
        handoff.as_stock = torch.equal(jumps[:, 1:], starts[:, 1:])
    if batch.packed and not handoff.as_stock:
        report_mixing(handoff)


def report_mixing(handoff: Handoff) -> None:
    handoff.repairing(
        "packed samples",
        "this batch packs several samples into a row, and transformers would have let them attend to each other. "
        "Each now sees only itself.",
    )


def _same_sample(handoff: Handoff, stock_cuts: bool, also: Function | None) -> Callable[..., Tensor]:
    batch, sample = handoff.batch, handoff.number_samples()
    past, last = batch.past, batch.length - 1
    # Cached tokens belong to a row's first sample. One that restarts above 0 follows them too, as in prefix tuning.
    follows_cache = sample == 0
    if (positions := batch.on_device(batch.positions)) is not None:
        first_positions = torch.zeros_like(positions).scatter_add(1, sample, positions * handoff.starts)
        follows_cache = follows_cache | (first_positions.gather(1, sample) > 0)
    if stock_cuts and batch.unclear is not None and batch.jumps is not None:
        sample = sample + batch.on_device(batch.jumps & batch.unclear).cumsum(1)

    def allowed(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        # Keys outside this batch are in the cache, or are a static cache's empty slots, which causality hides.
        query_column, key_column = (query - past).clamp(0, last), (key - past).clamp(0, last)
        same = sample[row, query_column] == sample[row, key_column]
        same = torch.where(key < past, follows_cache[row, query_column], same)
        return same if also is None else same & also(row, head, query, key)

    return allowed
