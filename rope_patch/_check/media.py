"""Assigns a batch's images, videos and audio to its samples."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from rope_patch._batch import items, placeholders, record
from rope_patch._batch.arguments import TYPES, Arguments, has_features, has_grids
from rope_patch._batch.media import IMAGE, MODALITIES, SECONDS, take
from rope_patch._batch.placement import rows_by_counts
from rope_patch._batch.positions import media_positions
from rope_patch._batch.split import split_batch
from rope_patch._check.result import Finding, Unchecked
from rope_patch._check.samples import Sample
from rope_patch._errors import RopePatchError
from rope_patch._forward import context
from rope_patch._forward.vision import adapted_model, batch_positions
from rope_patch._models import adapters, all_families
from rope_patch._models.adapters import MediaAdapter
from rope_patch._models.rope_index_rules import RopeIndexRules


def assign(model: Any, arguments: Arguments, media: dict[str, Any], samples: list[Sample]) -> list[Finding]:
    """Add the media to the samples' arguments, and return notes. Raises if a known family's media do not fit."""
    media = {key: value for key, value in media.items() if not getattr(value, "ndim", 1) or len(value)}
    joining, adapter = adapters.find(model)
    if adapter is not None and adapter.mrope is None and "input_ids" in arguments and IMAGE.pixels in media:
        media = _assign_by_adapter(joining, adapter, arguments, media, samples)
    with_grids = {key for kind in MODALITIES if kind.grids in media for key in (kind.pixels, kind.grids, SECONDS)}
    tokens, notes = placeholders.tokens_in(model.config), []
    for module in model.modules() if has_grids(media) else ():
        if (rules := _rules_of(module)) is not None:
            notes = _assign_by_slots(module, rules, arguments, samples)
            break
    else:
        for sample in samples:
            shown = sample.arguments["input_ids"][0].cpu() if "input_ids" in sample.arguments else sample.ids
            sample.slots = torch.isin(shown, torch.tensor(list(tokens.values()), dtype=torch.long))
        if with_grids:
            _assign_by_grids({key: media[key] for key in with_grids & media.keys()}, samples, tokens)
    for key in media.keys() - with_grids:
        _assign_by_counts(key, media[key], samples, tokens.get(placeholders.modality_of(key) or ""))
    return notes


def without_features(model: Any, arguments: Arguments, collator: Any) -> Iterator[Finding]:
    for kind, row in placeholders.unfilled(model.config, arguments, context.current().prompt_length):
        yield Finding(
            f"Row {row} has {kind} placeholders, but the batch has no {kind} data, so the model trains on the "
            f"placeholders alone. {_advice_on_lost_media(collator)}"
        )


def _assign_by_adapter(
    joining: Any, adapter: MediaAdapter, arguments: Arguments, media: dict[str, Any], samples: list[Sample]
) -> dict[str, Any]:
    """Use the forward pass's own token types and assignment, and return the media that are still to be assigned."""
    inputs = adapted_model.read_inputs(joining, adapter, arguments)
    for sample in samples:
        sample.arguments.update({key: value[sample.row, sample.columns][None] for key, value in inputs.changes.items()})
        if not adapted_model.embeds_placeholders(joining, adapter):
            sample.ids = sample.arguments["input_ids"][0].cpu()
    token = adapters.image_token(joining)
    counts = np.array([int((sample.arguments["input_ids"] == token).sum()) for sample in samples])
    if (by_sample := adapter.by_row(media, counts)) is None:
        return media
    for sample, own in zip(samples, by_sample, strict=True):
        sample.arguments.update(items.join(own))
    return {key: value for key, value in media.items() if key not in items.KEYS}


def _rules_of(module: Any) -> RopeIndexRules | None:
    names = {base.__name__ for base in type(module).__mro__}
    for family in all_families():
        if (
            family.media
            and family.class_name(family.multimodal_model) in names
            and batch_positions.is_left_to_us(module)
        ):
            return RopeIndexRules(type(module), family.media)
    return None


