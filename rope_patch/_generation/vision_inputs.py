"""Fixes how `generate` computes a vision model's position ids, runs its tower, and repeats its rows for beams."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.arguments import (
    ENCODED,
    MEDIA_KEYS,
    TYPES,
    drop_empty,
    encoded,
    has_features,
    has_grids,
    has_media,
    has_mrope_ids,
    tokens_of,
)
from rope_patch._batch.host import Array, to_host
from rope_patch._batch.media import AUDIO, MODALITIES
from rope_patch._batch.placement import Placed, check_pixels
from rope_patch._errors import RopePatchError
from rope_patch._forward.vision import batch_positions, idle_tower
from rope_patch._models import adapters, releases
from rope_patch._models.releases import joining_model
from rope_patch._models.rope_index_rules import RopeIndexRules
from rope_patch._patching import Function, Ledger, argument_binder, parameter_names
from rope_patch._reporting import notices


def install(generation_class: type, rules: RopeIndexRules, ledger: Ledger) -> None:
    def wrap(name: str, build: Any) -> None:
        ledger.wrap(generation_class, name, lambda original: build(rules, original))

    if hasattr(generation_class, releases.PROMPT_POSITIONS_METHOD):
        wrap(releases.PROMPT_POSITIONS_METHOD, _positions_for_the_prompt)
    else:
        wrap("prepare_inputs_for_generation", _positions_at_each_step)
    if hasattr(generation_class, releases.ENCODE_AHEAD):
        wrap(releases.ENCODE_AHEAD, _encode_ahead)
    wrap("_expand_inputs_for_generation", _repeat_rows)


def _positions_for_the_prompt(rules: RopeIndexRules, original: Function) -> Function:
    """From transformers 5.2, `generate` computes the prompt's position ids once, and adds one at each step."""
    parameter_names(original, "inputs_tensor", "model_kwargs")

    def prepare(self: Any, inputs_tensor: Tensor, model_kwargs: dict[str, Any]) -> Tensor:
        if not batch_positions.is_left_to_us(joining_model(self)):
            return original(self, inputs_tensor, model_kwargs)
        drop_empty(model_kwargs)
        whole = _with_tokens(model_kwargs, inputs_tensor)
        cache, mask = releases.cache_of(whole), whole.get("attention_mask")
        past = 0 if cache is None else int(cache.get_seq_length())
        # The caller passes either the whole conversation or only what the cache lacks; the mask tells which.
        length = inputs_tensor.shape[1]
        cached = past if past < length and (mask is None or mask.shape[-1] == length) else 0
        chunk = _uncached(joining_model(self), rules, whole, cached)
        for key in MEDIA_KEYS:
            model_kwargs.pop(key, None)
        model_kwargs.update({key: chunk[key] for key in MEDIA_KEYS if key in chunk})
        # `generate` expects an id for each cached column too, and cuts those off before the forward pass.
        return torch.nn.functional.pad(_position_ids(joining_model(self), rules, chunk), (past, 0))

    return prepare


