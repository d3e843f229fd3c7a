"""PyTorch's variable-length attention kernel, which replaces sdpa's dense mask for packed, padded and flat rows."""

import sys
from dataclasses import replace
from typing import Any

from torch import Tensor

from rope_patch._batch.arguments import Arguments, tokens_of
from rope_patch._batch.record import Batch, Segments
from rope_patch._forward.backends import Usage
from rope_patch._forward.backends.dense import DenseBackend
from rope_patch._forward.savings import FlatBatch
from rope_patch._models import backbones, code_origin, third_party
from rope_patch._patching import Function, origin
from rope_patch._patching.engine import engine
from rope_patch.ops import _varlen
from rope_patch.ops._gather import Repeat
from rope_patch.ops._varlen import VarlenMetadata

# With any of these, the mask is more than causal.
_MASK_OVERLAYS = ("or_mask_function", "and_mask_function", "block_sequence_ids")


class VarlenMask:
    """What an sdpa layer gets in place of a dense mask. Code that does not expect it fails at once."""

    def __init__(self, backend: "VarlenBackend", window: int | None) -> None:
        self.backend = backend
        # How many earlier and later tokens each token sees; -1 is all of them.
        self.window = (-1 if window is None else window - 1, 0)


class VarlenBackend(DenseBackend):
    """Runs attention on the varlen kernel. Layers whose mask the kernel cannot express get a dense one instead."""

    def __init__(
        self, batch: Batch, arguments: Arguments, flat: FlatBatch | None, usage: Usage, samples: VarlenMetadata,
        right_padding: VarlenMetadata | None, sliding_layers_only: bool,
    ) -> None:  # fmt: skip
        super().__init__(batch, arguments, None if flat is None else flat.layout, usage)
        self._samples, self._right_padding, self._sliding_layers_only = samples, right_padding, sliding_layers_only

    @classmethod
    def if_usable(
        cls, model: Any, batch: Batch, arguments: Arguments, flat: FlatBatch | None, usage: Usage, ranks: int = 1
    ) -> "VarlenBackend | None":
        """The backend, if the kernel can run this batch. Sequence parallelism divides the heads among `ranks`."""
        has_samples, mask = batch.packed or flat is not None, batch.attention_mask
        ledger = engine.active.get(("varlen_packing" if has_samples else "varlen_padding", origin(type(model).forward)))
        if ledger is None or batch.unclear is not None or not (batch.is_on_host or batch.collated is not None):
            return None
        _, holes, right_padded = (False,) * 3 if batch.packed else batch.padding()
        if not has_samples and (mask is None or not _varlen.pays_for_padding(batch.rows, batch.length, right_padded)):
            return None
        keeps_padding = flat is not None and flat.layout.shape[1] != flat.queries.cu_seqlens[-1]
        layers = backbones.attention_layers(model)
        # A sliding window counts columns, which are the same as tokens only where there are no holes.
        if holes or keeps_padding or not layers or (mask is not None and not mask.any()):
            return None
        model_limit = _model_limit(model, arguments, layers, flat)
        limits = [model_limit or layer_limit(layer) for layer in layers]
        for limit in dict.fromkeys(filter(None, limits)) if batch.is_on_host else ():
            ledger.note(f"sdpa is kept {limit}")
        if any(limits):
            # Layers of one kind share a mask. Gemma 4's sliding layers fit the kernel, and its wide global ones do not.
            kinds = getattr(model.config, "layer_types", None) or ()
            sliding = [limit for kind, limit in zip(kinds, limits, strict=False) if kind == "sliding_attention"]
            if len(kinds) != len(layers) or not sliding or any(sliding):
                return None
        shape = model.config.num_attention_heads // ranks, max(map(_head_dim, layers))
        samples, right_padding = _kernel_arguments(batch, flat, right_padded, *shape)
        return None if samples is None else cls(batch, arguments, flat, usage, samples, right_padding, any(limits))

    def create_mask(self, build: Function, options: dict[str, Any], sliding: bool) -> Any:
        config, length = options["config"], self.batch.length
        window = config.sliding_window if sliding and (config.sliding_window or length) < length else None
        is_causal = all(options.get(name) is None for name in _MASK_OVERLAYS)
        # Under a window, only the dense mask gives the unpatched values at right padding.
        if not is_causal or (self._sliding_layers_only and not sliding) or (window and self._right_padding):
            return super().create_mask(build, options, sliding)
        self._compare_with_unpatched(options)
        return VarlenMask(self, window)

    def run_kernel(self, query: Tensor, key: Tensor, value: Tensor, mask: VarlenMask, scale: float | None) -> Tensor:
        self.usage.record("attention")
        return _varlen.attend(query, key, value, scale, self._samples, mask.window, self._right_padding)


