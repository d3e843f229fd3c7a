"""Assigns a batch's images, videos and audio to its samples."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from rope_patch._batch import record
from rope_patch._batch.arguments import TYPES, Arguments, has_features, has_grids
from rope_patch._batch.media import MODALITIES, SECONDS, take
from rope_patch._batch.positions import media_positions
from rope_patch._batch.slots import rows_by_counts
from rope_patch._batch.split import split_batch
from rope_patch._check.result import Finding, Unchecked
from rope_patch._check.samples import Sample
from rope_patch._errors import RopePatchError
from rope_patch._forward import context
from rope_patch._forward.vision import batch_positions
from rope_patch._models import all_families
from rope_patch._models.rope_index_rules import RopeIndexRules

# For each modality, the words in the names of its arguments. The first match counts.
_WORDS = {"video": ("video",), "audio": ("audio", "input_features", "feature_attention"), "image": ("image", "pixel")}


def assign(model: Any, arguments: Arguments, media: dict[str, Any], samples: list[Sample]) -> list[Finding]:
    """Add the media to the samples' arguments, and return notes. Raises if a known family's media do not fit."""
    media = {key: value for key, value in media.items() if not getattr(value, "ndim", 1) or len(value)}
    with_grids = {key for kind in MODALITIES if kind.grids in media for key in (kind.pixels, kind.grids, SECONDS)}
    tokens, notes = placeholders(model), []
    for module in model.modules() if has_grids(media) else ():
        if (rules := _rules_of(module)) is not None:
            notes = _assign_by_slots(module, rules, arguments, samples)
            break
    else:
        for sample in samples:
            sample.slots = torch.isin(sample.ids, torch.tensor(list(tokens.values()), dtype=torch.long))
        if with_grids:
            _assign_by_grids({key: media[key] for key in with_grids & media.keys()}, samples, tokens)
    for key in media.keys() - with_grids:
        _assign_by_counts(key, media[key], samples, tokens.get(_kind_of(key) or ""))
    return notes


def placeholders(model: Any) -> dict[str, int]:
    keys = {kind: (f"{kind}_token_id", f"{kind}_token_index") for kind in _WORDS}
    found = {
        kind: getattr(model.config, key, None) for kind in keys for key in keys[kind] if hasattr(model.config, key)
    }
    return {kind: token for kind, token in found.items() if isinstance(token, int)}


def without_features(model: Any, arguments: Arguments) -> Iterator[Finding]:
    if (ids := arguments.get("input_ids")) is None:
        return
    given = {_kind_of(key) for key, value in arguments.items() if not key.endswith("_thw") and _holds_data(value)}
    for kind, token in placeholders(model).items():
        # What a policy writes after the prompt is text.
        rows = (ids[:, : context.current().prompt_length] == token).any(1).nonzero()[:, 0].tolist()
        # Some families mark a video's frames as images.
        if (
            rows
            and kind not in given
            and not (given - {None} and kind == "image")
            and "mm_encoder_outputs" not in arguments
        ):
            yield Finding(
                f"Row {rows[0]} has {kind} placeholders, but the batch has no {kind} data, so the model trains on the "
                "placeholders alone. Have the collator pass on everything that the processor returns."
            )


def _holds_data(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def _kind_of(key: str) -> str | None:
    return next((kind for kind, words in _WORDS.items() if any(word in key for word in words)), None)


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
            if len(items := np.flatnonzero((rows == sample.row) & np.isin(starts, columns))):
                own.update(take(arguments, placed.blocks.modality, placed.blocks.grids, items.tolist())[0])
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
