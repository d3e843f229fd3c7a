"""Gives a model a batch's tokens in another arrangement, and puts what it returns back in the batch's own."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rope_patch._batch.arguments import Arguments
from rope_patch._batch.record import Batch


@dataclass(frozen=True)
class Rows:
    """An arrangement, on the host."""

    # The token of the flattened batch that each place holds. Padding repeats its row's last one.
    sources: Tensor
    real: Tensor
    # For each token of the flattened batch, one more than its flattened place; 0 if it has none.
    places: Tensor

    @classmethod
    def of(cls, batch: Batch) -> "Rows":
        """A right-padded row for each sample."""
        segments = batch.segments()
        assert segments is not None
        first, lengths = segments.cu_seqlens[:-1, None].long(), segments.cu_seqlens.diff()[:, None]
        columns = torch.arange(segments.max_seqlen, device="cpu")
        sources, real = first + columns.minimum(lengths - 1), columns < lengths
        sources = sources if segments.indices is None else segments.indices[sources]
        places = sources.new_zeros(batch.rows * batch.length)
        places[sources[real]] = real.flatten().nonzero()[:, 0] + 1
        return cls(sources, real, places)


def select(arguments: Arguments, batch: Batch, rows: Rows) -> dict[str, Any]:
    """The arguments, with each that has a value for each token rearranged."""
    sources, shape = batch.on_device(rows.sources), (batch.rows, batch.length)
    chosen = dict(arguments)
    for name, value in arguments.items():
        if name == "position_ids" and value is not None:
            chosen[name] = value.expand(*value.shape[:-2], *shape).flatten(-2)[..., sources.to(value.device)]
        elif isinstance(value, Tensor) and value.shape[:2] == shape:
            chosen[name] = value.flatten(0, 1)[sources.to(value.device)]
    if (visual := arguments.get("visual_pos_masks")) is not None:
        # DeepStack has a feature for each visual token, in their order.
        chosen["visual_pos_masks"] = kept = chosen["visual_pos_masks"] & rows.real.to(visual.device, non_blocking=True)
        features = (visual.flatten().cumsum(0) - 1)[sources.to(visual.device)[kept]]
        chosen["deepstack_visual_embeds"] = [
            each[features.to(each.device)] for each in arguments["deepstack_visual_embeds"]
        ]
    return chosen


def restore(output: Any, batch: Batch, rows: Rows) -> Any:
    """The output with its hidden states and router logits back in the batch's places, and zeros at the padding."""
    places = batch.on_device(rows.places)

    def back(value: Any) -> Any:
        if isinstance(value, dict):
            value = copy.copy(value)
            for key in list(value):
                value[key] = back(value[key])
        elif isinstance(value, tuple | list):
            value = type(value)(map(back, value))
        elif isinstance(value, Tensor) and value.shape[:2] == rows.sources.shape:
            value = _spread(value.flatten(0, 1), places).unflatten(0, (batch.rows, batch.length))
        elif isinstance(value, Tensor) and value.ndim == 2 and len(value) == rows.sources.numel():
            value = _spread(value, places)
        return value

    return back(output)


def _spread(tokens: Tensor, places: Tensor) -> Tensor:
    return functional.pad(tokens, (0, 0) * (tokens.ndim - 1) + (1, 0)).index_select(0, places.to(tokens.device))
