"""The record that tells a text model's layers how to attend to a batch, and the function that builds it."""

from dataclasses import dataclass
from typing import Any

from rope_patch._batch.arguments import Arguments, has_plain_mask
from rope_patch._batch.record import Batch
from rope_patch._forward.backends import AttentionBackend, Usage
from rope_patch._forward.backends.dense import DenseBackend
from rope_patch._forward.backends.flash import FlashBackend
from rope_patch._forward.backends.linear_attention import LinearAttentionBackend
from rope_patch._forward.backends.varlen import VarlenBackend
from rope_patch._forward.layout import TokenLayout
from rope_patch._forward.savings import FlatBatch
from rope_patch._models import backbones, releases
from rope_patch._reporting import notices

# The metadata travels as a keyword argument, which gradient checkpointing keeps for the backward pass. Mask builders
# are not given the keywords, so there it takes the place of the attention mask.
KEYWORD = "rope_patch_metadata"


@dataclass(frozen=True)
class AttentionMetadata:
    """The backends of one batch. FSDP copies this for each layer, which is harmless, since no field is a container."""

    backend: AttentionBackend
    linear_attention: LinearAttentionBackend | None
    # Set when the layers run on one flat row.
    layout: TokenLayout | None
    usage: Usage


def build_metadata(model: Any, arguments: Arguments, batch: Batch, flat: FlatBatch | None) -> AttentionMetadata | None:
    """Choose the backends for a call of a text model. None means that transformers handles this batch well as it is."""
    if batch.is_on_host and batch.unclear is not None:
        notices.say_once(
            "unclear_positions",
            "some position ids decrease or repeat, but do not look like packed samples, so they are left to "
            "transformers. If they are meant as packing, pass cu_seq_lens_q, which marks the boundaries for certain.",
        )
    layout = None if flat is None else flat.layout
    usage = Usage(is_required=batch.packed or layout is not None, can_report=batch.is_on_host)
    linear = LinearAttentionBackend(model, batch, layout, usage) if backbones.has_linear_attention(model) else None
    # Without their kernel packages, linear attention layers refuse boundaries, even those of a single sample.
    linear_needs_it = linear is not None and (bool(usage.repairs) or arguments.get("cu_seq_lens_q") is not None)
    is_needed = usage.is_required or batch.mask_marks_samples or linear_needs_it

    implementation = model.config._attn_implementation or "eager"
    backend: AttentionBackend | None = None
    if "flash" in implementation:
        backend, is_needed = FlashBackend(batch, arguments, layout, usage), is_needed or batch.unclear is None
    elif implementation == "sdpa" and has_plain_mask(arguments) and releases.cache_of(arguments) is None:
        backend = VarlenBackend.if_usable(model, batch, arguments, flat, usage)
        is_needed = is_needed or backend is not None
    if backend is None:
        backend = dense = DenseBackend(batch, arguments, layout, usage)
        is_needed = is_needed or dense.may_split_a_sample()
    # Attention follows a mask that the caller has built. Only linear attention then needs the boundaries.
    is_needed = is_needed if has_plain_mask(arguments) else batch.packed or layout is not None
    return AttentionMetadata(backend, linear, layout, usage) if is_needed else None
