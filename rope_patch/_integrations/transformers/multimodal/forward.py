"""The forward that joins tower and text model: it is given checked inputs and positions of its own."""

from typing import Any

import torch
from torch import Tensor

from rope_patch import _notices
from rope_patch._integrations.transformers.multimodal import numbering, ranks, scope
from rope_patch._integrations.transformers.multimodal.cache import cache_in, remember
from rope_patch._integrations.transformers.multimodal.layout import (
    Layout,
    drop_empty,
    encoded,
    has_features,
    has_grids,
    ids_from_embeddings,
    read_layout,
)
from rope_patch._integrations.transformers.multimodal.numbering import Chunk
from rope_patch._integrations.transformers.multimodal.release import TYPES, Release
from rope_patch._patching import parameter_names
from rope_patch._patching.ledger import Function
from rope_patch._positions.media import MODALITIES, Modality
from rope_patch._positions.tokens import tokens_of

# [batch, seq] for each modality whose placeholders are not simply all its slots.
Slots = dict[Modality, Tensor]


def build_forward(release: Release, original: Function) -> Function:
    names = parameter_names(original, "input_ids", "inputs_embeds", "position_ids", "pixel_values", "image_grid_thw")
    # These read tensors on the host, as stock does wherever there are images.
    prepare_media, finish, pad_passes = map(torch.compiler.disable, (_prepare_media, _finish, _pad_passes))

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(names, args, strict=False), **kwargs)
        tokens = tokens_of(inputs)
        given = inputs.get("position_ids")
        if tokens is None or tokens.shape[1] == 0 or tokens.is_meta or not numbers_by_our_index(self):
            return original(self, **inputs)
        if emptied := drop_empty(inputs):
            _check_needs_none(self, release, inputs, emptied)
        explicit = given is not None and given.ndim != 2
        features = any(has_features(inputs, modality) for modality in MODALITIES)
        if explicit and not features and tokens.shape[1] == 1:
            return original(self, **inputs)

        chunk, slots = numbering.chunk_of(inputs), {}
        eager = not torch.compiler.is_compiling() and not (tokens.is_cuda and torch.cuda.is_current_stream_capturing())
        if eager and chunk.length > 1:
            chunk.past = int(chunk.past)
        media = (features or (not explicit and _holds_merged_features(inputs, chunk))) and (eager or not explicit)
        if media:
            positions, slots = prepare_media(self, release, inputs, chunk)
        elif explicit:
            positions = given
        else:
            positions = numbering.text_positions(chunk, release.pad, release.text_skips_padding, given)
            if eager and given is None:
                _prepare_text(self, release, chunk, positions)
        if not explicit:
            # Only a caller's own ids can say where packed samples start, so only they make a text row.
            inputs["position_ids"] = positions[1:] if given is None else positions
        if ranks.tower_is_shared(self):
            slots = pad_passes(self, inputs, chunk, slots)

        if slots:
            with scope.setting("slots", slots):
                output = original(self, **inputs)
        else:
            output = original(self, **inputs)
        if media or (eager and chunk.length > 1):
            finish(output, chunk, positions)
        return output

    return forward


def build_get_placeholder_mask(original: Function) -> Function:
    parameter_names(original, "input_ids", "inputs_embeds", "image_features", "video_features")

    def get_placeholder_mask(self: Any, input_ids: Any, inputs_embeds: Tensor, *args: Any, **kwargs: Any) -> Any:
        slots = scope.current("slots")
        if not slots:
            return original(self, input_ids, inputs_embeds, *args, **kwargs)
        # Asked without the features, upstream counts nothing. They were counted before the tower ran.
        return tuple(
            slots[modality].to(mask.device)[..., None].expand_as(mask) if modality in slots else mask
            for modality, mask in zip(MODALITIES, original(self, input_ids, inputs_embeds), strict=True)
        )

    return get_placeholder_mask


def numbers_by_our_index(model: Any) -> bool:
    """False where a subclass or another patcher has its own idea of positions, which is then left to apply."""
    if hasattr(model.get_rope_index, "_rope_patch_site"):
        return True
    _notices.say_once("own_rope_index", f"{type(model).__name__} has its own get_rope_index, which is left in charge.")
    return False


