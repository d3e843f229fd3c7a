"""Splits a batch into its samples, each with the arguments that score it alone and unpadded."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch import record
from rope_patch._batch.arguments import TYPES, Arguments, has_mrope_ids, has_plain_mask, tokens_of
from rope_patch._batch.record import Batch
from rope_patch._batch.samples import starts_from_indices
from rope_patch._check.result import Unchecked
from rope_patch._forward.layout import ROW_ARGUMENTS, has_a_value_per_token

_LAYOUT_ARGUMENTS = (*ROW_ARGUMENTS, "packed_seq_lengths", "attention_mask", "position_ids")


@dataclass
class Sample:
    row: int
    columns: Tensor
    arguments: dict[str, Any]
    # On the host. Where the batch has only embeddings, all but the placeholders are -1.
    ids: Tensor
    # Which of its tokens take the features of an image, a video or a sound.
    slots: Tensor


def take_apart(arguments: Arguments, batch: Batch) -> list[Sample]:
    """Each sample gets its slice of the per-token arguments, and the scalar options. `media.assign` adds the rest."""
    attention_mask = (
        torch.ones(batch.rows, batch.length, dtype=torch.bool) if batch.attention_mask is None else batch.attention_mask
    )
    rows, columns = attention_mask.nonzero().T
    edges = [*_starts(arguments, batch, attention_mask)[attention_mask].nonzero()[:, 0].tolist(), len(rows)]
    ids = arguments["input_ids"].cpu() if "input_ids" in arguments else torch.full(attention_mask.shape, -1)
    kept = {key: value for key, value in arguments.items() if key not in _LAYOUT_ARGUMENTS}
    per_token = {key: value for key, value in kept.items() if _is_per_token(key, value, batch)}
    options = {key: value for key, value in kept.items() if isinstance(value, bool | int | float | str)}
    samples = []
    for start, end in pairwise(edges):
        row, own = int(rows[start]), columns[start:end]
        _refuse_custom_mask(arguments, row, own)
        alone = {key: value[row, own][None] for key, value in per_token.items()}
        alone.update(options, use_cache=False, attention_mask=batch.on_device(torch.ones_like(own)[None]))
        if (positions := _own_positions(arguments, batch, row, own)) is not None:
            alone["position_ids"] = positions
        samples.append(Sample(row, own, alone, ids[row, own], torch.zeros_like(own, dtype=torch.bool)))
    return samples


def with_another_suffix(sample: Sample) -> tuple[Sample, int] | None:
    """The sample with its later tokens replaced, and where those start. None if attention may be bidirectional."""
    own = sample.arguments
    # The last image keeps its closing token and one token of text, which then fills the suffix.
    start = max([len(sample.ids) // 2, *(sample.slots.nonzero()[-1:, 0] + 3).tolist()])
    if "input_ids" not in own or "token_type_ids" in own or own.get("is_causal") is False or start >= len(sample.ids):
        return None
    ids, passed = sample.ids.clone(), own["input_ids"].clone()
    ids[start:], passed[0, start:] = ids[start - 1], passed[0, start - 1]
    return replace(sample, ids=ids, arguments={**own, "input_ids": passed}), start


def media_arguments(arguments: Arguments, batch: Batch) -> dict[str, Any]:
    """The arguments that `take_apart` gives to no sample: pixels, grids, sounds and their sizes."""
    return {
        key: value
        for key, value in arguments.items()
        if isinstance(value, Tensor | list | tuple) and key not in (*_LAYOUT_ARGUMENTS, TYPES)
        if not _is_per_token(key, value, batch)
    }


def _is_per_token(key: str, value: Any, batch: Batch) -> bool:
    shaped = isinstance(value, Tensor) and has_a_value_per_token(key, value, batch)
    return shaped and not key.startswith("pixel") and not key.endswith("_thw")


def _starts(arguments: Arguments, batch: Batch, attention_mask: Tensor) -> Tensor:
    """Where samples start, by any convention that collators use, whether or not the model follows it."""
    starts, mask = (
        batch.first_tokens() | (attention_mask & (attention_mask.cumsum(1) == 1)),
        arguments.get("attention_mask"),
    )
    if mask is None and batch.unclear is not None:
        raise Unchecked(
            "Some position ids fall or repeat, but do not look like packed samples. Pass cu_seq_lens_q if they are "
            "meant as packing, and an attention_mask if not."
        )
    if has_mrope_ids(arguments):
        starts = starts | (attention_mask & (arguments["position_ids"] == 0).all(0).cpu())
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return starts | starts_from_indices(mask.cpu(), attention_mask)
    if isinstance(mask, Tensor):
        return starts | (attention_mask & ~_allowed(mask[:, 0]).tril(-1).any(-1).cpu())
    return starts


def _allowed(mask: Tensor) -> Tensor:
    return mask > -1e3 if mask.is_floating_point() else mask != 0


def _refuse_custom_mask(arguments: Arguments, row: int, columns: Tensor) -> None:
    if has_plain_mask(arguments):
        return
    if isinstance(mask := arguments["attention_mask"], Tensor) and mask.ndim == 4:
        own = _allowed(mask[row % len(mask), 0][columns][:, columns])
        if torch.equal(own, torch.ones_like(own).tril()):
            return
    raise Unchecked("The attention mask does more than keep causal samples apart, so they cannot be scored alone.")


def _own_positions(arguments: Arguments, batch: Batch, row: int, columns: Tensor) -> Tensor | None:
    """The sample's position ids, or None if they are consecutive, as the model's default ones are."""
    if (given := arguments.get("position_ids")) is None:
        return None
    own = given[..., row % given.shape[-2], columns][..., None, :]
    if has_mrope_ids(arguments):
        return own[-3:]
    return None if bool((own.diff() == 1).all()) else own


def read(arguments: Arguments) -> Batch:
    if not record.shapes_fit(arguments):
        raise Unchecked("attention_mask or position_ids does not have one value for each token.")
    if tokens_of(arguments).shape[1] < 2:
        raise Unchecked("No sample of the batch has a token to predict.")
    return record.read(arguments)
