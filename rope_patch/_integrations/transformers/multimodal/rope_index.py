"""`get_rope_index` with the installed release's signature and conventions, and the same positions on all of them."""

from typing import Any

import torch
from torch import Tensor

from rope_patch._integrations.transformers.multimodal.layout import has_grids, read_layout, report_repairs
from rope_patch._integrations.transformers.multimodal.release import TYPES, Release
from rope_patch._patching.ledger import Function
from rope_patch._positions.mrope import mrope_positions


def build_get_rope_index(release: Release, original: Function) -> Function:
    def get_rope_index(self: Any, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        inputs = dict(zip(release.index_parameters, args, strict=False), **kwargs)
        ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        source = inputs.get(TYPES) if ids is None else ids
        # Releases from before the token types have a branch of their own for text, with no loop and no fault.
        if source is None or not (release.reads_types or has_grids(inputs)):
            return original(self, *args, **kwargs)
        if not has_grids(inputs):
            real = torch.ones_like(source, dtype=torch.bool) if mask is None else mask != 0
            text = torch.where(real, real.cumsum(1) - 1, release.pad)
            return text.repeat(3, 1, 1), text.new_zeros(len(text), 1)
        layout = read_layout(self, release, inputs, mask)
        report_repairs(layout, release)
        positions, deltas = mrope_positions(layout.tokens, layout.media, source.device, pad=release.pad)
        if release.deltas_count_padding and mask is not None:
            deltas = deltas - (mask == 0).sum(1, keepdim=True).to(deltas.device)
        return positions[1:] if ids is None else positions[1:].to(ids.dtype), deltas

    return get_rope_index