def _check_needs_none(model: Any, release: Release, inputs: dict[str, Any], emptied: list[Modality]) -> None:
    """Empty pixel tensors are fine for rows of text, but not for rows whose images went to another micro-batch."""
    text = {key: inputs.get(key) for key in ("input_ids", "inputs_embeds")}
    nothing = {key: torch.empty(0, 3) for modality in emptied for key in (modality.pixels, modality.grids)}
    read_layout(model, release, {**text, **nothing}, numbering.chunk_of(inputs).real())
    _notices.repaired("no_images", "a batch had pixel tensors of no image at all. It runs as text.")


def _holds_merged_features(inputs: dict[str, Any], chunk: Chunk) -> bool:
    """Whether grids that come with no pixels describe this chunk. While decoding, they are left from the prompt."""
    if not has_grids(inputs) or chunk.length == 1:
        return False
    types = inputs.get(TYPES)
    return bool(chunk.past == 0 or (types is not None and types[:, -chunk.length :].any()))


def _prepare_text(model: Any, release: Release, chunk: Chunk, positions: Tensor) -> None:
    # Given a mask, the later releases number every column of it, the cached ones too.
    trips = not release.text_skips_padding and chunk.mask is not None
    numbering.report_stale_deltas(model, release, chunk, stock_trips=trips)
    if release.text_skips_padding and chunk.length > 1:
        numbering.publish_deltas(model, release, chunk, positions)


def _prepare_media(model: Any, release: Release, inputs: dict[str, Any], chunk: Chunk) -> tuple[Tensor, Slots]:
    chunk.past = int(chunk.past)
    given = inputs.get("position_ids")
    if given is None or given.ndim == 2:
        positions, layout = numbering.media_positions(model, release, inputs, chunk, given)
        numbering.publish_deltas(model, release, chunk, positions)
    elif _features_match_placeholders(model, release, inputs):
        # With positions of their own, callers may lay out, prune or mask an image's tokens as they like.
        return given, {}
    else:
        positions, layout = given, read_layout(model, release, inputs, chunk.real())
    return positions, _slots_among_strays(inputs, layout, chunk.device)


def _features_match_placeholders(model: Any, release: Release, inputs: dict[str, Any]) -> bool:
    vision = release.vision(model.config)
    ids = inputs.get("input_ids")
    ids = ids_from_embeddings(model, vision, inputs["inputs_embeds"]) if ids is None else ids
    mismatches = []
    for modality in MODALITIES:
        pixels, grids = inputs.get(modality.pixels), inputs.get(modality.grids)
        if (output := encoded(inputs, modality)) is not None:
            mismatches.append((ids == vision.token(modality)).sum() != sum(map(len, output.pooler_output)))
        elif pixels is not None:
            if not isinstance(grids, Tensor):
                return False
            patches = grids.prod(-1).sum().to(ids.device)
            mismatches.append(patches != pixels.shape[:-1].numel())
            mismatches.append(patches != (ids == vision.token(modality)).sum() * vision.merge**2)
    return not torch.stack(mismatches).any()


def _slots_among_strays(inputs: dict[str, Any], layout: Layout, device: torch.device) -> Slots:
    slots = {
        placed.blocks.modality: torch.from_numpy(placed.slots).to(device, non_blocking=True)
        for placed in layout.media
        if placed.strays and has_features(inputs, placed.blocks.modality)
    }
    if slots:
        _notices.repaired(
            "stray_placeholders",
            "a batch had image or video placeholders that belong to no image, as a policy may write. They are text.",
        )
    return slots


def _pad_passes(model: Any, inputs: dict[str, Any], chunk: Chunk, slots: Slots) -> Slots:
    if chunk.length == 1 and chunk.past:
        return slots
    for modality, blank in ranks.missing_passes(model, inputs, chunk.device).items():
        inputs.update(blank)
        slots[modality] = torch.zeros(chunk.batch, chunk.length, dtype=torch.bool, device=chunk.device)
    return slots


def _finish(output: Any, chunk: Chunk, positions: Tensor) -> None:
    if (cache := cache_in(output)) is None:
        return
    positions = positions.to(chunk.device).expand(-1, chunk.batch, -1)
    if len(positions) != 4:
        positions = torch.cat([numbering.text_positions(chunk, 0, True)[:1], positions.expand(3, -1, -1)])
    remember(cache, chunk.past, positions, chunk.real())
