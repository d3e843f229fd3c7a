"""Fixes padded and packed batches in FastLanguageModel's layers.

Those layers ignore the attention mask in training, and treat a packed row as one sample unless Unsloth's own collator
has marked its boundaries.
"""

import inspect
import sys
from functools import partial
from types import ModuleType
from typing import Any

from rope_patch._batch import record
from rope_patch._batch.arguments import has_plain_mask, tokens_of
from rope_patch._batch.host import is_traced
from rope_patch._batch.record import Batch
from rope_patch._batch.samples import has_later_samples
from rope_patch._forward.backends.unpacked import UnpackedBackend
from rope_patch._forward.layout import ROW_ARGUMENTS
from rope_patch._integrations.unsloth.takeover import has_taken_over
from rope_patch._models import Family
from rope_patch._patching import Ledger, NotNeeded, argument_binder, require
from rope_patch._patching.engine import engine
from rope_patch._patching.ledger import Function
from rope_patch._reporting import notices

# With any of these, Unsloth already knows the batch's layout, or the tokens continue a cached sequence.
_HANDLED_BY_UNSLOTH = ("packed_seq_lengths", "prefix_seg_info", "past_key_values")


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    modeling, llama = sys.modules[family.module], sys.modules["unsloth.models.llama"]
    decoder = require(modeling, family.class_name(family.text_model))
    if not has_taken_over(decoder):
        raise NotNeeded("FastLanguageModel has loaded no such model")
    # Wrap `__call__`, because Unsloth recognises its own `forward` by identity.
    ledger.wrap(decoder, "__call__", _Rows(family, module, llama, decoder.forward).wrap)
    if "masked_fill_" not in require(llama, "LlamaAttention_fast_forward_inference").__code__.co_names:
        # These releases decode a single row without its mask. The earliest ones drop the mask of any batch.
        always = (
            "original_attention_mask" not in require(llama, "_fast_prepare_inputs_for_generation").__code__.co_varnames
        )
        causal_lm = require(modeling, family.class_name("{}ForCausalLM"))
        ledger.wrap(causal_lm, "prepare_inputs_for_generation", partial(_warn_of_padded_prompts, always))
        if always and family.name == "mistral" and not getattr(module, "HAS_XFORMERS", False):
            ledger.wrap(causal_lm, "__call__", _warn_of_any_padding)


