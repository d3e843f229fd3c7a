"""Decides which rows of a batch of prompts need computing. Everything here runs on the host."""

import itertools
from dataclasses import dataclass

import numpy as np

from rope_patch._batch.host import Array


@dataclass(frozen=True)
class PrefixSplit:
    """Divides the columns in two. Before ``column``, only the rows in ``sources`` are computed."""

    column: int
    sources: Array
    # For each row: its place in `sources`, and how many more columns of left padding it has than that row.
    source_of: Array
    shift: Array

    @property
    def tokens_saved(self) -> int:
        return self.column * (len(self.source_of) - len(self.sources))


def distinct_rows(tokens: Array) -> tuple[Array, Array]:
    """The first of each set of equal rows, and each row's place among those."""
    seen: dict[bytes, int] = {}
    firsts = [seen.setdefault(row.tobytes(), index) for index, row in enumerate(tokens)]
    return np.unique(firsts, return_inverse=True)


def best_split(tokens: Array, padding: Array, may_shift: bool) -> PrefixSplit | None:
    """The split that saves the most tokens among distinct, left-padded rows, if any does.

    Args:
        tokens: ``[rows, columns, features]``. Two tokens are equal if all their features are.
        padding: How many columns of padding each row starts with.
        may_shift: Whether a row may take its prefix from one with less padding. Keys and values can be moved to other
            columns, but a recurrent state holds only the end of its prefix.
    """
    order = padding.argsort(kind="stable")
    # The column up to which each row repeats a row that comes earlier in that order.
    reach = _common_lengths([row[start:] for row, start in zip(tokens, padding, strict=True)]) + padding[:, None]
    reach = np.where(may_shift | (padding[:, None] == padding), reach, 0)[order][:, order]
    # The last column is always computed, since the first new token is sampled from it.
    reach = np.tril(reach, -1).clip(max=tokens.shape[1] - 1)
    furthest = reach.max(1)
    column = int(max(furthest, key=lambda candidate: candidate * np.count_nonzero(furthest >= candidate)))
    if column <= padding.min():
        return None
    covered = (reach >= column) | np.eye(len(order), dtype=bool)
    source = np.empty_like(order)
    source[order] = order[covered.argmax(1)]
    sources, source_of = np.unique(source, return_inverse=True)
    return PrefixSplit(column, sources, source_of, padding - padding[source])


def _common_lengths(rows: list[Array]) -> Array:
    """The length of the common prefix of every two rows. Once they are sorted, only adjacent rows are compared."""
    order = np.array(sorted(range(len(rows)), key=lambda index: rows[index].tobytes()))
    adjacent = []
    for first, second in itertools.pairwise(order):
        length = min(len(rows[first]), len(rows[second]))
        differs = (rows[first][:length] != rows[second][:length]).any(1)
        adjacent.append(differs.argmax() if differs.any() else length)
    lengths = np.zeros((len(rows), len(rows)), np.int64)
    for place, row in enumerate(order[:-1]):
        lengths[row, order[place + 1 :]] = np.minimum.accumulate(adjacent[place:])
    return np.maximum(lengths, lengths.T)
