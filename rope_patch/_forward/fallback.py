"""Keeps packed samples apart in every text model that has no forward wrapper, by unpacking the batch on its way in."""

import sys
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch import record
from rope_patch._batch.arguments import Arguments, has_plain_mask, tokens_of
from rope_patch._batch.host import is_traced
from rope_patch._batch.record import Batch
from rope_patch._forward import context, text_model
from rope_patch._forward.layout import ROW_ARGUMENTS, has_a_value_per_token
from rope_patch._models import backbones, code_origin, distributed, third_party
from rope_patch._models.sweep import READ_THEIR_PADDING
from rope_patch._patching import origin
from rope_patch._reporting import notices

_BOUNDARIES = ("position_ids", "cu_seq_lens_q")


def packed_batch(model: Any, arguments: Arguments) -> Batch | None:
    """The batch of this call of a text model, if it is packed and can be unpacked."""
    tokens = tokens_of(arguments)
    # Some outer models do not pass the boundaries down, or replace the 2-D mask, so their arguments are read too.
    outer = {} if model is context.current().model else context.current().arguments
    known = {**arguments, **{key: outer[key] for key in _BOUNDARIES if arguments.get(key) is None and key in outer}}
    mask_may_mark_samples = getattr((outer or arguments).get("attention_mask"), "dtype", torch.bool) is not torch.bool
    if not (mask_may_mark_samples or any(known.get(key) is not None for key in _BOUNDARIES)):
        return None
    if not has_plain_mask(arguments):
        if not (outer and has_plain_mask(outer)):
            return None
        known["attention_mask"] = outer.get("attention_mask")
    if is_traced(tokens) or not tokens.numel() or third_party.handles_packing(model, arguments):
        return None
    if not record.shapes_fit(known) or not (batch := text_model.read_batch(known)[0]).packed:
        return None
    if (obstacle := why_it_cannot_be_unpacked(model, arguments, batch)) is None:
        return batch
    notices.say_once(
        f"packing {type(model).__name__}",
        f"this batch packs several samples into a row, and {type(model).__name__} cannot be unpacked {obstacle}. "
        "rope_patch cannot tell whether they see each other. Turn packing and padding_free off to be sure.",
    )
    return None


def why_it_cannot_be_unpacked(model: Any, arguments: Arguments, batch: Batch) -> str | None:
    """A phrase that completes "The model cannot be unpacked", or None if it can be."""
    if model.config.model_type in READ_THEIR_PADDING:
        return "since its results change with the padding"
    own = backbones.own_class(model)
    if (author := origin(own.forward)) != own.__module__ and own.__module__.startswith("transformers."):
        return f"while it runs the forward of {author}"
    if not text_model.has_known_attention(model):
        return f"under attn_implementation={model.config._attn_implementation!r}"
    function = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS.get(model.config._attn_implementation)
    # This may be sequence parallelism, in which each rank has a part of the row.
    if distributed.several_ranks() and function is not None and not code_origin.is_from_transformers(function):
        return "under another library's attention function"
    mask = arguments.get("attention_mask")
    if not all(isinstance(value, Tensor | None) for value in (mask.values() if isinstance(mask, dict) else [mask])):
        return "with a mask of this kind"
    for name, value in arguments.items():
        is_known = name in ("attention_mask", "logits_to_keep", *ROW_ARGUMENTS)
        if isinstance(value, Tensor) and value.ndim and not is_known and not has_a_value_per_token(name, value, batch):
            return f"with {name}"
    return None
