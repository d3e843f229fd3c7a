"""The pure functions that find boundaries."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rope_patch._positions.boundaries import Segments, check_offsets, sample_starts, starts_from_offsets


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
    found = sample_starts(torch.tensor([positions], dtype=torch.long), None if mask is None else torch.tensor([mask]))
    assert found[0].nonzero().flatten().tolist() == starts


# Each sample is a list of flags: real token or padding.
@given(st.lists(st.lists(st.booleans(), max_size=5), max_size=5), st.integers(0, 9), st.integers(0, 9))
def test_positions_and_offsets_give_the_samples_back(samples, first_position, pad_position):
    samples = [*samples, [True]]
    real = torch.tensor([[flag for sample in samples for flag in sample]])
    counts = torch.tensor([[count for sample in samples for count in accumulate(sample)]])
    positions = torch.where(real, first_position + counts.long() - 1, pad_position)
    offsets = [0, *accumulate(map(len, samples))]
    check_offsets(offsets, *real.shape)

    starts = sample_starts(positions, real)
    assert torch.equal(starts, starts_from_offsets(torch.tensor(offsets), *real.shape, real))
    segments, lengths = Segments.of(starts, real), [sum(sample) for sample in samples if any(sample)]
    assert segments.offsets.diff().tolist() == lengths
    assert segments.longest == max(lengths)
