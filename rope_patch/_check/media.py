"""Assigns a batch's images, videos and audio to its samples."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from rope_patch._batch import placeholders, record
from rope_patch._batch.arguments import TYPES, Arguments, has_features, has_grids
from rope_patch._batch.host import Array, to_host
from rope_patch._batch.media import ALL_MODALITIES, IMAGE, MODALITIES, VIDEO
from rope_patch._batch.positions import media_positions
from rope_patch._batch.split import items_by_row
from rope_patch._check.result import Finding, Unchecked
from rope_patch._check.samples import Sample
from rope_patch._errors import RopePatchError
from rope_patch._forward import context
from rope_patch._forward.vision import adapted_model, batch_positions
from rope_patch._models import adapters
from rope_patch._models.adapters import MediaAdapter
from rope_patch._models.rope_index_rules import RopeIndexRules

_COUNTS = {f"num_{modality.name}s" for modality in ALL_MODALITIES}
# The names of arguments on which an item's number of placeholders may depend.
_SIZES = re.compile(r"size|shape|grid|position_ids|num_")


def assign(model: Any, arguments: Arguments, media: dict[str, Any], samples: list[Sample]) -> list[Finding]:
    """Add the media to the samples' arguments, and return notes. Raises if a known family's media do not fit."""
    media = {key: value for key, value in media.items() if not getattr(value, "ndim", 1) or len(value)}
    (joining, adapter), tokens, notes = adapters.find(model), placeholders.tokens_in(model.config), []
    with_grids = [modality for modality in ALL_MODALITIES if modality.grids in media]
    if adapter is not None and adapter.mrope is not None and with_grids and batch_positions.is_left_to_us(joining):
        notes = _assign_by_spans(joining, adapter, arguments, samples)
        assigned = {key for modality in with_grids for key in adapter.keys(modality)}
    else:
        is_adapted = adapter is not None and adapter.mrope is None and "input_ids" in arguments
        if adapter is not None and is_adapted and IMAGE.pixels in media:
            _fix_inputs(joining, adapter, arguments, samples)
        assigned = _assign_by_placeholders(adapter if is_adapted else None, media, samples, tokens)
    may_pad_rows = adapter is None or adapter.padded_rows
    for key in sorted(media.keys() - assigned - _COUNTS):
        _assign_by_counts(key, media, samples, tokens.get(placeholders.modality_of(key) or ""), may_pad_rows)
    return notes


def without_features(model: Any, arguments: Arguments, collator: Any) -> Iterator[Finding]:
    for kind, row in placeholders.unfilled(model.config, arguments, context.current().prompt_length):
        yield Finding(
            f"Row {row} has {kind} placeholders, but the batch has no {kind} data, so the model trains on the "
            f"placeholders alone. {_advice_on_lost_media(collator)}"
        )


def _fix_inputs(joining: Any, adapter: MediaAdapter, arguments: Arguments, samples: list[Sample]) -> None:
    """Give the samples the ids and token types that the patched forward pass would use."""
    inputs = adapted_model.read_inputs(joining, adapter, arguments)
    for sample in samples:
        sample.arguments.update({key: value[sample.row, sample.columns][None] for key, value in inputs.changes.items()})
        if not adapted_model.embeds_placeholders(joining, adapter):
            sample.ids = sample.arguments["input_ids"][0].cpu()


def _assign_by_spans(model: Any, adapter: MediaAdapter, arguments: Arguments, samples: list[Sample]) -> list[Finding]:
    """Use the forward pass's own assignment. Also set M-RoPE ids, which some releases get wrong even for one video."""
    assert adapter.mrope is not None
    rules = RopeIndexRules(type(model), adapter.mrope)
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
                own.update(adapter.select(arguments, placed.blocks.modality, chosen, placed.blocks.grids))
        # The unpatched model would fill a placeholder that is text, so it is hidden. `scoring` restores its embedding.
        as_text = np.isin(shown, [scheme.token(modality) for modality in scheme.modalities]) & ~sample.slots.numpy()
        if scheme.video_markers is not None:  # These families write a video's frames with the image placeholder.
            shown = np.where(sample.slots.numpy(), scheme.image_token, shown)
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
                Finding("The M-RoPE ids that were passed are not the model's usual ones. They were used as given.")
            ]
    return notes


