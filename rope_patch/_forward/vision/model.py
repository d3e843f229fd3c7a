"""The vision model's forward wrapper: checks the batch's media, and passes correct M-RoPE position ids down."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch import record
from rope_patch._batch.arguments import drop_empty, has_features, has_grids, has_mrope_ids, tokens_of
from rope_patch._batch.host import is_traced, under_other_tracer
from rope_patch._batch.media import ALL_MODALITIES, AUDIO, IMAGE, VIDEO, Modality
from rope_patch._batch.positions import text_positions
from rope_patch._batch.record import Batch
from rope_patch._forward import context, savings
from rope_patch._forward.context import SHARED_PREFIXES
from rope_patch._forward.vision import batch_positions, idle_tower
from rope_patch._forward.vision.batch_positions import BatchPositions
from rope_patch._forward.vision.distinct_media import DeduplicatingTower, MediaBatch, find_duplicates
from rope_patch._generation import rope_deltas
from rope_patch._models import distributed, releases, third_party
from rope_patch._models.rope_index_rules import RopeIndexRules
from rope_patch._patching import argument_binder
from rope_patch._patching.ledger import Function
from rope_patch._patching.views import shallow_copy
from rope_patch._reporting import notices


def wrap_forward(rules: RopeIndexRules, original: Function) -> Function:
    bind = argument_binder(original, "input_ids", "inputs_embeds", "position_ids", "pixel_values", "image_grid_thw")
    # These sync to the host, as transformers does wherever there are images.
    with_media, prepare, remember = map(
        torch.compiler.disable, (batch_positions.compute, _prepare_tower, _remember_positions)
    )

    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = bind(args, kwargs)
        tokens, given, is_mrope_given = tokens_of(arguments), arguments.get("position_ids"), has_mrope_ids(arguments)
        if tokens is None or _under_other_tracer(tokens, arguments) or tokens.shape[1] == 0:
            return original(model, *args, **kwargs)
        if third_party.is_continuous_batching(model, arguments):
            return original(model, *args, **kwargs)
        empty_modalities = drop_empty(arguments)
        features, traced = has_features(arguments), is_traced(tokens)
        # While decoding, the grids are left over from the prompt.
        has_media = features or (not is_mrope_given and has_grids(arguments) and tokens.shape[1] > 1)
        decoding = is_mrope_given and not features and tokens.shape[1] == 1
        has_media = (has_media and not (is_mrope_given and traced)) or (bool(empty_modalities) and not decoding)
        if decoding or not batch_positions.is_left_to_us(model):
            return original(model, **arguments)
        if not ((has_media and given is None) or record.shapes_fit(arguments)):
            return original(model, **arguments)

        compute = with_media if has_media else batch_positions.compute
        computed = compute(model, rules, _with_empty(arguments, empty_modalities), has_media)
        if empty_modalities:
            notices.repaired(
                "no_images",
                "a batch had empty pixel tensors, on which the vision tower would fail. It runs without them.",
            )
        batch = computed.batch
        # Plain text keeps the caller's own 2-D ids, which each family reads in its own way.
        if not is_mrope_given and (given is None or batch.media or computed.rope_delta is not None):
            # Only the caller's ids can say where packed samples start, so only then is there a row of text positions.
            arguments["position_ids"] = computed.positions[1:] if given is None else computed.positions
        # Note the grids first, since `prepare` may add a blank image to keep the ranks in step.
        grids = [(arguments.get(modality.grids), on_host) for modality, on_host in (batch.grids or {}).items()]
        runner = prepare(model, rules, arguments, batch) if has_media or _ranks_wait_for_tower(model) else model
        if traced or not batch.is_on_host:
            output = original(runner, **arguments)
        else:
            approval = _approved_savings(model, arguments, batch)
            first_copies = find_duplicates(arguments, batch) if SHARED_PREFIXES in approval.get("savings", ()) else {}
            media = MediaBatch(
                batch, arguments.get("attention_mask"), arguments.get("position_ids"), grids, first_copies
            )
            if first_copies:
                runner = shallow_copy(runner, visual=DeduplicatingTower(model.visual, arguments, media))
            with context.updated(media=media, **approval):
                output = original(runner, **arguments)
        if batch.is_on_host:
            remember(model, output, computed)
        return output

    return forward


def _approved_savings(model: Any, arguments: dict[str, Any], batch: Batch) -> dict[str, Any]:
    """The tower runs before the text model, so the allowlist is asked here already."""
    if not (batch.comparable and batch.media and savings.are_requested(arguments)):
        return {}
    return {"savings": savings.allowed(releases.text_model_in(model)), "approved": True}


def _under_other_tracer(tokens: Tensor, arguments: dict[str, Any]) -> bool:
    if (traced := under_other_tracer(tokens)) and has_features(arguments) and not has_mrope_ids(arguments):
        notices.say_once(
            "tracer",
            "under this tracer, rope_patch cannot read the batch, so images get transformers' own position ids.",
        )
    return traced


def _with_empty(arguments: dict[str, Any], empty_modalities: list[Modality]) -> dict[str, Any]:
    """Put the empty tensors back for the check, which refuses rows whose images went to another micro-batch."""
    keys = [key for modality in empty_modalities for key in (modality.pixels, modality.grids)]
    return {**arguments, **{key: torch.empty(0, 3, device="cpu") for key in keys}}


def _ranks_wait_for_tower(model: Any) -> bool:
    return distributed.has_process_group() and idle_tower.tower_is_shared(model)


def _prepare_tower(model: Any, rules: RopeIndexRules, arguments: dict[str, Any], batch: Batch) -> Any:
    """The model, or a shallow copy of it that knows which placeholders take the tower's features."""
    filled = {item.blocks.modality: item for item in batch.media if has_features(arguments, item.blocks.modality)}
    if ambiguous := [modality for modality, placed in filled.items() if placed.as_text]:
        notices.repaired(
            "stray_placeholders",
            "a batch had placeholder tokens that belong to no image, video or audio, as when a policy generates one. "
            "They are treated as text.",
        )
    if rules.spec.video_marker_keys and any(placed.blocks.modality is VIDEO for placed in batch.media):
        ambiguous = list(filled)
        if len(filled) > 1:
            notices.repaired(
                "images_and_videos",
                "a batch had both images and videos, which share a placeholder. The video markers tell them apart.",
            )
    slots = {modality: batch.on_device(torch.from_numpy(filled[modality].slots)) for modality in ambiguous}
    if _ranks_wait_for_tower(model) and not (batch.length == 1 and releases.cache_of(arguments) is not None):
        for modality, blank in idle_tower.missing_passes(
            model, rules.spec, arguments, batch.device, ALL_MODALITIES
        ).items():
            arguments.update(blank)
            # The blank's single feature is broadcast to no placeholder at all.
            slots[modality] = torch.zeros(batch.rows, batch.length, dtype=torch.bool, device=batch.device)
    return shallow_copy(model, get_placeholder_mask=partial(_placeholder_masks, model, slots)) if slots else model


def _placeholder_masks(
    model: Any, slots: dict[Modality, Tensor], input_ids: Any, inputs_embeds: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, ...]:
    # Without the features, transformers skips its count check. The plugin made that check before the tower ran.
    return tuple(
        slots[modality].to(mask.device)[..., None].expand_as(mask) if modality in slots else mask
        for modality, mask in zip(
            (IMAGE, VIDEO, AUDIO), model.get_placeholder_mask(input_ids, inputs_embeds), strict=False
        )
    )


def _remember_positions(model: Any, output: Any, computed: BatchPositions) -> None:
    """Keep this call's positions on its cache, for the calls that continue it."""
    if (filled := releases.cache_of(output)) is None:
        return
    batch = computed.batch
    positions = computed.positions.to(batch.device).expand(-1, batch.rows, -1)
    if len(positions) != 4:
        positions = torch.cat(
            [text_positions(batch, computed.rope_delta, 0, True, None)[:1], positions.expand(3, -1, -1)]
        )
    rope_deltas.remember(filled, batch, positions, computed.rope_delta)
    rope_deltas.note_on(filled, model, computed.published, batch)
