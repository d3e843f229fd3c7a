"""The forward that joins tower and text model: reads the batch, and hands it down with positions of its own."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch import record
from rope_patch._batch.arguments import drop_empty, has_features, has_grids, has_mrope_ids, tokens_of
from rope_patch._batch.host import is_traced, under_other_tracer
from rope_patch._batch.media import ALL_MODALITIES, AUDIO, IMAGE, VIDEO, Modality
from rope_patch._batch.positions import text_positions
from rope_patch._batch.record import Batch
from rope_patch._forward.handoff import KEYWORD, Handoff
from rope_patch._forward.once import SHARING
from rope_patch._forward.vision import batch_positions, idle_tower, rope_index
from rope_patch._forward.vision.batch_positions import BatchPositions
from rope_patch._forward.vision.distinct_media import TowerForEquals, find_equals
from rope_patch._generation import position_history, rope_deltas, vision_inputs
from rope_patch._models import Family, compatibility, releases, source
from rope_patch._models.rope_index_rules import RopeIndexRules, rules_of
from rope_patch._patching import Ledger, origin, parameter_names, require
from rope_patch._patching.engine import engine
from rope_patch._patching.ledger import Function
from rope_patch._patching.views import shallow_copy
from rope_patch._reporting import notices


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    assert family.multimodal_model and family.media
    model_class = releases.joining_class(family, module)
    outer_class = require(module, family.class_name(family.generation_model))
    parameter_names(
        require(model_class, "get_placeholder_mask"), "input_ids", "inputs_embeds", "image_features", "video_features"
    )
    rules = rules_of(model_class, family.media)
    if family.source != "built in":
        compatibility.check(family, module, model_class, rules)
    for owner in dict.fromkeys((model_class, outer_class)):
        # Ours never calls what it replaces, so somebody's wrapper stays in its place.
        if hasattr(owner, "get_rope_index") and source.is_untouched(owner.get_rope_index):
            ledger.wrap(owner, "get_rope_index", partial(rope_index.build, rules))
    ledger.wrap(model_class, "forward", partial(_entry, rules, family.module))
    vision_inputs.install(outer_class, rules, ledger)
    if (own_cache := getattr(module, family.class_name(releases.OWN_CACHE), None)) is not None:
        position_history.follow_edits(own_cache, ledger)


def _entry(rules: RopeIndexRules, module: str, original: Function) -> Function:
    names = parameter_names(original, "input_ids", "inputs_embeds", "position_ids", "pixel_values", "image_grid_thw")
    # These read tensors on the host, as stock does wherever there are images.
    number_media, prepare, finish = map(torch.compiler.disable, (batch_positions.number, _prepare_tower, _finish))

    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        tokens, given, explicit = tokens_of(arguments), arguments.get("position_ids"), has_mrope_ids(arguments)
        if tokens is None or _under_other_tracer(tokens, arguments) or tokens.shape[1] == 0:
            return original(model, *args, **kwargs)
        emptied = drop_empty(arguments)
        features, traced = has_features(arguments), is_traced(tokens)
        # While decoding, grids are left over from the prompt.
        media = (features or (not explicit and has_grids(arguments) and tokens.shape[1] > 1)) and not (
            explicit and traced
        )
        decoding = explicit and not features and tokens.shape[1] == 1
        media = media or (bool(emptied) and not decoding)
        if (
            decoding
            or not batch_positions.is_left_to_us(model)
            or not ((media and given is None) or record.shapes_fit(arguments))
        ):
            return original(model, **arguments)

        numbered = (number_media if media else batch_positions.number)(
            model, rules, _with_empty(arguments, emptied), media
        )
        if emptied:
            notices.repaired("no_images", "a batch had pixel tensors of no image or no video at all. It runs without.")
        batch, runner = numbered.batch, model
        # Plain text keeps the caller's own 2-D ids, which each family reads in its own way.
        if not explicit and (given is None or batch.media or numbered.rope_delta is not None):
            # Only a caller's own ids can say where packed samples start, so only they make a text row.
            arguments["position_ids"] = numbered.positions[1:] if given is None else numbered.positions
        # Before a blank image may take the place of those that were read.
        grids = [(arguments.get(modality.grids), on_host) for modality, on_host in (batch.grids or {}).items()]
        if media or idle_tower.tower_is_shared(model):
            runner = prepare(model, rules, arguments, batch)
        if batch.is_on_host and not traced and (packer := _packing_module(model, module)):
            arguments[KEYWORD] = handoff = Handoff(batch, arguments)
            handoff.grids = grids
            if batch.comparable and (SHARING, packer) in engine.active and (same_as := find_equals(arguments, batch)):
                handoff.same_as = same_as
                runner = shallow_copy(runner, visual=TowerForEquals(model.visual, arguments, batch, same_as))
        output = original(runner, **arguments)
        if batch.is_on_host:
            finish(model, output, numbered)
        return output

    return forward


def _packing_module(model: Any, module: str) -> str | None:
    """The module whose text model takes the handoff, which may be another family's."""
    if ("packing", module) not in engine.active:
        module = origin(type(releases.text_model_in(model)).forward)
    return module if ("packing", module) in engine.active else None


