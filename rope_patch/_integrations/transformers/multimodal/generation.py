"""Where `generate` prepares positions, runs the tower ahead of the prompt, and repeats rows for beams."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_patch._errors import RopePatchError
from rope_patch._integrations.transformers.multimodal import numbering, ranks
from rope_patch._integrations.transformers.multimodal.cache import cache_in
from rope_patch._integrations.transformers.multimodal.forward import numbers_by_our_index
from rope_patch._integrations.transformers.multimodal.layout import (
    ENCODED,
    drop_empty,
    encoded,
    has_features,
    has_grids,
    read_layout,
)
from rope_patch._integrations.transformers.multimodal.release import TYPES, Release
from rope_patch._patching import Ledger, parameter_names
from rope_patch._patching.ledger import Function
from rope_patch._positions.media import MODALITIES, SECONDS, take, to_host
from rope_patch._positions.slots import Placed, check_pixels
from rope_patch._positions.tokens import tokens_of

_MEDIA_KEYS = (*(key for modality in MODALITIES for key in (modality.pixels, modality.grids)), SECONDS, ENCODED)


def install(generation_class: type, release: Release, ledger: Ledger) -> None:
    def wrap(name: str, build: Any) -> None:
        ledger.wrap(generation_class, name, lambda original: build(release, original))

    if hasattr(generation_class, "_prepare_position_ids_for_generation"):
        wrap("_prepare_position_ids_for_generation", _number_the_prompt)
    else:
        wrap("prepare_inputs_for_generation", _number_each_step)
    if hasattr(generation_class, "_prepare_multimodal_encoder_kwargs_for_generation"):
        wrap("_prepare_multimodal_encoder_kwargs_for_generation", _encode_ahead)
    wrap("_expand_inputs_for_generation", _repeat_rows)


def _number_the_prompt(release: Release, original: Function) -> Function:
    """From transformers 5.2, `generate` asks once and counts on from there."""
    parameter_names(original, "inputs_tensor", "model_kwargs")

    def prepare(self: Any, inputs_tensor: Tensor, model_kwargs: dict[str, Any]) -> Tensor:
        if not numbers_by_our_index(self.model):
            return original(self, inputs_tensor, model_kwargs)
        drop_empty(model_kwargs)
        whole = _with_tokens(model_kwargs, inputs_tensor)
        cache, mask = cache_in(whole), whole.get("attention_mask")
        past = 0 if cache is None else int(cache.get_seq_length())
        # The caller passes either the whole conversation or only what the cache lacks; the mask tells which.
        length = inputs_tensor.shape[1]
        cached = past if past < length and (mask is None or mask.shape[-1] == length) else 0
        chunk = _uncached(self.model, release, whole, cached)
        for key in _MEDIA_KEYS:
            model_kwargs.pop(key, None)
        model_kwargs.update({key: chunk[key] for key in _MEDIA_KEYS if key in chunk})
        # Cached columns are cut off before any forward, but they are counted.
        return torch.nn.functional.pad(_number(self.model, release, chunk), (past, 0))

    return prepare


def _number_each_step(release: Release, original: Function) -> Function:
    """Earlier releases ask at every step, and answer from the model's `rope_deltas`."""
    names = parameter_names(original, "input_ids", "position_ids", "pixel_values")

    def prepare(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        whole = dict(zip(names, args, strict=False), **kwargs)
        if whole.get("position_ids") is not None or not numbers_by_our_index(self.model):
            return original(self, **whole)
        drop_empty(whole)
        # Any ids keep upstream from working out its own.
        prepared = original(self, **{**whole, "position_ids": torch.zeros_like(whole["input_ids"])})
        tokens = tokens_of(prepared)
        if tokens.shape[1] == 1:
            chunk = {key: value for key, value in whole.items() if key not in _MEDIA_KEYS}
        else:
            source = whole["input_ids"] if tokens.ndim == 2 else whole["inputs_embeds"]
            cached = source.shape[1] - tokens.shape[1]
            chunk = _uncached(self.model, release, _with_tokens(whole, source), cached)
            # Upstream drops all pixels once the cache holds anything, even those of a new image.
            prepared.update({key: chunk.get(key) for key in _MEDIA_KEYS if key in prepared})
        prepared["position_ids"] = _number(self.model, release, _with_tokens(chunk, tokens))
        return prepared

    return prepare


def _encode_ahead(release: Release, original: Function) -> Function:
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
        if ranks.tower_is_shared(self.model):
            for blank in ranks.missing_passes(self.model, model_kwargs, self.device).values():
                self.model.get_image_features(*blank.values())
        return {**original(self, model_kwargs), **grids}

    return prepare


def _repeat_rows(release: Release, original: Function) -> Function:
    """Upstream counts placeholders to find each row's images, which fails once some of them are text."""
    names = parameter_names(original, "expand_size", "input_ids")

    def expand(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(names, args, strict=False), **kwargs)
        copies, ids = inputs.get("expand_size", 1), inputs.get("input_ids")
        if copies == 1 or not has_grids(inputs):
            return original(self, **inputs)
        drop_empty(inputs)
        whole = _with_tokens(inputs, inputs["inputs_embeds"] if ids is None or not ids.numel() else ids)
        media = {key: inputs.pop(key) for key in _MEDIA_KEYS if key in inputs}
        for placed in read_layout(self.model, release, whole, None).media:
            rows = placed.item_starts()[0]
            items = np.tile(np.arange(len(rows)), copies)
            _keep(media, placed, items[rows[items].argsort(kind="stable")].tolist())
        ids, inputs = original(self, **inputs)
        return ids, {**inputs, **media}

    return expand


def _with_tokens(inputs: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
    """The arguments as a forward would get them: with ids where there are any, else with embeddings."""
    ids = inputs.get("input_ids")
    if tokens.ndim == 3 and ids is not None and ids.shape[1] == tokens.shape[1]:
        tokens = ids
    is_ids = tokens.ndim == 2
    return {**inputs, "input_ids": tokens if is_ids else None, "inputs_embeds": None if is_ids else tokens}


def _uncached(model: Any, release: Release, whole: dict[str, Any], cached: int) -> dict[str, Any]:
    """The arguments without the columns that the cache holds, and without the images in them."""
    if not cached:
        return whole
    chunk = dict(whole)
    for key in ("input_ids", "inputs_embeds", TYPES):
        if whole.get(key) is not None:
            chunk[key] = whole[key][:, cached:]
    try:
        media = read_layout(model, release, whole, None).media if has_grids(whole) else []
    except RopePatchError:
        return chunk  # The grids are then those of the new images alone, and are checked as such.
    for placed in media:
        _keep(chunk, placed, np.flatnonzero(placed.item_starts()[1] >= cached).tolist())
    drop_empty(chunk)
    return chunk


def _keep(inputs: dict[str, Any], placed: Placed, items: list[int]) -> None:
    modality = placed.blocks.modality
    inputs.update(take(inputs, modality, placed.blocks.grids, items))
    if (output := encoded(inputs, modality)) is None:
        return
    output = copy.copy(output)
    output.pooler_output = [output.pooler_output[item] for item in items]
    if getattr(output, "deepstack_features", None):
        output.deepstack_features = [[layer[item] for item in items] for layer in output.deepstack_features]
    inputs[ENCODED] = {**inputs[ENCODED], modality.name: output if items else None}


def _number(model: Any, release: Release, inputs: dict[str, Any]) -> Tensor:
    chunk = numbering.chunk_of(inputs)
    if has_grids(inputs) or any(has_features(inputs, modality) for modality in MODALITIES):
        positions, _ = numbering.media_positions(model, release, inputs, chunk)
    else:
        positions = numbering.text_positions(chunk, release.pad, True)
        if chunk.length == 1:
            return positions
        numbering.report_stale_deltas(model, release, chunk)
    numbering.publish_deltas(model, release, chunk, positions)
    return positions
