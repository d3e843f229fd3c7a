"""Makes transformers' mask builders use our boundaries instead of guessing their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rope_patch._integrations.transformers.boundaries.batch import Boundaries, cache_of
from rope_patch._integrations.transformers.boundaries.varlen import Layout, Varlen
from rope_patch._patching.ledger import Function
from rope_patch._positions.boundaries import row_ends


class MaskRequest:
    """Stands in for the attention mask between the text model's forward and its mask builders.

    The builders are handed nothing else that could carry the boundaries. Code that does not expect this fails at
    once, where an ordinary mask would let samples mix in silence.
    """

    def __init__(self, mask: Tensor | None, boundaries: Boundaries, varlen: Varlen | None) -> None:
        self.mask = mask
        self.boundaries = boundaries
        self.varlen = varlen


def causal(build: Function, sliding: bool) -> Function:
    def build_mask(*args: Any, **kwargs: Any) -> Any:
        request = kwargs.get("attention_mask")
        if not isinstance(request, MaskRequest):
            return build(*args, **kwargs)
        boundaries, config = request.boundaries, kwargs["config"]
        flash = "flash" in config._attn_implementation
        if not flash and not boundaries.traced:
            _compare_with_stock(request, kwargs)
        if request.varlen is not None:
            layout = _layout(request.varlen, boundaries, config.sliding_window if sliding else None)
            if layout is not None:
                return layout
        kwargs.update(attention_mask=request.mask, position_ids=None)
        if boundaries.packed and not flash:
            kwargs["and_mask_function"] = _same_sample(boundaries)
        return build(*args, **kwargs)

    return build_mask


def padding_only(build: Function) -> Function:
    """For the builders of linear attention's mask, which says nothing of boundaries."""

    def build_mask(*args: Any, **kwargs: Any) -> Any:
        return build(*[_plain(each) for each in args], **{name: _plain(each) for name, each in kwargs.items()})

    return build_mask


def _plain(argument: Any) -> Any:
    return argument.mask if isinstance(argument, MaskRequest) else argument


def _layout(kernel: Varlen, boundaries: Boundaries, window: int | None) -> Layout | None:
    """None where only the dense mask gives stock's values at the padding."""
    real, ends = boundaries.real, None
    window = window if window is not None and window < boundaries.starts.shape[1] else None
    if real is not None and not boundaries.packed:
        stops = real[:, :-1] & ~real[:, 1:]
        holes, right_padded = torch.stack([(stops.sum(1) + real[:, -1] > 1).any(), stops.any()]).tolist()
        if holes or (right_padded and window is not None):
            return None
        ends = row_ends(real) if right_padded else None
    return Layout(kernel, boundaries.lay_end_to_end(), (-1 if window is None else window - 1, 0), ends)


def _same_sample(boundaries: Boundaries) -> Callable[..., Tensor]:
    sample, past = boundaries.sample, boundaries.past
    last = sample.shape[1] - 1
    # Cached tokens belong to a row's first sample. One that restarts above 0 follows them too, as in prefix tuning.
    follows_cache = sample == 0
    if boundaries.positions is not None:
        first_positions = torch.zeros_like(boundaries.positions).scatter_add(
            1, sample, boundaries.positions * boundaries.starts
        )
        follows_cache = follows_cache | (first_positions.gather(1, sample) > 0)

    def allowed(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        # Keys outside this batch are in the cache, or are a static cache's empty slots, which causality hides.
        query_column, key_column = (query - past).clamp(0, last), (key - past).clamp(0, last)
        same = sample[row, query_column] == sample[row, key_column]
        return torch.where(key < past, follows_cache[row, query_column], same)

    return allowed


def _compare_with_stock(request: MaskRequest, arguments: dict[str, Any]) -> None:
    boundaries, positions = request.boundaries, arguments.get("position_ids")
    # Stock looks for packing only when there is neither mask nor cache, and takes any step but +1 for a boundary.
    if request.mask is None and cache_of(arguments) is None and positions is not None:
        jumps = (positions.diff(dim=-1) != 1).to(boundaries.starts.device)
        if not (jumps != boundaries.starts[:, 1:]).any():
            return
        if (jumps & ~boundaries.starts[:, 1:]).any():
            boundaries.repaired(
                "false boundary",
                "transformers would have cut a sample in two where its position ids have a gap or an image. Only a "
                "restart begins a new sample, so it is kept whole.",
            )
            return
    if boundaries.packed:
        report_mixing(boundaries)


def report_mixing(boundaries: Boundaries) -> None:
    boundaries.repaired(
        "packed samples",
        "this batch packs several samples into a row, and transformers would have let them attend to each other. "
        "Each now sees only itself.",
    )
