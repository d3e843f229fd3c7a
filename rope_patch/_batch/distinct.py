"""The distinct tokens of a batch: a beginning that several samples share stands once, and padding not at all."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.host import Array
from rope_patch._batch.media import Modality
from rope_patch._batch.record import Batch
from rope_patch._batch.segments import Segments


@dataclass(frozen=True)
class Distinct:
    """One flat row, on the host."""

    # The token of the flattened batch that each of its places holds.
    sources: Tensor
    # For each token of the flattened batch, one more than its place; 0 for padding that was dropped.
    places: Tensor
    # What is new in each sample, and all of that sample's places. They differ by the beginning that it shares.
    queries: Segments
    keys: Segments

    @classmethod
    def of(cls, batch: Batch, identities: Array | None, keep_padding: bool) -> "Distinct":
        """Samples begin alike as far as their ``[rows * length, n]`` identities do. With None, none do."""
        samples = batch.segments()
        assert samples is not None
        every = np.arange(batch.rows * batch.length) if samples.indices is None else samples.indices.numpy()
        members = np.split(every, samples.cu_seqlens[1:-1].tolist())
        if identities is not None:
            # In this order, a sample shares no more with any before it than with its neighbour.
            members.sort(key=lambda tokens: identities[tokens].tobytes())
        places, new, seen = np.zeros(batch.rows * batch.length, np.int64), [], []
        previous, count = every[:0], 0
        for tokens in members:
            shared = 0 if identities is None else _alike(identities[previous], identities[tokens])
            places[tokens[:shared]] = places[previous[:shared]]
            places[tokens[shared:]] = np.arange(count, count + len(tokens) - shared) + 1
            if shared < len(tokens):
                new.append(tokens[shared:])
                seen.append(places[tokens] - 1)
            previous, count = tokens, count + len(tokens) - shared
        padding = np.flatnonzero(places == 0) if keep_padding else every[:0]
        places[padding] = np.arange(count, count + len(padding)) + 1
        key_places = None if count == len(every) else torch.from_numpy(np.concatenate(seen))
        sources = torch.from_numpy(np.concatenate([*new, padding]))
        return cls(sources, torch.from_numpy(places), _segments(new, None), _segments(seen, key_places))


def identities_of(batch: Batch, same_as: Mapping[Modality, Array]) -> Array | None:
    """For each token: its id, its position, and the first image or video that equals its own. None if unknown."""
    if batch.tokens is None or not batch.comparable:
        return None
    identities = np.zeros((batch.rows, batch.length, 3), np.float64)
    identities[..., 0] = batch.tokens.ids
    # M-RoPE follows from the tokens before, whatever their columns.
    if batch.positions is not None or not batch.media:
        identities[..., 1] = np.arange(batch.length) if batch.positions is None else batch.positions.numpy()
    for placed in batch.media:
        items = same_as.get(placed.blocks.modality, np.arange(len(placed.blocks.grids)))
        identities[placed.slots, 2] = 1 + items[placed.blocks.items].repeat(placed.blocks.sizes)
    return identities.reshape(-1, 3)


def padding_is_scored(batch: Batch, prompt_length: int | None) -> bool:
    """Whether a loss may use what the model gives at some padding: the prediction of the token that follows it."""
    assert batch.attention_mask is not None
    if batch.scored is not None:
        return bool((batch.scored & ~batch.attention_mask).any())
    predicts = ~batch.attention_mask[:, :-1] & batch.attention_mask[:, 1:]
    return batch.padding()[1] or (prompt_length is not None and bool(predicts[:, max(prompt_length - 1, 0) :].any()))


def _alike(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differ = (first[:length] != second[:length]).any(1)
    return int(differ.argmax()) if differ.any() else length


def _segments(parts: list[Array], indices: Tensor | None) -> Segments:
    lengths = list(map(len, parts))
    return Segments(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu"), max(lengths), indices)