def _assign_by_slots(model: Any, rules: RopeIndexRules, arguments: Arguments, samples: list[Sample]) -> list[Finding]:
    """Use the forward pass's own assignment. Also set M-RoPE ids, which some releases get wrong even for one video."""
    batch = batch_positions.read(
        model, rules, {key: value for key, value in arguments.items() if key != "position_ids"}
    )
    assert batch.tokens is not None
    scheme, notes = rules.spec.scheme(model.config), []
    for sample in samples:
        own, columns = sample.arguments, sample.columns.numpy()
        shown = batch.tokens.ids[sample.row, columns]
        for placed in batch.media:
            sample.slots |= torch.from_numpy(placed.slots[sample.row, columns])
            rows, starts = placed.item_starts()
            if len(chosen := np.flatnonzero((rows == sample.row) & np.isin(starts, columns))):
                own.update(take(arguments, placed.blocks.modality, placed.blocks.grids, chosen.tolist())[0])
        # Upstream would take a placeholder in the text for a slot. `scoring` gives it its embedding back.
        as_text = np.isin(shown, [scheme.token(modality) for modality in MODALITIES]) & ~sample.slots.numpy()
        ids = batch.on_device(torch.from_numpy(np.where(as_text, 0, shown))[None])
        own.update({"input_ids": ids} if "input_ids" in own else {})
        own.pop(TYPES, None)
        if not sample.slots.any():
            continue
        given = own.pop("position_ids", None)
        alone = record.read({**own, "input_ids": ids}, 0, scheme)
        flat = given if given is not None and given.ndim == 2 else None
        usual = media_positions(alone, scheme, None, 0, flat)[0][1:]
        own["position_ids"] = usual if given is None or given.ndim == 2 else given
        if not torch.equal(own["position_ids"] - own["position_ids"].min(), usual - usual.min()):
            notes = [
                Finding("The M-RoPE ids that were passed are not the model's usual ones. They were taken as meant.")
            ]
    return notes


def _assign_by_grids(media: dict[str, Any], samples: list[Sample], tokens: dict[str, int]) -> None:
    ids = pad_sequence([sample.ids for sample in samples], batch_first=True, padding_value=-1)
    rows = {"input_ids": ids, "attention_mask": ids != -1}
    # Misaligned token types would be as wrong for each sample as for the batch, so they are rebuilt.
    if not has_features(media, MODALITIES[1]) and "image" in tokens:
        rows[TYPES] = (ids == tokens["image"]).long()
    elif TYPES in samples[0].arguments:
        rows[TYPES] = pad_sequence([sample.arguments[TYPES][0].cpu() for sample in samples], batch_first=True)
    try:
        parts = split_batch({**media, **rows}, len(samples))
    except RopePatchError as error:
        raise Unchecked(f"The images cannot be given to their samples: {error}") from None
    for sample, part in zip(samples, parts, strict=True):
        sample.arguments.update({key: part[key] for key in media if key in part})
        if TYPES in sample.arguments:
            sample.arguments[TYPES] = part[TYPES][:, : len(sample.ids)].to(sample.arguments[TYPES])


def _assign_by_counts(key: str, value: Any, samples: list[Sample], token: int | None) -> None:
    """Without grids, `value` has an entry for each sample with placeholders, each sample, or each equal run of them."""
    counts = np.array([1 if token is None else int((sample.ids == token).sum()) for sample in samples])
    entries = len(value) if getattr(value, "ndim", 1) else 0
    if not entries:
        for sample in samples:
            sample.arguments[key] = value
        return
    if not any(counts):
        return
    holders = np.minimum(counts, 1)
    rows: Any
    if entries == holders.sum():
        rows = holders.nonzero()[0]
    elif entries == len(samples) and getattr(value, "ndim", 0) > 3 + key.startswith("pixel_values"):
        rows = np.arange(entries)  # Each row's images, padded to the same number.
    elif (rows := rows_by_counts(counts * entries, np.full(entries, counts.sum()))) is None:
        raise Unchecked(f"It is unclear which of the {entries} entries of {key} belong to which sample.")
    for row in counts.nonzero()[0]:
        samples[row].arguments[key] = value[slice(*rows.searchsorted([row, row + 1]).tolist())]


def _advice_on_lost_media(collator: Any) -> str:
    if collator is None:
        return "Pass the model everything that the processor returns."
    if str(getattr(collator, "__module__", "")).startswith(("trl.", "transformers.")):
        return (
            "The trainer's own collator left it out. Give the trainer the model's processor as processing_class, and "
            "put images into a dataset column named 'images'. Other media may need a data_collator of your own."
        )
    return "Have your collator pass on everything that the processor returns."
