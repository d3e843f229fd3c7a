"""Prefills each distinct prompt once, and copies its cache to the rows that repeat it.

This is called in place of the text model, after the vision model has put the image features among the embeddings. So it
needs to know nothing about images, and equal ids with different pixels are different prompts.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.arguments import MEDIA_KEYS, TYPES, tokens_of
from rope_patch._batch.host import Array, to_host
from rope_patch._generation import eligibility
from rope_patch._generation.prefill_plan import PrefixSplit, best_split, distinct_rows
from rope_patch._models import releases
from rope_patch._patching import Function
from rope_patch._reporting import optimisations

NAME = "shared_prefill"
# Sharing a prefix takes a second forward pass. It pays once the tokens saved, times the square of the hidden size,
# reach this: on a GPU, a pass costs the host as long as 1,000 tokens of an 8B model take to compute.
SECOND_PASS_COST = {"cpu": 5e5, "accelerator": 1.6e10}

_PER_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "visual_pos_masks")
# Qwen3-VL adds these to its first layers. Each has a row for every true value of `visual_pos_masks`.
_DEEPSTACK = "deepstack_visual_embeds"
# Vision models pass these on, and text models do not read them.
_UNREAD = (TYPES, *MEDIA_KEYS)


def run(obstacle: Callable[[], str | None], text_model: Any, call: Function, /, *args: Any, **inputs: Any) -> Any:
    """Run the text model's prefill. If rows were shared, its output holds only the last column's hidden states."""
    unknown = "positional arguments" if args else _unknown_input(inputs)
    if unknown:
        optimisations.record_off(NAME, f"{type(text_model).__name__} was called with {unknown}.")
        return call(*args, **inputs)
    prompts = _Prompts(inputs)
    tokens = prompts.signatures()
    distinct, copies = distinct_rows(tokens)
    split = _worthwhile_split(text_model, prompts, tokens[distinct])
    if len(distinct) == prompts.rows and split is None:
        return call(**inputs)
    if reason := obstacle():
        optimisations.record_off(NAME, reason)
        return call(**inputs)
    if not prompts.are_equal(distinct, copies, split):
        optimisations.record_off(NAME, "prompts that seemed equal differed in their embeddings or masks.")
        return call(**inputs)

    cache = releases.cache_of(inputs)
    if split is not None:
        call(**prompts.part(distinct[split.sources], 0, split.column))
        _copy_rows(cache, split.source_of, split.shift)
    output = call(**prompts.part(distinct, 0 if split is None else split.column, prompts.length))
    _copy_rows(cache, copies)
    output.last_hidden_state = output.last_hidden_state[:, -1:][copies]
    computed = len(distinct) * prompts.length - (0 if split is None else split.tokens_saved)
    optimisations.record_saving(NAME, given=prompts.rows * prompts.length, computed=computed)
    return output


def _unknown_input(inputs: Mapping[str, Any]) -> str | None:
    if releases.cache_of(inputs) is None:  # Phi-3 drops it for a prompt past its original length.
        return "no cache"
    mask, shape = inputs.get("attention_mask"), tokens_of(inputs).shape[:2]
    is_padding_mask = getattr(mask, "shape", None) == shape
    if not (is_padding_mask or all(isinstance(part, Tensor) and part.ndim == 4 for part in _built_masks(mask))):
        return "an attention mask that is neither [batch, seq] nor [batch, heads, seq, seq]"
    if inputs.get("position_ids") is None or inputs["position_ids"].shape[-1] != shape[1]:
        return "no position id for each token"
    others = inputs.keys() - {*_PER_TOKEN, _DEEPSTACK, *_UNREAD}
    return next((name for name in sorted(others) if isinstance(inputs[name], Tensor | list | tuple | dict)), None)


def _built_masks(mask: Any) -> list[Any]:
    """Gemma 3 and PaliGemma pass masks that they have built themselves, some with one for each kind of layer."""
    return [part for part in (mask.values() if isinstance(mask, dict) else [mask]) if part is not None]


def _rows_of_built_masks(mask: Any, rows: Tensor) -> Any:
    if isinstance(mask, dict):
        return {kind: _rows_of_built_masks(part, rows) for kind, part in mask.items()}
    return mask if mask is None or len(mask) == 1 else mask[rows]


class _Prompts:
    """The text model's arguments."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        self.inputs = {name: value for name, value in inputs.items() if name not in _UNREAD}
        mask: Any = inputs.get("attention_mask")
        self.tokens = tokens_of(inputs)
        is_built = mask is not None and getattr(mask, "ndim", None) != 2
        self.mask: Any = None if is_built else mask
        self.built_mask: Any = mask if is_built else None
        self.rows, self.length = self.tokens.shape[:2]
        self.positions = inputs["position_ids"].expand(*inputs["position_ids"].shape[:-2], self.rows, -1)
        self.is_visual = inputs.get("visual_pos_masks")
        if self.is_visual is not None:
            self.feature_rows = self.is_visual.flatten().cumsum(0).view(self.rows, -1) - 1

    def signatures(self) -> Array:
        """``[rows, length, features]`` on the host: the mask, the id or the sum of the embedding, and the positions."""
        content = self.tokens if self.tokens.ndim == 2 else self.tokens.sum(-1, dtype=torch.float32)
        mask, content, positions = to_host([self.mask, content, self.positions.reshape(-1, self.rows, self.length)])
        return np.stack([np.ones_like(content) if mask is None else mask, content, *positions], -1, dtype=np.float64)

    def are_equal(self, distinct: Array, copies: Array, split: PrefixSplit | None) -> bool:
        """Whether the tokens that are to be copied are really equal, since equal sums do not prove it."""
        for mask in _built_masks(self.built_mask):
            if len(mask) > 1 and not torch.equal(mask, mask[distinct[copies]]):
                return False
        if self.tokens.ndim == 2:
            return True
        # A row repeats its source, moved right by a shift, up to an end column.
        spans = [(row, source, 0, self.length) for row, source in enumerate(distinct[copies])]
        if split is not None:
            sources = distinct[split.sources[split.source_of]]
            spans += zip(distinct, sources, split.shift, np.full_like(distinct, split.column), strict=True)
        equal = [
            (own == other).all()
            for row, source, shift, end in spans
            if row != source and shift < end
            for own, other in zip(self._content(row, shift, end), self._content(source, 0, end - shift), strict=True)
        ]
        return not equal or bool(torch.stack(equal).all())

    def _content(self, row: int, start: int, end: int) -> list[Tensor]:
        content = [self.tokens[row, start:end]]
        if self.is_visual is not None:
            is_visual, feature_rows = self.is_visual[row, start:end, None], self.feature_rows[row, start:end]
            content += [features[feature_rows] * is_visual for features in self.inputs[_DEEPSTACK]]
        return content if self.mask is None else [part * self.mask[row, start:end, None].bool() for part in content]

    def part(self, rows: Array, start: int, end: int) -> dict[str, Any]:
        """The arguments for these rows and columns, given a cache that holds the columns before them."""
        index = torch.from_numpy(rows).to(self.tokens.device)
        part = {
            "input_ids" if self.tokens.ndim == 2 else "inputs_embeds": self.tokens[index, start:end],
            "position_ids": self.positions[..., index, start:end],
            "attention_mask": _rows_of_built_masks(self.built_mask, index)
            if self.mask is None
            else self.mask[index, :end],
        }
        if self.is_visual is not None:
            part["visual_pos_masks"] = is_visual = self.is_visual[index, start:end]
            feature_rows = self.feature_rows[index, start:end][is_visual]
            part[_DEEPSTACK] = [features[feature_rows] for features in self.inputs[_DEEPSTACK]]
        return {**self.inputs, **part}