def _assign_by_placeholders(
    adapter: MediaAdapter | None, media: dict[str, Any], samples: list[Sample], tokens: dict[str, int]
) -> set[str]:
    """Assign the images and videos that have a grid or an adapter, and return the names of their arguments."""
    shown = [sample.arguments.get("input_ids", sample.ids[None])[0].cpu() for sample in samples]
    ids, types = pad_sequence(shown, batch_first=True, padding_value=-1), None
    if not has_features(media, VIDEO) and "image" in tokens:
        # Misaligned token types would be as wrong for each sample as for the batch, so they are rebuilt.
        types = (ids == tokens["image"]).long()
    elif TYPES in samples[0].arguments:
        types = pad_sequence([sample.arguments[TYPES][0].cpu() for sample in samples], batch_first=True)
    batch, assigned = {**media, "input_ids": ids, "attention_mask": ids != -1, TYPES: types}, set[str]()
    for modality in MODALITIES:
        by_sample = None
        if adapter is not None and modality is IMAGE:
            in_samples = (ids == tokens["image"]).sum(1).numpy()
            by_sample = adapter.by_row(media, IMAGE, _given_counts(media, "image", in_samples), in_samples)
        if by_sample is None and modality.grids in media:
            try:
                by_sample = items_by_row(batch, modality)
            except RopePatchError as error:
                raise Unchecked(f"The images cannot be given to their samples: {error}") from None
        for sample, items in zip(samples, by_sample or (), strict=False):
            sample.arguments.update(adapters.join(items))
            assigned.update(adapters.DEFAULT.keys(modality))
    for row, (sample, own) in enumerate(zip(samples, shown, strict=True)):
        sample.slots = torch.isin(own, torch.tensor(list(tokens.values()), dtype=torch.long))
        if types is not None and TYPES in sample.arguments and has_grids(media):
            sample.arguments[TYPES] = types[None, row, : len(own)].to(sample.arguments[TYPES])
    return assigned


def _given_counts(media: dict[str, Any], kind: str | None, tokens: Array) -> Array | None:
    """The batch's `num_images` or the like, if it gives items to exactly the samples that have placeholders."""
    (counts,) = to_host([media.get(f"num_{kind}s")])
    return counts if counts is not None and np.array_equal(counts > 0, tokens > 0) else None


def _differ_in_size(media: dict[str, Any], kind: str | None) -> bool:
    keys = (key for key in media.keys() - _COUNTS if placeholders.modality_of(key) == kind and _SIZES.search(key))
    sizes = (media[key].tolist() if torch.is_tensor(media[key]) else media[key] for key in keys)
    return any(len(set(map(str, parts))) > 1 for parts in sizes if isinstance(parts, list | tuple))


def _assign_by_counts(
    key: str, media: dict[str, Any], samples: list[Sample], token: int | None, may_pad_rows: bool
) -> None:
    """Assign an argument that no adapter knows, if it has an entry per sample or per equal run of placeholders."""
    tokens = np.array([1 if token is None else int((sample.ids == token).sum()) for sample in samples])
    value, kind = media[key], placeholders.modality_of(key)
    counts: Any = np.minimum(tokens, 1)
    if not (entries := len(value) if getattr(value, "ndim", 1) else 0):
        for sample in samples:
            sample.arguments[key] = value
    elif tokens.any():
        has_row_axis = getattr(value, "ndim", 0) > 3 + key.startswith("pixel_values") + (kind == "video")
        if may_pad_rows and has_row_axis and entries == len(samples):
            counts = np.ones_like(tokens)  # Each row's images, padded to the same number.
        elif (given := _given_counts(media, kind, tokens)) is not None and given.sum() == entries:
            counts = given
        elif counts.sum() != entries:
            is_a_guess = counts.sum() > 1 and _differ_in_size(media, kind)
            counts = None if is_a_guess else adapters.items_per_row(tokens, np.ones(entries, int))
        if counts is None:
            advice = f" Add num_{kind}s to the batch, with the number of those entries for each sample." if kind else ""
            if token is not None:
                advice += f" If that does not help, there are too few or too many for {tokens.sum():,} placeholders."
            raise Unchecked(
                f"The check cannot run, because it is unclear which of the {entries} entries of {key} belong to which "
                f"sample.{advice}"
            )
        for row in tokens.nonzero()[0]:
            samples[row].arguments[key] = value[counts[:row].sum() : counts[: row + 1].sum()]


def _advice_on_lost_media(collator: Any) -> str:
    if collator is None:
        return "Pass the model everything that the processor returns."
    if str(getattr(collator, "__module__", "")).startswith(("trl.", "transformers.")):
        return (
            "The trainer's own collator left it out. Give the trainer the model's processor as processing_class, and "
            "put images into a dataset column named 'images'. Other media may need a data_collator of your own."
        )
    return "Have your collator pass on everything that the processor returns."
