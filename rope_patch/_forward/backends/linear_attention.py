"""Gated delta rule layers, whose convolution and recurrent state restart at each sample and skip the padding."""

import functools
import heapq
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rope_patch._batch.record import Batch
from rope_patch._errors import RopePatchError
from rope_patch._forward.backends import Usage
from rope_patch._forward.layout import TokenLayout
from rope_patch._models import releases
from rope_patch._patching import Function, origin
from rope_patch._patching.engine import engine

# The log of a forget gate that leaves 1e-13 of the state, which is nothing in fp32. Kernels sum these logs over a
# chunk, so a larger one would only cost precision.
_FORGET_EVERYTHING = -30.0
# The recurrence pads each row to whole chunks of 64 tokens, which would swamp much narrower rows.
_MIN_WIDTH = 256
# Shorter rows may add this much padding at most, since the recurrence's memory grows with it.
_MOST_GROWTH = 1.25


class LinearAttentionBackend:
    """Runs the layers' kernels, which always get padded rows, even where the rest of the model runs on a flat row."""

    def __init__(self, model: Any, batch: Batch, layout: TokenLayout | None, usage: Usage) -> None:
        self.batch, self.layout, self.usage = batch, layout, usage
        has_holes = batch.is_on_host and self._compare_with_unpatched(model)
        skips_padding = has_holes or layout is not None
        if layout is not None and batch.attention_mask is not None and not batch.packed:
            self.layout, skips_padding = _from_right_padded_rows(layout, batch.attention_mask), False
        self._mask = batch.on_device(batch.attention_mask) if skips_padding else None
        self._starts: Tensor | None
        self._sample: Tensor | None
        self._starts, self._sample = batch.sample_indices() if batch.packed or self._mask is not None else (None, None)
        self._most_samples = max(int(batch.first_tokens().sum(1).max()), 1) if batch.is_on_host else 1

    def _compare_with_unpatched(self, model: Any) -> bool:
        """Note what transformers would get wrong, and return whether any row has padding between its tokens."""
        batch, module, (left, holes, _) = self.batch, origin(type(model).forward), self.batch.padding()
        is_patched = ("linear_attention_packing", module) in engine.active
        if is_patched and batch.past:
            _refuse_where_the_state_is_lost(model)
            if left and batch.attention_mask is not None:
                # Left padding is a hole when it follows cached tokens.
                cached = batch.past - (0 if batch.past_padding is None else batch.past_padding)
                holes = holes or bool((~batch.attention_mask[:, :1] & (cached > 0)).any())
        if is_patched and holes:
            self.usage.repairing(
                "holes in linear attention",
                "transformers would have let the padding between a row's tokens into linear attention. It is skipped.",
            )
        elif left and batch.rows == 1 and not batch.past and ("linear_attention_padding", module) in engine.active:
            self.usage.repairing(
                "padded linear attention",
                "at batch size 1 transformers would have fed left padding into linear attention. It is now masked.",
            )
        return holes

    def convolve(self, kernel: Function, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Any:
        """Run the convolution on ``[batch, channels, seq]``. A cache may have put earlier tokens in front."""
        options["seq_idx"] = None
        self.usage.record("convolution")
        if self.layout is None:
            return self._convolve_rows(kernel, x, weight, bias, options)
        rows = self.layout.scatter(x.transpose(1, 2)).transpose(1, 2)
        return self.layout.gather(self._convolve_rows(kernel, rows, weight, bias, options).transpose(1, 2)).mT

    def _convolve_rows(self, kernel: Function, x: Tensor, weight: Tensor, bias: Any, options: dict[str, Any]) -> Any:
        if self._sample is None:
            return kernel(x, weight, bias, **options)
        cached = x.shape[-1] - self.batch.length
        sample = functional.pad(self._sample.to(x.device), (cached, 0))
        if self._mask is None:
            if not self.batch.is_on_host or torch.compiler.is_compiling():
                return _masked_convolution(x, weight, bias, sample, options["activation"])
            # causal-conv1d keeps samples apart by itself, but only in this memory layout.
            if x.stride(1) == 1 and releases.takes(releases.bound_kernel(kernel, x.device), "seq_idx"):
                self.usage.record("kernel boundaries")
                return kernel(x, weight, bias, **{**options, "seq_idx": sample.int()})
        # Each sample gets the zeros in front of it that it would have alone. All padding goes to one spare column.
        lookback = weight.shape[-1] - 1
        width = x.shape[-1] + lookback * (self._most_samples - 1) + 1
        if self._mask is None:
            columns = torch.arange(x.shape[-1], device=x.device) + lookback * sample
        else:
            mask = functional.pad(self._mask.to(x.device), (cached, 0), value=True)
            columns = torch.where(mask, mask.cumsum(1) - 1 + lookback * sample, width - 1)
        rows, spread = torch.arange(x.shape[0], device=x.device)[:, None], x.new_zeros(x.shape[0], width, x.shape[1])
        spread[rows, columns] = x.mT
        return kernel(spread.mT, weight, bias, **options).mT[rows, columns].mT

    def recur(self, kernel: Function, *states: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
        """Run the recurrence. `g` is the log of the forget gate, and `beta` is the write strength."""
        caller_marked_samples = [options.pop(name, None) is not None for name in ("cu_seqlens", "seq_idx")]
        batch, inputs = self.batch, [*states, g, beta]
        self.usage.record("recurrence")
        inputs = inputs if self.layout is None else list(map(self.layout.scatter, inputs))
        inputs = inputs if self._mask is None else _skip_padding(self._mask, inputs)

        def run(inputs: list[Tensor], **more: Any) -> Any:
            return kernel(*inputs[:-2], g=inputs[-2], beta=inputs[-1], **options, **more)

        if not batch.packed:
            output, state = run(inputs)
            return output if self.layout is None else self.layout.gather(output), state
        # Only in the batch's own rows does each row begin with one state, and end with one.
        keeps_states = options.get("initial_state") is not None or (
            options.get("output_final_state") and batch.rows > 1
        )
        is_eager = batch.is_on_host and not torch.compiler.is_compiling()
        may_rearrange = is_eager and not keeps_states and inputs[0].shape[1] == batch.length
        bound = releases.bound_kernel(kernel, inputs[0].device) if may_rearrange else None
        takes_cu_seqlens = bound is not None and releases.takes(bound, "cu_seqlens")
        if takes_cu_seqlens:
            cu_seqlens = self._cu_seqlens.to(inputs[0].device)
            output, state = run([tensor.flatten(0, 1)[None] for tensor in inputs], cu_seqlens=cu_seqlens)
            output, state = output[0].unflatten(0, inputs[0].shape[:2]), None if state is None else state[-1:]
        elif may_rearrange and bound is None and (short := self._short_rows) is not None:
            gathered = list(map(short.gather, self._restart_samples(inputs)))
            output, state = run(_skip_padding(self._short_rows_mask, gathered))
            last = int(short.scatter_indices[-1]) // short.shape[1]
            output, state = short.scatter(output), None if state is None else state[last : last + 1]
        else:
            output, state = run(self._restart_samples(inputs))
        kernels_suffice = takes_cu_seqlens and "kernel boundaries" in self.usage.events and all(caller_marked_samples)
        if not (kernels_suffice and batch.rows == 1 and batch.attention_mask is None):
            self.usage.repairing(
                "packed linear attention",
                "transformers would have carried linear attention's convolution and state from one packed sample into "
                "the next, or refused the batch. Both now restart at each sample.",
            )
        return output if self.layout is None else self.layout.gather(output), state

    def _restart_samples(self, inputs: list[Tensor]) -> list[Tensor]:
        """A sample's first forget gate only scales the state before it, so closing that gate restarts the state."""
        assert self._starts is not None and self._sample is not None
        *states, g, beta = inputs
        restarts = (self._starts & (self._sample > 0)).to(g.device)
        return [*states, g.masked_fill(restarts[:, : g.shape[1], None], _FORGET_EVERYTHING), beta]

    @functools.cached_property
    def _cu_seqlens(self) -> Tensor:
        # One tensor serves all layers, since the kernel caches what it derives from it.
        return self.batch.on_device(self.batch.segments_with_padding().cu_seqlens)

    @functools.cached_property
    def _short_rows(self) -> TokenLayout | None:
        return into_shorter_rows(self.batch)

    @functools.cached_property
    def _short_rows_mask(self) -> Tensor:
        return self.batch.on_device(self._short_rows and self._short_rows.attention_mask)


def _from_right_padded_rows(flat: TokenLayout, mask: Tensor) -> TokenLayout:
    """The same flat row, scattered to rows that start with their first token. What follows a sample needs no mask."""
    rows, width = len(mask), int(mask.sum(1).max())
    slots = (mask.cumsum(1) - 1 + width * torch.arange(rows, device="cpu")[:, None]).flatten()
    scatter_indices = slots.new_full((rows * width,), -1)
    scatter_indices[slots[mask.flatten()]] = flat.scatter_indices[mask.flatten()]
    return TokenLayout(replace(flat.batch, length=width), slots[flat.gather_indices], None, scatter_indices)


def into_shorter_rows(batch: Batch) -> TokenLayout | None:
    """Spread whole samples over more and shorter rows, since PyTorch's recurrence loops over the chunks of a row."""
    segments = batch.segments_with_padding()
    lengths, total = segments.cu_seqlens.diff().numpy(), batch.rows * batch.length
    count = -(-total // max(segments.max_seqlen, _MIN_WIDTH))
    while count > batch.rows:
        loads, row_of = [(0, row) for row in range(count)], np.empty_like(lengths)
        for segment in np.argsort(-lengths, kind="stable").tolist():
            load, row_of[segment] = loads[0]
            heapq.heapreplace(loads, (load + int(lengths[segment]), loads[0][1]))
        if count * (width := max(loads)[0]) <= _MOST_GROWTH * total:
            mask = torch.arange(width, device="cpu") < torch.from_numpy(np.bincount(row_of, lengths, count))[:, None]
            tokens = torch.from_numpy(row_of.repeat(lengths).argsort(kind="stable"))
            return TokenLayout(batch, tokens[mask.flatten().cumsum(0) - 1].view_as(mask), mask)
        count = count * 3 // 4
    return None


def _refuse_where_the_state_is_lost(model: Any) -> None:
    mixer = next(layer.linear_attn for layer in model.layers if hasattr(layer, "linear_attn"))
    if releases.restarts_linear_attention(mixer):
        raise RopePatchError(
            "This call adds several tokens to a cache, and this transformers would restart linear attention at them. "
            "Feed them one at a time, start again with the whole conversation, or use transformers 5.7 or later."
        )


def _skip_padding(attention_mask: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    """With both gates at zero, a padding token neither fades the state nor writes to it."""
    *states, g, beta = inputs
    padding = ~attention_mask.to(g.device)[:, : g.shape[1], None]
    return [*states, g.masked_fill(padding, 0), beta.masked_fill(padding, 0)]


def _masked_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, sample: Tensor, activation: str | None) -> Any:
    """The same convolution in shapes that do not depend on the number of samples, for a compiler to fuse."""
    lookback, length = weight.shape[-1] - 1, x.shape[-1]
    earlier, earlier_sample = functional.pad(x.float(), (lookback, 0)), functional.pad(sample, (lookback, 0))
    total: Any = 0 if bias is None else bias[:, None]
    for tap in range(lookback + 1):
        same = earlier_sample[:, None, tap : tap + length] == sample[:, None]
        total = total + weight[:, tap, None] * earlier[..., tap : tap + length] * same
    if activation is not None:
        total = sys.modules["transformers.activations"].ACT2FN[activation](total)
    return total.to(x.dtype)