def _worthwhile_split(text_model: Any, prompts: _Prompts, tokens: Array) -> PrefixSplit | None:
    cost = SECOND_PASS_COST["cpu" if prompts.tokens.is_cpu else "accelerator"]
    rows, length = tokens.shape[:2]
    least = max(cost / text_model.config.hidden_size**2, rows * length / 4)
    if (rows - 1) * length < least or not _may_run_in_two_passes(text_model, prompts):
        return None
    is_real, text_positions = tokens[..., 0] != 0, tokens[..., 2]
    if not is_real[:, -1].all() or (is_real[:, :-1] & ~(is_real[:, 1:] & (np.diff(text_positions) == 1))).any():
        return None  # The rows are packed, or not padded on the left alone.
    may_shift = all(hasattr(layer, "keys") for layer in releases.cache_of(prompts.inputs).layers)
    split = best_split(tokens, is_real.argmax(1), may_shift)
    return split if split is not None and split.tokens_saved >= least else None


def _may_run_in_two_passes(text_model: Any, prompts: _Prompts) -> bool:
    """Not if the first pass would see less, lose keys to a window, or be rotated with other frequencies."""
    config, layers = text_model.config, releases.cache_of(prompts.inputs).layers
    is_causal = prompts.inputs.get("is_causal") is not False and getattr(config, "is_causal", True)
    return (
        is_causal
        and prompts.built_mask is None
        and getattr(config, "use_bidirectional_attention", None) in (None, False, "vision")
        and all(getattr(layer, "sliding_window", np.inf) >= prompts.length for layer in layers)
        and not eligibility.scales_with_length(text_model)
    )


def _copy_rows(cache: Any, sources: Array, shift: Array | None = None) -> None:
    """Give row ``i`` of the cache the contents of row ``sources[i]``, moved ``shift[i]`` columns to the right."""
    if np.array_equal(sources, np.arange(len(sources))):
        return
    rows = torch.from_numpy(sources)
    for layer in cache.layers:
        if shift is None or not shift.any():
            rows = rows.to(layer.device or rows.device)
            layer.reorder_cache(rows)
            continue
        # The columns that come in on the left are padding, so any value serves.
        columns = (torch.arange(layer.keys.shape[2]) - torch.from_numpy(shift)[:, None]).clamp(min=0)
        index = rows[:, None].to(layer.device), slice(None), columns.to(layer.device)
        layer.keys, layer.values = (states[index].transpose(1, 2) for states in (layer.keys, layer.values))