def _positions_at_each_step(rules: RopeIndexRules, original: Function) -> Function:
    """Earlier releases compute position ids at every step, from the model's `rope_deltas`."""
    bind = argument_binder(original, "input_ids", "position_ids", "pixel_values")

    def prepare(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        whole = bind(args, kwargs)
        if whole.get("position_ids") is not None or not batch_positions.is_left_to_us(joining_model(self)):
            return original(self, **whole)
        drop_empty(whole)
        # Placeholder position ids keep transformers from computing its own.
        prepared = original(self, **{**whole, "position_ids": torch.zeros_like(whole["input_ids"])})
        tokens = tokens_of(prepared)
        if tokens.shape[1] == 1:
            chunk = {key: value for key, value in whole.items() if key not in MEDIA_KEYS}
        else:
            source = whole["input_ids"] if tokens.ndim == 2 else whole["inputs_embeds"]
            cached = source.shape[1] - tokens.shape[1]
            chunk = _uncached(joining_model(self), rules, _with_tokens(whole, source), cached)
            # Upstream drops all pixels once the cache holds anything, even those of a new image.
            prepared.update({key: chunk.get(key) for key in MEDIA_KEYS if key in prepared})
        prepared["position_ids"] = _position_ids(joining_model(self), rules, _with_tokens(chunk, tokens))
        return prepared

    return prepare


def _encode_ahead(rules: RopeIndexRules, original: Function) -> Function:
    """The newest releases run the tower before the first forward, and then throw the grids away."""
    parameter_names(original, "model_kwargs")

    def prepare(self: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
        drop_empty(model_kwargs)
        grids = {}
        for modality in MODALITIES:
            if (own := model_kwargs.get(modality.grids)) is not None:
                grids[modality.grids] = own
                # Where the caller gave position ids, nothing has checked these yet.
                if (pixels := model_kwargs.get(modality.pixels)) is not None:
                    check_pixels(pixels, modality, to_host([own])[0])
        if idle_tower.tower_is_shared(model := joining_model(self)):
            for blank in idle_tower.missing_passes(model, rules.spec, model_kwargs, self.device, MODALITIES).values():
                model.get_image_features(*blank.values())
        return {**original(self, model_kwargs), **grids}

    return prepare


def _repeat_rows(rules: RopeIndexRules, original: Function) -> Function:
    """Upstream counts placeholders to find each row's images, which fails once some of them are text."""
    bind = argument_binder(original, "expand_size", "input_ids")

    def expand(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = bind(args, kwargs)
        copies, ids = inputs.get("expand_size", 1), inputs.get("input_ids")
        # With features in place and positions given, nothing reads the grids.
        unread = has_mrope_ids(inputs) and not has_features(inputs)
        if copies == 1 or not has_grids(inputs) or unread:
            return original(self, **inputs)
        drop_empty(inputs)
        whole = _with_tokens(inputs, inputs["inputs_embeds"] if ids is None or not ids.numel() else ids)
        media = {key: inputs.pop(key) for key in MEDIA_KEYS if key in inputs}
        for placed in _placed(joining_model(self), rules, whole):
            rows = placed.item_starts()[0]
            if rules.spec.audio is not None:
                _count_if_mixed_up(media, placed, rows)
            items = np.tile(np.arange(len(rows)), copies)
            _keep(media, placed, items[rows[items].argsort(kind="stable")].tolist())
        ids, inputs = original(self, **inputs)
        return ids, {**inputs, **media}

    return expand


def _count_if_mixed_up(media: dict[str, Any], placed: Placed, rows: Array) -> None:
    """The Omni thinkers repeat each patch, and each audio, as if it were a row of the batch."""
    modality = placed.blocks.modality
    if media.get(modality.pixels) is not None and (modality is not AUDIO or len(np.unique(rows)) < len(rows)):
        notices.repaired(
            "repeated_media",
            f"for beams or several answers, transformers would have mixed up {modality.pixels}. Each gets its own.",
        )


def _with_tokens(inputs: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
    """The arguments as a forward would get them: with ids where there are any, else with embeddings."""
    ids = inputs.get("input_ids")
    if tokens.ndim == 3 and ids is not None and ids.shape[1] == tokens.shape[1]:
        tokens = ids
    is_ids = tokens.ndim == 2
    return {**inputs, "input_ids": tokens if is_ids else None, "inputs_embeds": None if is_ids else tokens}


def _uncached(model: Any, rules: RopeIndexRules, whole: dict[str, Any], cached: int) -> dict[str, Any]:
    """The arguments without the columns that the cache holds, and without the images in them."""
    if not cached:
        return whole
    chunk = dict(whole)
    for key in ("input_ids", "inputs_embeds", TYPES):
        if whole.get(key) is not None:
            chunk[key] = whole[key][:, cached:]
    try:
        media = _placed(model, rules, whole) if has_grids(whole) else []
    except RopePatchError:
        return chunk  # The grids are then those of the new images alone, and are checked as such.
    for placed in media:
        _keep(chunk, placed, np.flatnonzero(placed.item_starts()[1] >= cached).tolist())
    drop_empty(chunk)
    return chunk


def _keep(inputs: dict[str, Any], placed: Placed, items: list[int]) -> None:
    modality = placed.blocks.modality
    inputs.update(adapters.DEFAULT.select(inputs, modality, items, placed.blocks.grids))
    if (output := encoded(inputs, modality)) is None:
        return
    output = copy.copy(output)
    output.pooler_output = [output.pooler_output[item] for item in items]
    if getattr(output, "deepstack_features", None):
        output.deepstack_features = [[layer[item] for item in items] for layer in output.deepstack_features]
    inputs[ENCODED] = {**inputs[ENCODED], modality.name: output if items else None}


def _placed(model: Any, rules: RopeIndexRules, whole: dict[str, Any]) -> tuple[Placed, ...]:
    """Where the images and videos lie in the whole conversation, cached or not."""
    wanted = ("input_ids", "inputs_embeds", TYPES, *MEDIA_KEYS)
    return batch_positions.read(model, rules, {key: whole.get(key) for key in wanted}).media


def _position_ids(model: Any, rules: RopeIndexRules, inputs: dict[str, Any]) -> Tensor:
    return batch_positions.compute(model, rules, inputs, has_media(inputs), for_generate=True).positions
