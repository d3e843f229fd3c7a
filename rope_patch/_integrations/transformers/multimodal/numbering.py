"""The positions of one call, from its own tokens, mask, grids and cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rope_patch import _notices
from rope_patch._integrations.transformers.multimodal.cache import cache_in, recall
from rope_patch._integrations.transformers.multimodal.layout import Inputs, Layout, read_layout, report_repairs
from rope_patch._integrations.transformers.multimodal.release import Release
from rope_patch._positions.boundaries import sample_starts
from rope_patch._positions.mrope import mrope_positions
from rope_patch._positions.tokens import tokens_of


@dataclass
class Chunk:
    """The tokens that one call adds to what its cache holds."""

    batch: int
    length: int
    device: torch.device
    cache: Any
    # A static cache counts in a tensor.
    past: Any
    mask: Any

    def real(self) -> Tensor | None:
        """``[batch, length]``, False at padding."""
        mask = self.mask.get("full_attention") if isinstance(self.mask, dict) else self.mask
        if not isinstance(mask, Tensor):
            return None
        if mask.ndim == 2:
            return mask[:, -self.length :].to(self.device) != 0
        if mask.ndim != 4 or mask.shape[2] != self.length or not isinstance(self.past, int):
            return None
        # A real token attends to itself.
        own = mask[:, 0].diagonal(self.past, 1, 2).to(self.device)
        real = own > torch.finfo(own.dtype).min if own.is_floating_point() else own != 0
        return real.expand(self.batch, -1) if real.shape[1] == self.length else None


def chunk_of(inputs: Inputs) -> Chunk:
    tokens = tokens_of(inputs)
    cache = cache_in(inputs)
    past = 0 if cache is None else cache.get_seq_length()
    if isinstance(past, Tensor) and inputs.get("cache_position") is not None:
        # An older static cache counts its first row's non-zero keys, and those of padding may be zero.
        past = inputs["cache_position"][0]
    return Chunk(tokens.shape[0], tokens.shape[1], tokens.device, cache, past, inputs.get("attention_mask"))


def text_positions(chunk: Chunk, pad: int, skip_padding: bool, given: Tensor | None = None) -> Tensor:
    """``[4, batch, length]`` as if the chunk were all text, with no host sync.

    Args:
        skip_padding: Whether padding takes up no position.
        given: The caller's 2-D position ids.
    """
    ahead = recall(chunk.cache, chunk.past, chunk.batch)
    if given is not None and ahead is None:
        return given.expand(4, chunk.batch, -1)
    columns = torch.arange(chunk.length, device=chunk.device) + chunk.past
    real = chunk.real() if skip_padding or ahead is not None else None
    text = columns.expand(chunk.batch, -1) if real is None else real.cumsum(1) + (chunk.past - 1)
    if ahead is not None:
        text, mrope = text + ahead.to(chunk.device)
        positions = torch.stack([text, mrope, mrope, mrope])
    else:
        if real is not None and isinstance(chunk.mask, Tensor) and chunk.mask.ndim == 2:
            text = text - (chunk.mask[:, : -chunk.length] == 0).sum(1, keepdim=True).to(chunk.device)
        positions = text.expand(4, -1, -1)
    if given is not None:
        # Ids that merely count on need the cache's delta. Any others have it already, or mean something else.
        counting = ((given == text) | (given == columns)) & (positions[1] != text)
        return torch.where((counting if real is None else counting | ~real).all(1, keepdim=True), positions, given)
    return positions if real is None else positions.masked_fill(~real, pad)


def media_positions(
    model: Any, release: Release, inputs: Inputs, chunk: Chunk, given: Tensor | None = None
) -> tuple[Tensor, Layout]:
    """``[4, batch, length]`` for a chunk with images or videos, after checking them."""
    real = chunk.real()
    starts = None if given is None else sample_starts(given.expand(chunk.batch, -1), real)
    layout = read_layout(model, release, inputs, real, starts)
    if given is None and inputs.get("input_ids") is not None:
        report_repairs(layout, release)
    else:
        cause = "inputs_embeds" if given is None else "2-D position_ids"
        _notices.repaired("flat_positions", f"with {cause}, images would be numbered like text. They get M-RoPE.")
    own, _ = mrope_positions(layout.tokens, layout.media, chunk.device, starts=layout.starts, pad=release.pad)
    if given is None and chunk.cache is None:
        return own, layout
    return text_positions(chunk, release.pad, True, given) + (own - own[0]), layout


def publish_deltas(model: Any, release: Release, chunk: Chunk, positions: Tensor) -> None:
    """Keep `rope_deltas` as stock would, for the code that reads it. Nothing here does."""
    real = chunk.real()
    mrope = positions[1:].amax(0)
    following = (mrope if real is None else mrope.masked_fill(~real, -1)).amax(1, keepdim=True) + 1
    model.rope_deltas = following - _counted_tokens(release, chunk, chunk.length)


def report_stale_deltas(model: Any, release: Release, chunk: Chunk, *, stock_trips: bool = False) -> None:
    """Count a chunk of text that stock would number wrongly from the model's `rope_deltas`. May cost a host sync.

    Args:
        stock_trips: Whether stock fails here even with the right deltas.
    """
    stock = getattr(model, "rope_deltas", None)
    ahead = recall(chunk.cache, chunk.past, chunk.batch)
    if stock is None or ahead is None:
        return
    if not stock_trips and chunk.batch % len(stock) == 0:
        stock = stock.to(chunk.device).repeat_interleave(chunk.batch // len(stock), 0)
        if (stock + _counted_tokens(release, chunk, 0) == ahead[1] + chunk.past).all():
            return
    _notices.repaired(
        "stale_deltas", "the rope_deltas kept on the model did not fit a cached request. The cache's own are used."
    )


def _counted_tokens(release: Release, chunk: Chunk, columns: int) -> Any:
    """What this release adds a delta to, after the cache and so many columns of the chunk."""
    if release.deltas_count_padding or not isinstance(chunk.mask, Tensor) or chunk.mask.ndim != 2:
        return chunk.past + columns
    mask = chunk.mask[:, : chunk.mask.shape[1] - chunk.length + columns].to(chunk.device)
    return chunk.past + columns - (mask == 0).sum(1, keepdim=True)
