"""Moves a batch's tokens into another arrangement, and moves the results back."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.arguments import IGNORED_LABEL, Arguments
from rope_patch._batch.media import MODALITIES
from rope_patch._batch.record import Batch
from rope_patch.ops._gather import Repeat, unpad

# These arguments describe the original rows, and mean nothing in another arrangement.
ROW_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "cache_position")


class TokenLayout:
    """An arrangement of a batch's tokens, such as one flat row of distinct tokens or one row per packed sample.

    Args:
        gather_indices: ``[new rows, new length]``. The index in the flattened batch of the token in each slot.
        attention_mask: False for the slots that are padding; None if there are none.
        scatter_indices: For each token of the flattened batch, the slot that holds its result, or -1. Needed only
            where several tokens share a slot.
    """

    def __init__(
        self, batch: Batch, gather_indices: Tensor, attention_mask: Tensor | None, scatter_indices: Tensor | None = None
    ) -> None:
        # The indices are on the host. All device copies are made here, since compiled layers cannot make them.
        self.batch, self.gather_indices, self.attention_mask = batch, gather_indices, attention_mask
        self.shape, self._on_device = tuple(gather_indices.shape), batch.on_device(gather_indices)
        tokens, filled = batch.rows * batch.length, gather_indices.flatten()
        if attention_mask is not None:
            filled = filled.masked_fill(~attention_mask.flatten(), -1)
        if scatter_indices is None:
            slots = (filled >= 0).nonzero()[:, 0]
            scatter_indices = filled.new_full((tokens,), -1).index_put_((filled[slots],), slots)
        self.scatter_indices = scatter_indices
        self._gather = None if attention_mask is None else Repeat(filled, tokens, batch.device)
        self._scatter = Repeat(scatter_indices, gather_indices.numel(), batch.device)

    def gather(self, states: Tensor) -> Tensor:
        """From ``[rows, length, ...]`` to this layout. Padding slots hold an arbitrary token's states."""
        states = states.flatten(0, 1)
        chosen = unpad(states, self._on_device.flatten()) if self._gather is None else self._gather(states)[0]
        return chosen.unflatten(0, self._on_device.shape)

    def scatter(self, states: Tensor) -> Tensor:
        """From this layout to ``[rows, length, ...]``. Tokens that it leaves out get an arbitrary token's states."""
        return self._scatter(states.flatten(0, 1))[0].unflatten(0, (self.batch.rows, self.batch.length))

    def gather_arguments(self, arguments: Arguments) -> dict[str, Any]:
        """Rearrange each of a model's arguments that has a value per token. The attention mask is left out."""
        batch = self.batch
        gathered = {name: value for name, value in arguments.items() if name not in (*ROW_ARGUMENTS, "attention_mask")}
        for name, value in gathered.items():
            if not isinstance(value, Tensor) or not has_a_value_per_token(name, value, batch):
                continue
            indices = self._on_device.to(value.device)
            if name == "position_ids":
                value = value.expand(*value.shape[:-2], batch.rows, batch.length).flatten(-2)[..., indices]
            else:
                value = value.flatten(0, 1)[indices]
            if self.attention_mask is not None and name in ("labels", "shift_labels", "visual_pos_masks"):
                padding = (~self.attention_mask).to(value.device, non_blocking=True)
                value = value.masked_fill(padding, False if value.dtype is torch.bool else IGNORED_LABEL)
            gathered[name] = value
        if (is_visual := arguments.get("visual_pos_masks")) is not None:
            # DeepStack has one feature for each visual token, in the order of those tokens.
            kept = (is_visual.flatten().cumsum(0) - 1)[self._visual_tokens(gathered["visual_pos_masks"])]
            features = arguments["deepstack_visual_embeds"]
            gathered["deepstack_visual_embeds"] = [layer[kept.to(layer.device)] for layer in features]
        return gathered

    def _visual_tokens(self, is_visual: Tensor) -> Tensor:
        """The gather indices of the visual tokens. Where the host knows the placeholders, this costs no sync."""
        if not (slots := [placed.slots for placed in self.batch.media if placed.blocks.modality in MODALITIES]):
            return self._on_device.to(is_visual.device)[is_visual]
        chosen = torch.from_numpy(np.logical_or.reduce(slots)).flatten()[self.gather_indices]
        chosen = chosen if self.attention_mask is None else chosen & self.attention_mask
        return self.gather_indices[chosen].to(is_visual.device, non_blocking=True)


def has_a_value_per_token(name: str, value: Tensor, batch: Batch) -> bool:
    return name == "position_ids" or value.shape[:2] == (batch.rows, batch.length)


def scatter_outputs(outputs: Sequence[Any], layouts: Sequence[TokenLayout]) -> Any:
    """Join a model's outputs on these layouts into one output in the batch's own shape, with zeros at the padding."""
    batch, shape = layouts[0].batch, layouts[0].shape
    # Index 0 stands for a row of zeros, which the layouts' slots follow end to end.
    indices, offset = torch.zeros_like(layouts[0].scatter_indices), 1
    for layout in layouts:
        indices = torch.where(layout.scatter_indices < 0, indices, layout.scatter_indices + offset)
        offset += layout.gather_indices.numel()
    indices = batch.on_device(indices)

    def spread(parts: Sequence[Tensor]) -> Tensor:
        slots = torch.cat([parts[0].new_zeros(1, *parts[0].shape[1:]), *parts])
        # Unlike indexing, an embedding sums its gradient in fp32 and skips the padding.
        return torch.nn.functional.embedding(indices.to(slots.device), slots.flatten(1), 0).view(-1, *slots.shape[1:])

    def join(parts: Sequence[Any]) -> Any:
        if isinstance(first := parts[0], dict):
            whole = copy.copy(first)
            for key in list(first):
                whole[key] = join([part[key] for part in parts])
            return whole
        if isinstance(first, tuple | list):
            return type(first)(map(join, zip(*parts, strict=True)))
        if not isinstance(first, Tensor):
            return first
        if first.shape[:2] == shape:
            return spread([part.flatten(0, 1) for part in parts]).unflatten(0, (batch.rows, batch.length))
        if first.shape[1:3] == shape:  # Some models have several streams of hidden states.
            return torch.stack(join([part.unbind() for part in parts]))
        is_router_logits = first.ndim == 2 and len(first) == shape[0] * shape[1]
        return spread(parts) if is_router_logits else first

    return join(outputs)
