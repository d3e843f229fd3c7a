"""Gives a model a batch's tokens in another arrangement, and puts what it returns back in the batch's own."""

import copy
import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.arguments import IGNORED_LABEL, Arguments
from rope_patch._batch.media import MODALITIES
from rope_patch._batch.record import Batch
from rope_patch._batch.segments import Segments

# Linear attention pads each row to whole chunks of 64 tokens, which would swamp much narrower ones.
_LEAST_WIDTH = 256
# Its memory grows with the padding too.
_MOST_GROWTH = 1.25


@dataclass(frozen=True)
class Rows:
    """An arrangement, on the host."""

    # The token of the flattened batch that each place holds. Padding repeats its row's last one.
    sources: Tensor
    attention_mask: Tensor

    @classmethod
    def of(cls, segments: Segments, chosen: Tensor | slice = slice(None)) -> "Rows":
        """A right-padded row for each of these segments."""
        first, lengths = segments.cu_seqlens[:-1, None].long()[chosen], segments.cu_seqlens.diff()[chosen, None]
        columns = torch.arange(int(lengths.max()), device="cpu")
        sources = first + columns.minimum(lengths - 1)
        return cls(sources if segments.indices is None else segments.indices[sources], columns < lengths)


def by_length(segments: Segments) -> list[Rows]:
    """Groups of rows, none of which is more than half padding."""
    sizes = segments.cu_seqlens.diff().double().log2().ceil()
    return [Rows.of(segments, sizes == size) for size in sizes.unique()]


def side_by_side(segments: Segments, now: int) -> Rows | None:
    """Whole segments, in their order, dealt into even rows. None if no more rows than ``now`` can be filled well."""
    lengths = segments.cu_seqlens.diff().numpy()
    total = int(lengths.sum())
    count = -(-total // max(segments.max_seqlen, _LEAST_WIDTH))
    while count > now:
        loads, row_of = [(0, row) for row in range(count)], np.empty_like(lengths)
        for segment in np.argsort(-lengths, kind="stable").tolist():
            load, row_of[segment] = loads[0]
            heapq.heapreplace(loads, (load + int(lengths[segment]), loads[0][1]))
        if count * (width := max(loads)[0]) <= _MOST_GROWTH * total:
            attention_mask = (
                torch.arange(width, device="cpu") < torch.from_numpy(np.bincount(row_of, lengths, count))[:, None]
            )
            tokens = torch.from_numpy(row_of.repeat(lengths).argsort(kind="stable"))
            return Rows(tokens[attention_mask.flatten().cumsum(0) - 1].view_as(attention_mask), attention_mask)
        count = count * 3 // 4
    return None


def places_in(parts: Sequence[Rows], batch: Batch) -> Tensor:
    """For each token of the flattened batch, one more than its place in these parts, end to end; 0 if it has none."""
    sources, attention_mask = (
        torch.cat([getattr(part, name).flatten() for part in parts]) for name in ("sources", "attention_mask")
    )
    return sources.new_zeros(batch.rows * batch.length).index_put_(
        (sources[attention_mask],), attention_mask.nonzero()[:, 0] + 1
    )


def has_a_value_for_each_token(name: str, value: Tensor, batch: Batch) -> bool:
    return name == "position_ids" or value.shape[:2] == (batch.rows, batch.length)


def select(arguments: Arguments, batch: Batch, rows: Rows) -> dict[str, Any]:
    """The arguments, with each that has a value for each token rearranged."""
    sources, chosen = batch.on_device(rows.sources), dict(arguments)
    for name, value in arguments.items():
        if not isinstance(value, Tensor) or not has_a_value_for_each_token(name, value, batch):
            continue
        if name == "position_ids":
            value = value.expand(*value.shape[:-2], batch.rows, batch.length)
            chosen[name] = value.flatten(-2)[..., sources.to(value.device)]
        else:
            chosen[name] = value.flatten(0, 1)[sources.to(value.device)]
        if name in ("labels", "shift_labels", "visual_pos_masks"):
            padding = (~rows.attention_mask).to(value.device, non_blocking=True)
            chosen[name] = chosen[name].masked_fill(padding, False if value.dtype is torch.bool else IGNORED_LABEL)
    if (visual := arguments.get("visual_pos_masks")) is not None:
        # DeepStack has a feature for each visual token, in their order.
        kept = (visual.flatten().cumsum(0) - 1)[_visual_sources(batch, rows, chosen["visual_pos_masks"])]
        chosen["deepstack_visual_embeds"] = [
            each[kept.to(each.device)] for each in arguments["deepstack_visual_embeds"]
        ]
    return chosen


def _visual_sources(batch: Batch, rows: Rows, chosen: Tensor) -> Tensor:
    if not (seen := [placed.slots for placed in batch.media if placed.blocks.modality in MODALITIES]):
        return rows.sources.to(chosen.device)[chosen]
    slots = torch.from_numpy(np.logical_or.reduce(seen)).flatten()
    return rows.sources[slots[rows.sources] & rows.attention_mask].to(chosen.device, non_blocking=True)


def select_mask(mask: Any, batch: Batch, rows: Rows) -> Any:
    """The part of a 4-D mask, or of each in a dict, that lies within each row."""
    if not isinstance(mask, Tensor):
        return mask and {kind: select_mask(each, batch, rows) for kind, each in mask.items()}
    sources, attention_mask = rows.sources.to(mask.device), rows.attention_mask.to(mask.device)
    if mask.ndim == 2:
        return attention_mask.to(mask.dtype)
    row, columns = sources[:, :1, None] // batch.length, sources % batch.length
    within = mask.expand(batch.rows, -1, -1, -1)[row, 0, columns[:, :, None], columns[:, None]]
    hidden = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
    return within.masked_fill(~attention_mask[:, None], hidden)[:, None]


def restore(outputs: Sequence[Any], parts: Sequence[Rows], places: Tensor, batch: Batch) -> Any:
    """One output, with its hidden states and router logits back in the batch's places, and zeros at the padding."""
    first, shape = outputs[0], parts[0].sources.shape
    if isinstance(first, dict):
        whole = copy.copy(first)
        for key in list(first):
            whole[key] = restore([each[key] for each in outputs], parts, places, batch)
        return whole
    if isinstance(first, tuple | list):
        return type(first)(restore(each, parts, places, batch) for each in zip(*outputs, strict=True))
    if not isinstance(first, Tensor):
        return first
    if first.shape[:2] == shape:
        return _spread([each.flatten(0, 1) for each in outputs], places).unflatten(0, (batch.rows, batch.length))
    if first.shape[1:3] == shape:  # several streams of hidden states
        return torch.stack(restore([each.unbind() for each in outputs], parts, places, batch))
    return _spread(outputs, places) if first.ndim == 2 and len(first) == shape.numel() else first


def _spread(parts: Sequence[Tensor], places: Tensor) -> Tensor:
    tokens = torch.cat([parts[0].new_zeros(1, *parts[0].shape[1:]), *parts])
    # Its gradient, unlike that of an index, is summed in fp32 and passes over the padding.
    return torch.nn.functional.embedding(places.to(tokens.device), tokens.flatten(1), 0).view(-1, *tokens.shape[1:])
