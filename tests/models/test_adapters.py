"""The media adapter assigns items to rows in the same way with and without grids, and never guesses."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rope_patch
from rope_patch._batch.media import IMAGE
from rope_patch._models import adapters
from tests.forward.vision.reference import Sample, collate, model_of, types_of

ROWS = st.lists(st.lists(st.integers(1, 3), max_size=3), min_size=1, max_size=4).filter(any)


@pytest.mark.parametrize("has_grids", [False, True])
@pytest.mark.parametrize("clue", ["counts", "tokens"])
def test_each_row_gets_its_own_items(has_grids, clue):
    @given(ROWS)
    def check(rows):
        rows = [[size if has_grids else 1 for size in row] for row in rows]
        lengths = [sum(row) for row in rows]
        batch = {IMAGE.pixels: torch.arange(sum(lengths))[:, None]}
        if has_grids:
            batch[IMAGE.grids] = torch.tensor([[1, 1, size] for row in rows for size in row])
        clues = {"counts": list(map(len, rows)), "tokens": 4 * np.array(lengths)}
        found = adapters.DEFAULT.by_row(batch, **{clue: clues[clue]})
        assert list(map(len, found)) == clues["counts"]
        torch.testing.assert_close(adapters.join(item for row in found for item in row), batch)

    check()


def test_a_stray_placeholder_does_not_take_another_rows_image():
    batch = {IMAGE.pixels: torch.zeros(8, 1), IMAGE.grids: torch.tensor([[1, 2, 2]] * 2)}
    assert adapters.DEFAULT.by_row(batch, tokens=np.array([2, 1])) is None


@pytest.mark.parametrize("images", [0, 2])
def test_selecting_no_item_gives_empty_tensors(images):
    batch = {IMAGE.pixels: torch.zeros(4 * images, 5), IMAGE.grids: torch.tensor([[1, 2, 2]]).repeat(images, 1)}
    selected = adapters.DEFAULT.select(batch, IMAGE, [], batch[IMAGE.grids].numpy())
    assert {key: value.shape for key, value in selected.items()} == {IMAGE.pixels: (0, 5), IMAGE.grids: (0, 3)}


def test_check_assigns_grids_in_a_model_that_computes_its_own_positions():
    samples = [Sample("qwen3_vl").image(2, 3).text(2).image(1, 2), Sample("qwen3_vl").text(1).image(3, 1).text(2)]
    model = model_of("qwen3_vl")
    model.model.get_rope_index = model.model.get_rope_index  # An instance's own method is left in charge.
    result = rope_patch.check(model, {**collate(samples), "mm_token_type_ids": types_of(samples)})
    assert result.ok and result.samples == 2, result
