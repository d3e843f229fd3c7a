"""The fallback that needs nothing from a model's layers: each packed sample gets a right-padded row of its own."""

from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.arguments import Arguments, has_plain_mask
from rope_patch._batch.record import Batch
from rope_patch._errors import RopePatchError
from rope_patch._forward import context
from rope_patch._forward.layout import TokenLayout, scatter_outputs
from rope_patch._models import distributed, releases
from rope_patch._patching import Function
from rope_patch._reporting import notices

# Up to this many tokens, padding costs less than a second call does.
_FEW_TOKENS = 4096
# A single call may pad the batch to at most this many times its tokens.
_MOST_GROWTH = 16


class UnpackedBackend:
    def __init__(self, batch: Batch) -> None:
        segments = batch.segments()
        assert segments is not None
        self.batch, self._segments, self.lengths = batch, segments, segments.cu_seqlens.diff().long()
        self.tokens, self.padded_tokens = int(segments.cu_seqlens[-1]), len(self.lengths) * segments.max_seqlen
        self.fits_one_call = self.padded_tokens <= _MOST_GROWTH * max(self.tokens, _FEW_TOKENS)

    def run(self, forward: Function, arguments: Arguments, group_by_length: bool = False) -> Any:
        """Call `forward` on the unpacked rows: all at once, or in groups of similar length, to save padding."""
        groups = self.lengths.double().log2().ceil() * group_by_length
        layouts, outputs = [self._layout(groups == group) for group in groups.unique()], []
        for layout in layouts:
            mask = self.batch.on_device(layout.attention_mask).long()
            mask = mask if has_plain_mask(arguments) else self._mask_within_samples(arguments["attention_mask"], layout)
            lengths = context.current().sample_lengths
            with context.updated(sample_lengths=None if lengths is None else lengths.flatten()[layout.gather_indices]):
                outputs.append(forward(**layout.gather_arguments(arguments), attention_mask=mask))
        return scatter_outputs(outputs, layouts)

    def _layout(self, samples: Tensor) -> TokenLayout:
        first, lengths = self._segments.cu_seqlens[:-1, None].long()[samples], self.lengths[samples, None]
        columns = torch.arange(int(lengths.max()), device="cpu")
        indices = first + columns.minimum(lengths - 1)  # The padding repeats a row's last token.
        indices = indices if self._segments.indices is None else self._segments.indices[indices]
        return TokenLayout(self.batch, indices, columns < lengths)

    def _mask_within_samples(self, mask: Any, layout: TokenLayout) -> Any:
        """The part of a 4-D mask, or of each mask in a dict, that lies within each sample."""
        if not isinstance(mask, Tensor):
            return mask and {kind: self._mask_within_samples(value, layout) for kind, value in mask.items()}
        assert layout.attention_mask is not None
        indices, is_token = layout.gather_indices.to(mask.device), layout.attention_mask.to(mask.device)
        if mask.ndim == 2:
            return is_token.to(mask.dtype)
        row, columns = indices[:, :1, None] // self.batch.length, indices % self.batch.length
        within = mask.expand(self.batch.rows, -1, -1, -1)[row, 0, columns[:, :, None], columns[:, None]]
        hidden = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
        return within.masked_fill(~is_token[:, None], hidden)[:, None]


def run_unpacked(model: Any, forward: Function, arguments: Arguments, batch: Batch) -> Any:
    """Run a transformers text model on a packed batch, and return the output in the batch's own shape."""
    name, cache, backend = type(model).__name__, releases.cache_of(arguments), UnpackedBackend(batch)
    if batch.past or (cache is not None and not hasattr(cache, "get_seq_length")):
        raise RopePatchError(
            f"The position ids restart within a row, and the cache is not empty. {name} cannot keep packed samples "
            "apart behind a cache or a tuned prefix. Pass one sample to a row."
        )
    if arguments.get("output_attentions"):
        raise RopePatchError(
            f"{name} runs each packed sample in a row of its own, so it has no attentions for the packed row. Turn "
            "output_attentions off, or pass one sample to a row."
        )
    is_uneven = backend.padded_tokens > max(2 * backend.tokens, _FEW_TOKENS)
    # A loss cannot be joined from several calls, and other ranks would not make the same number of them.
    in_groups = is_uneven and arguments.get("labels") is None and not distributed.ranks_run_in_step(model)
    if not (in_groups or backend.fits_one_call):
        raise RopePatchError(
            f"{name} runs each packed sample in a row of its own, here all in one call, which would pad "
            f"{backend.tokens:,} tokens to {backend.padded_tokens:,}. Turn packing and padding_free off, and group "
            "samples by length."
        )
    kept = {key: value for key, value in arguments.items() if value is not cache}
    last = kept.pop("logits_to_keep", 0)
    if "use_cache" in arguments or getattr(model.config, "use_cache", False):
        kept["use_cache"] = False
    output = backend.run(forward, kept, in_groups)
    if "logits" in getattr(output, "keys", tuple)():
        output["logits"] = output["logits"][:, slice(-last, None) if isinstance(last, int) else last]
    if batch.packed:
        notices.repaired(
            "unpacked samples",
            f"this batch packs several samples into a row, and the layers of {name} are not known to keep them apart. "
            "Each now runs in a row of its own, and no cache is filled.",
        )
    return output