class _Rows:
    """Detects the batches that Unsloth's decoder would get wrong, and runs their samples separately."""

    def __init__(self, family: Family, module: ModuleType, llama: Any, forward: Function) -> None:
        self.family, self.module, self.llama = family, module, llama
        self.bind = argument_binder(forward, "input_ids", "attention_mask", "position_ids", "use_cache")
        self.names = inspect.unwrap(forward).__code__.co_names

    def wrap(self, call: Function) -> Function:
        def decode(decoder: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = self.bind(args, kwargs)
            if not self._may_need_repair(decoder, arguments):
                return call(decoder, *args, **kwargs)
            batch = record.read(arguments)
            if ("unsloth_positions", self.module.__name__) in engine.active and _has_gaps(batch):
                notices.repaired(
                    "unsloth_positions",
                    "this Unsloth release ignores gaps in position_ids, so rope_patch applies them.",
                )
            if self._mixes_samples(decoder, arguments, batch):
                kind, fault = "unsloth_packing", "let packed samples see each other"
            elif self._reads_padding(decoder, batch):
                kind, fault = "unsloth_padding", "ignore the mask in training, and attend to earlier padding"
            else:
                return call(decoder, *args, **kwargs)
            if (output := self._repair(partial(call, decoder), decoder, arguments, batch)) is not None:
                notices.repaired(kind, f"Unsloth's layers would {fault}. Each sample now runs as it would alone.")
                return output
            notices.say_once(
                f"{kind} left",
                f"Unsloth's layers {fault}, so this batch's results are wrong. Its samples are too long or too uneven "
                "to be rearranged. Give each sample a row, and pad on the right.",
            )
            return call(decoder, *args, **kwargs)

        return decode

    def _may_need_repair(self, decoder: Any, arguments: dict[str, Any]) -> bool:
        tokens, mask = tokens_of(arguments), arguments.get("attention_mask")
        if tokens is None or tokens.shape[1] < 2 or is_traced(tokens) or not has_taken_over(type(decoder)):
            return False
        if any(arguments.get(name) is not None for name in _HANDLED_BY_UNSLOTH) or not record.shapes_fit(arguments):
            return False
        if "get_cp_manager" in self.names and self.llama.get_cp_manager() is not None:
            return False
        marked = arguments.get("position_ids") is not None or arguments.get("cu_seq_lens_q") is not None
        # A 2-D mask may hold sample indices (1, 1, 2, 2, ...) instead of ones.
        return marked or (mask is not None and (decoder.training or has_plain_mask(arguments)))

    def _mixes_samples(self, decoder: Any, arguments: dict[str, Any], batch: Batch) -> bool:
        mask = arguments.get("attention_mask")
        # Outside training a 4-D mask is obeyed. For Mistral, Unsloth builds it, without sample boundaries.
        if not batch.packed or not (decoder.training or has_plain_mask(arguments) or self.family.name == "mistral"):
            return False
        if mask is not None or batch.positions is None:
            return True
        finds_them_itself = "get_packed_info_from_kwargs" in self.names and batch.rows == 1
        return not finds_them_itself and has_later_samples(batch.positions)

    def _reads_padding(self, decoder: Any, batch: Batch) -> bool:
        before, between, _ = batch.padding()
        if not decoder.training or not (before or between) or getattr(decoder, "_unsloth_keep_padding_mask", False):
            return False
        return not (before and "_is_left_padded" in self.names and getattr(decoder, "_has_no_labels", False))

    def _repair(self, run: Function, decoder: Any, arguments: dict[str, Any], batch: Batch) -> Any:
        """Return the output that each sample would have alone, or None if the batch cannot be rearranged."""
        inputs = {name: value for name, value in arguments.items() if name not in ROW_ARGUMENTS}
        inputs.update(use_cache=False, attention_mask=None)
        backend = UnpackedBackend(batch)
        if batch.rows == 1 and batch.attention_mask is None and hasattr(self.llama, "get_packed_info_from_kwargs"):
            return run(**inputs | {"packed_seq_lengths": batch.on_device(backend.lengths.int())})
        is_cut_short = backend.lengths.max() > getattr(decoder, "max_seq_length", batch.length)
        # With xformers, Mistral's sliding window is a mask for this batch's shape.
        if is_cut_short or not backend.fits_one_call or hasattr(arguments.get("causal_mask"), "q_seqinfo"):
            return None
        return backend.run(run, inputs)


def _has_gaps(batch: Batch) -> bool:
    if batch.positions is None or batch.jumps is None:
        return False
    gaps = batch.positions.diff() > 1
    if (mask := batch.attention_mask) is not None:
        gaps = gaps & mask[:, 1:] & mask[:, :-1]
    return bool(gaps.any())


def _warn_of_padded_prompts(always: bool, prepare: Function) -> Function:
    def prepared(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = prepare(self, *args, **kwargs)
        mask, (rows, length) = inputs.get("attention_mask"), tokens_of(inputs).shape[:2]
        if mask is not None and length > 1 and (always or rows == 1) and not mask.all():
            _say_unmasked("after the first token that it generates, so this padded prompt continues wrongly")
        return inputs

    return prepared


def _warn_of_any_padding(call: Function) -> Function:
    """Without xformers, Unsloth's Mistral adds the 0/1 attention mask to the causal mask, which hides nothing."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        mask = kwargs.get("attention_mask")
        if mask is not None and mask.ndim == 2 and not is_traced(mask) and (mask[:, 1:] > mask[:, :-1]).any():
            _say_unmasked("of Mistral unless xformers is installed, so this batch's tokens read its padding")
        return call(self, *args, **kwargs)

    return forward


def _say_unmasked(where: str) -> None:
    notices.say_once(where, f"this Unsloth release ignores the mask {where}. Upgrade to Unsloth 2026.10.9.")