def _under_other_tracer(tokens: Tensor, arguments: dict[str, Any]) -> bool:
    if (traced := under_other_tracer(tokens)) and has_features(arguments) and not has_mrope_ids(arguments):
        notices.say_once("tracer", "under this tracer, the positions of images are transformers' own and unchecked.")
    return traced


def _with_empty(arguments: dict[str, Any], emptied: list[Modality]) -> dict[str, Any]:
    """Empty pixel tensors are fine for rows of text, but not for rows whose images went to another micro-batch."""
    keys = [key for modality in emptied for key in (modality.pixels, modality.grids)]
    return {**arguments, **{key: torch.empty(0, 3, device="cpu") for key in keys}}


def _prepare_tower(model: Any, rules: RopeIndexRules, arguments: dict[str, Any], batch: Batch) -> Any:
    """The model, or a twin of it that knows which placeholders take the tower's features."""
    filled = {each.blocks.modality: each for each in batch.media if has_features(arguments, each.blocks.modality)}
    if unclear := [modality for modality, placed in filled.items() if placed.as_text]:
        notices.repaired(
            "stray_placeholders",
            "a batch had placeholders that belong to no image, video or audio, as a policy may write. They are text.",
        )
    if rules.spec.video_marker_keys and any(placed.blocks.modality is VIDEO for placed in batch.media):
        unclear = list(filled)
        if len(filled) > 1:
            notices.repaired(
                "images_and_videos",
                "a batch had both images and videos, which share a placeholder. The video markers tell them apart.",
            )
    slots = {modality: batch.on_device(torch.from_numpy(filled[modality].slots)) for modality in unclear}
    if idle_tower.tower_is_shared(model) and not (batch.length == 1 and releases.cache_of(arguments) is not None):
        for modality, blank in idle_tower.missing_passes(
            model, rules.spec, arguments, batch.device, ALL_MODALITIES
        ).items():
            arguments.update(blank)
            # Its single feature broadcasts to the no places that it is given.
            slots[modality] = torch.zeros(batch.rows, batch.length, dtype=torch.bool, device=batch.device)
    return shallow_copy(model, get_placeholder_mask=partial(_placeholder_masks, model, slots)) if slots else model


def _placeholder_masks(
    model: Any, slots: dict[Modality, Tensor], input_ids: Any, inputs_embeds: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, ...]:
    # Asked without the features, upstream counts nothing. They were counted before the tower ran.
    return tuple(
        slots[modality].to(mask.device)[..., None].expand_as(mask) if modality in slots else mask
        for modality, mask in zip(
            (IMAGE, VIDEO, AUDIO), model.get_placeholder_mask(input_ids, inputs_embeds), strict=False
        )
    )


def _finish(model: Any, output: Any, numbered: BatchPositions) -> None:
    if (filled := releases.cache_of(output)) is None:
        return
    batch = numbered.batch
    positions = numbered.positions.to(batch.device).expand(-1, batch.rows, -1)
    if len(positions) != 4:
        positions = torch.cat(
            [text_positions(batch, numbered.rope_delta, 0, True, None)[:1], positions.expand(3, -1, -1)]
        )
    position_history.remember(filled, batch, positions, numbered.rope_delta)
    rope_deltas.note_on(filled, model, numbered.published, batch)
