"""The pure functions that find boundaries."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rope_patch._batch.record import Segments
from rope_patch._batch.samples import (
    check_cu_seqlens,
    starts_from_cu_seqlens,
    starts_from_positions,
    with_padding_counted,
)


@pytest.mark.parametrize(
    ("positions", "mask", "starts"),
    [
        ([0, 1, 0, 0, 1], None, [0, 2, 3]),
        ([5, 6, 9, 20], None, [0]),
        ([5, 5, 6, 5], None, [0, 1, 3]),
        ([7, 8, 0, 1], None, [0, 2]),
        ([0, 1, 1, 2], None, [0]),
        ([1, 1, 0, 1, 0, 0], [0, 0, 1, 1, 0, 0], [2]),
        ([0, 1, 0, 2], [1, 1, 0, 1], [0]),
        ([0, 0], [0, 0], []),
        ([], None, []),
    ],
)
def test_only_a_restart_starts_a_sample(positions, mask, starts):
    real = None if mask is None else torch.tensor([mask]).bool()
    found, unclear = starts_from_positions(torch.tensor([positions], dtype=torch.long), real)
    assert found[0].nonzero().flatten().tolist() == starts
    assert not unclear.any()


@pytest.mark.parametrize("positions", [[0, 0, 1, 1], [0, 1, 2, 1], [0, 2, 3, 1], [0, 0, 0], [3, 2, 1], [0, 1, 1, 0, 1]])
def test_a_row_that_does_not_read_as_samples_is_not_cut(positions):
    found, unclear = starts_from_positions(torch.tensor([positions]))
    assert found[0].nonzero().flatten().tolist() == [0]
    assert unclear.all()


# Each sample is a list of flags: real token or padding.
@given(st.lists(st.lists(st.booleans(), max_size=5), max_size=5), st.integers(0, 9), st.integers(0, 9))
def test_positions_and_offsets_give_the_samples_back(samples, first_position, pad_position):
    samples = [*samples, [True, True]]
    real = torch.tensor([[flag for sample in samples for flag in sample]])
    counts = torch.tensor([[count for sample in samples for count in accumulate(sample)]])
    positions = torch.where(real, first_position + counts.long() - 1, pad_position)
    offsets = [0, *accumulate(map(len, samples))]
    check_cu_seqlens(offsets, [real.numel()], real.numel())

    starts = starts_from_positions(positions, real)[0]
    assert torch.equal(starts, starts_from_cu_seqlens(torch.tensor(offsets), *real.shape, real))
    segments, lengths = Segments.of(starts, real), [sum(sample) for sample in samples if any(sample)]
    assert segments.cu_seqlens.diff().tolist() == lengths
    assert segments.max_seqlen == max(lengths)
    assert torch.equal(
        starts, starts_from_cu_seqlens(with_padding_counted(segments.cu_seqlens, real), *real.shape, real)
    )
