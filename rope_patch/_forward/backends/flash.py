"""Flash attention, which is given the true sample boundaries instead of guessing them from the position ids."""

import sys
from typing import Any

from torch import Tensor

from rope_patch._batch.arguments import Arguments
from rope_patch._batch.record import Batch, Segments
from rope_patch._errors import RopePatchError
from rope_patch._forward.backends import AttentionBackend, Usage
from rope_patch._forward.layout import TokenLayout
from rope_patch._models import code_origin
from rope_patch._patching import Function
from rope_patch._reporting import notices
from rope_patch.ops._gather import pad, unpad

_MROPE_READ_AS_PACKING = (
    "transformers would have read the rows of M-RoPE as packed samples and sent flash attention past the end of the "
    "batch. It now gets the true boundaries."
)


class FlashBackend(AttentionBackend):
    def __init__(self, batch: Batch, arguments: Arguments, layout: TokenLayout | None, usage: Usage) -> None:
        super().__init__(batch, arguments, layout, usage)
        self._segments = None
        if not (batch.packed and self.mask_is_plain):
            return
        if batch.past > 0:
            raise RopePatchError(
                f"The position ids restart within a row, and the cache already holds {int(batch.past)} tokens. Flash "
                "attention cannot keep packed samples apart behind a cache or a tuned prefix. Use "
                'attn_implementation="sdpa", or one sample to a row.'
            )
        segments = batch.segments() or Segments.of(batch.first_tokens(), batch.attention_mask, batch.length)
        self._segments = segments.to(batch.device)

    def attend(self, function: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
        self.usage.record("attention")
        states, mask = args[:3], args[3] if args[3:] else kwargs.pop("attention_mask")
        rows, _, length, _ = states[0].shape
        self._compare_with_unpatched(mask, kwargs)
        kwargs.update(position_ids=None, cu_seq_lens_q=None, cu_seq_lens_k=None, max_length_q=None, max_length_k=None)
        if (segments := self._segments) is None:
            return function(module, *states, mask, *args[4:], **kwargs)
        cu_seqlens, longest = segments.cu_seqlens.to(states[0].device), segments.max_seqlen
        kwargs.update(cu_seq_lens_q=cu_seqlens, cu_seq_lens_k=cu_seqlens, max_length_q=longest, max_length_k=longest)
        # The keys of a static cache are followed by its empty slots.
        tokens = [tensor[:, :, :length].transpose(1, 2).flatten(0, 1) for tensor in states]
        one_row = [unpad(tensor, segments.indices).transpose(0, 1)[None] for tensor in tokens]
        output = function(module, *one_row, None, *args[4:], **kwargs)[0]
        return pad(output.squeeze(0), segments.indices, rows * length).unflatten(0, (rows, length)), None

    def _compare_with_unpatched(self, mask: Any, options: dict[str, Any]) -> None:
        """Transformers follows cu_seq_lens, or else the positions of a single row, and neither if there is padding."""
        has_boundaries = options.get("cu_seq_lens_q") is not None and options.get("max_length_q") is not None
        has_mrope_ids, uses_boundaries = _has_mrope_ids(options), mask is None and has_boundaries
        infers_boundaries = (
            mask is None and not uses_boundaries and self.batch.rows == 1 and (has_mrope_ids or self.has_position_ids)
        )
        if infers_boundaries and has_mrope_ids:
            self.usage.repairing("flash attention", _MROPE_READ_AS_PACKING)
        elif self.batch.packed and not uses_boundaries and not infers_boundaries:
            self.usage.repairing_packed_samples()


def hide_mrope_ids(function: Function, query: Tensor, mask: Any, options: dict[str, Any]) -> None:
    """Keep flash attention from reading M-RoPE ids as packed samples, in calls without metadata (decode steps)."""
    if _has_mrope_ids(options) and is_unpatched(function):
        options["position_ids"] = None
        if len(query) == 1 and query.shape[2] > 1 and mask is None:
            notices.say_once("flash attention", _MROPE_READ_AS_PACKING)


def is_unpatched(function: Function) -> bool:
    """False if another library has replaced flash attention, for example with one that gathers every rank's ids."""
    inner = sys.modules["transformers.integrations.flash_attention"]._flash_attention_forward
    return code_origin.is_from_transformers(function) and code_origin.is_from_transformers(inner)


def _has_mrope_ids(options: dict[str, Any]) -> bool:
    return options.get("position_ids") is not None and options["position_ids"].ndim == 3