def takes_flat_rows(model: Any) -> bool:
    """Whether every attention layer of this text model will run on the kernel, as far as is known without a batch."""
    is_active = ("varlen_packing", origin(type(model).forward)) in engine.active
    if not is_active or model.config._attn_implementation != "sdpa":
        return False
    limits = map(layer_limit, backbones.attention_layers(model))
    return not (_varlen.hardware_obstacle(model.device, model.dtype) or any(limits))


def layer_limit(layer: Any) -> str | None:
    """Why the kernel cannot run this attention layer, if it cannot."""
    if layer.training and getattr(layer, "attention_dropout", getattr(layer.config, "attention_dropout", 1)):
        return "with attention dropout"
    if getattr(layer, "attn_logit_softcapping", None):
        return "with a soft cap on the attention scores"
    return _varlen.head_obstacle(_head_dim(layer), getattr(layer, "v_head_dim", 0))


def _head_dim(layer: Any) -> int:
    return getattr(layer, "qk_head_dim", None) or layer.head_dim


def _model_limit(model: Any, arguments: Arguments, layers: list[Any], flat: FlatBatch | None) -> str | None:
    """Why the kernel cannot run any layer in this call, if it cannot. It completes "sdpa is kept"."""
    tokens = tokens_of(arguments)
    if limit := _varlen.hardware_obstacle(tokens.device, tokens.dtype if tokens.is_floating_point() else model.dtype):
        return limit
    if arguments.get("output_attentions") or model.config.output_attentions:
        return "with output_attentions"
    # The allowlist has already approved a model that runs on a flat row.
    if flat is None and third_party.may_read_the_mask([*model.layers, *layers], origin(type(model).forward)):
        return "where other code sees the attention mask"
    if not backbones.attends_causally(model, arguments):
        return "for attention that is not causal"
    # Unsloth's function only chooses among kernels, and none of them takes a flat row.
    sdpa = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"]
    if not (code_origin.is_from_transformers(sdpa) or (flat is not None and origin(sdpa).startswith("unsloth"))):
        return "where another library has replaced it"
    return None


def _kernel_arguments(
    batch: Batch, flat: FlatBatch | None, right_padded: bool, heads: int, head_dim: int
) -> tuple[VarlenMetadata | None, VarlenMetadata | None]:
    """The kernel's arguments for the samples and for the right padding. The first is None if they are too large."""
    shape = heads, head_dim, batch.device
    if flat is not None:
        samples = VarlenMetadata.of(flat.queries, replace(flat.keys, indices=None), *shape)
        if samples is not None and flat.keys.indices is not None:
            samples.repeat = Repeat(flat.keys.indices, flat.layout.shape[1], batch.device)
        return samples, None
    segments = batch.segments()
    assert segments is not None
    if not batch.is_on_host:
        fits = _varlen.one_call_takes(batch.rows * batch.length, len(segments.cu_seqlens) - 1, heads, head_dim)
        return VarlenMetadata(segments) if fits else None, None
    if not right_padded or batch.attention_mask is None:
        return VarlenMetadata.of(segments, segments, *shape), None
    right_padding = VarlenMetadata.of(Segments.of_row_ends(batch.attention_mask), segments, *shape)
    return right_padding and VarlenMetadata.of(segments, segments, *shape), right_padding
