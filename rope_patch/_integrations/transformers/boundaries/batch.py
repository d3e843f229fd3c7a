"""Reads the boundaries of one batch from the arguments of a text model's forward."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from rope_patch import _notices
from rope_patch._errors import RopePatchError
from rope_patch._positions.boundaries import Segments, check_offsets, sample_starts, starts_from_offsets

# Boundaries travel in the layers' keyword arguments, which checkpointing keeps for the backward pass.
KEYWORD = "rope_patch_boundaries"


class Boundaries:
    """Where the samples of one forward pass lie. Not a dataclass, which FSDP would copy for each layer."""

    def __init__(
        self, starts: Tensor, real: Tensor | None, positions: Tensor | None, past: int | Tensor, may_be_packed: bool
    ) -> None:
        self.starts = starts
        # False at padding; None when there is none.
        self.real = real
        self.positions = positions
        # How many tokens the cache holds.
        self.past = past
        # Which sample of its row each token is in. Padding goes with a neighbour.
        self.sample = (starts.cumsum(1) - 1).clamp(min=0)
        self.segments: Segments | None = None
        self._repaired: list[str] = []

        # A traced batch has no values to look at, so if it may be packed it is handled as packed.
        self.traced = is_traced(starts)
        self.packed, self.most_in_a_row, self.count = may_be_packed, starts.shape[1], starts.numel()
        if not self.traced:
            per_row = starts.sum(1)
            padding = per_row.new_zeros(()) if real is None else (~real).sum()
            self.most_in_a_row, self.count, pads = torch.stack([per_row.max(), per_row.sum(), padding]).tolist()
            self.packed = self.most_in_a_row > 1
            self.real = real if pads else None

    def lay_end_to_end(self) -> Segments:
        if self.segments is None:
            self.segments = Segments.of(self.starts, self.real, self.starts.shape[1] if self.traced else None)
        return self.segments

    def repaired(self, kind: str, message: str) -> None:
        """Count the batch once, however many layers find the same fault."""
        if not self.traced and not torch.compiler.is_compiling() and kind not in self._repaired:
            self._repaired.append(kind)
            _notices.repaired(kind, message)


def is_traced(tensor: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or tensor.is_meta
        or isinstance(tensor, FakeTensor)
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def cache_of(arguments: Mapping[str, Any]) -> Any:
    for name in ("cache", "past_key_values", "cache_params"):
        if arguments.get(name) is not None:
            return arguments[name]
    return None


def read(arguments: Mapping[str, Any], tokens: Tensor, mask: Tensor | None) -> Boundaries | None:
    """The boundaries of ``tokens`` (ids or embeddings) under a 2-D mask; None if the shapes are beyond repair."""
    batch, length = tokens.shape[:2]
    cache = cache_of(arguments)
    past = 0 if cache is None else cache.get_seq_length()
    if isinstance(past, Tensor):  # static caches update it in place, and some give it an axis
        past = past.reshape(()).clone()

    positions = _text_positions(arguments.get("position_ids"))
    if positions is not None:
        if positions.shape[1] != length or positions.shape[0] not in (1, batch):
            return None
        positions = positions.to(tokens.device).expand(batch, length)
    real = None
    if mask is not None:
        if mask.shape[0] != batch or mask.shape[1] < length:
            return None
        real = mask.to(tokens.device) != 0
        if mask.shape[1] > length:
            real = real[:, (torch.arange(length, device=real.device) + past).clamp(max=mask.shape[1] - 1)]

    if (offsets := arguments.get("cu_seq_lens_q")) is not None:
        if not is_traced(offsets):
            _check(offsets, arguments.get("cu_seq_lens_k"), batch, length)
        starts = starts_from_offsets(offsets.to(tokens.device), batch, length, real)
    elif positions is not None:
        starts = sample_starts(positions, real)
    else:
        starts = sample_starts(torch.arange(length, device=tokens.device).expand(batch, length), real)
    boundaries = Boundaries(starts, real, positions, past, may_be_packed=offsets is not None or positions is not None)
    longest = arguments.get("max_length_q")
    if boundaries.traced and offsets is not None and real is None and isinstance(longest, int):
        # A collator's own figures are the only segments that a graph can have without reading its values.
        boundaries.segments, boundaries.count = Segments(offsets.int(), longest), offsets.shape[0] - 1
    return boundaries


def _text_positions(position_ids: Tensor | None) -> Tensor | None:
    if position_ids is None or position_ids.ndim == 2:
        return position_ids
    # Rows (text, t, h, w). The last three stand still and fall back within an image, so they never count.
    return position_ids[0] if position_ids.ndim == 3 and position_ids.shape[0] == 4 else None


def _check(query_offsets: Tensor, key_offsets: Tensor | None, batch: int, length: int) -> None:
    if query_offsets.ndim != 1 or query_offsets.is_floating_point():
        raise RopePatchError(
            f"cu_seq_lens_q is {query_offsets.dtype} of shape {list(query_offsets.shape)}. Pass one row of integers: "
            "the cumulative sample lengths over the flattened batch."
        )
    offsets = query_offsets.tolist()
    check_offsets(offsets, batch, length)
    if key_offsets is not None and key_offsets is not query_offsets and key_offsets.tolist() != offsets:
        raise RopePatchError(
            "cu_seq_lens_k differs from cu_seq_lens_q, but without a cache the keys are the same tokens as the "
            "queries. Pass the same boundaries for both."
        )
