"""Replaces `get_rope_index`. It keeps each release's signature and conventions, and fixes the positions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch import record
from rope_patch._batch.arguments import TYPES, has_grids
from rope_patch._batch.host import under_other_tracer
from rope_patch._batch.media import CLOCK_SECONDS
from rope_patch._batch.positions import media_positions
from rope_patch._forward.vision import batch_positions
from rope_patch._models import code_origin
from rope_patch._models.rope_index_rules import SECONDS_PARAMETER, RopeIndexRules
from rope_patch._patching import Function, argument_binder


def build(rules: RopeIndexRules, original: Function) -> Function:
    bind = argument_binder(original)

    @torch.compiler.disable
    def from_grids(model: Any, arguments: dict[str, Any], tokens: Tensor) -> tuple[Tensor, Tensor]:
        ids = arguments.get("input_ids")
        # Without ids, the token types mark the images, as they do for `inputs_embeds`.
        alone = {"inputs_embeds": tokens} if ids is None else {}
        wanted = {**arguments, **alone, "position_ids": None, "cu_seq_lens_q": None}
        wanted[CLOCK_SECONDS], scheme = arguments.get(SECONDS_PARAMETER), rules.spec.scheme(model.config)
        batch = record.read(wanted, 0, scheme, torch.zeros_like(tokens) if alone else None)
        batch_positions.count_rope_index_faults(rules, scheme, arguments, batch)
        positions, deltas = media_positions(batch, scheme, None, rules.pad, None)
        if rules.deltas_count_padding and batch.attention_mask is not None:
            deltas = deltas - np.count_nonzero(~batch.attention_mask.numpy(), axis=1, keepdims=True)
        dtype = positions.dtype if ids is None or positions.is_floating_point() else ids.dtype
        return positions[1:].to(dtype), batch.on_device(torch.from_numpy(deltas))

    def get_rope_index(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        arguments = bind(args, kwargs)
        ids, mask = arguments.get("input_ids"), arguments.get("attention_mask")
        tokens = arguments.get(TYPES) if ids is None else ids
        # Releases from before the token types have a separate branch for text, which is fast and correct.
        if tokens is None or under_other_tracer(tokens) or not (rules.reads_types or has_grids(arguments)):
            return original(model, *args, **kwargs)
        if not code_origin.is_untouched(getattr(model, "get_vision_position_ids", None)):
            return original(model, *args, **kwargs)
        if has_grids(arguments):
            return from_grids(model, arguments, tokens)
        attention_mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask != 0
        text = torch.where(attention_mask, attention_mask.cumsum(1) - 1, rules.pad)
        return text.repeat(3, 1, 1), text.new_zeros(len(text), 1)

    return get_rope_index
