"""`split_batch` gives what collating each group of samples would have given."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rope_patch
from rope_patch.testing._processors import IMAGE, VISION_START
from tests.forward.vision.reference import Sample, collate, media_of, types_of

SIDE = st.integers(2, 3)
ROWS = st.lists(st.lists(st.tuples(st.integers(0, 2), SIDE, SIDE), max_size=3), min_size=1, max_size=6)
MEDIA_KEYS = {"pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw", "second_per_grid_ts"}


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("clue", ["ids", "types", "drifted types", "counts"])
def test_each_part_has_its_own_rows_and_media(family, clue):
    @given(ROWS, st.integers(1, 6))
    def check(rows, n):
        samples = [Sample(family).text(index + 1) for index in range(len(rows))]
        for sample, row in zip(samples, rows, strict=True):
            for frames, height, width in row:
                sample.video(frames, height, width, width / 4) if frames else sample.image(height, width)
            sample.tokens(9, VISION_START, IMAGE, 9)
        batch = collate(samples)
        if clue == "counts":
            batch.update({f"num_{name}s": [len(s.grids[name]) for s in samples] for name in ("image", "video")})
        elif clue != "ids":
            batch["mm_token_type_ids"] = types_of(samples, "left" if clue == "types" else "right")
        parts = rope_patch.split_batch(batch, n := min(n, len(samples)))
        for part, group in zip(parts, torch.arange(len(samples)).tensor_split(n), strict=True):
            assert torch.equal(part["input_ids"], batch["input_ids"][group])
            media = {key: value for key, value in part.items() if key in MEDIA_KEYS}
            torch.testing.assert_close(media, media_of([samples[row] for row in group]), atol=0, rtol=0)

    check()


@pytest.fixture
def batch():
    return collate([Sample("qwen3_vl").image(2, side).text(2) for side in (2, 3, 4)])


def test_other_entries(batch):
    positions = torch.arange(3 * 3 * 12).view(3, 3, 12)
    first, second = rope_patch.split_batch({**batch, "position_ids": positions, "names": list("abc"), "tokens": 7}, 2)
    assert torch.equal(first["position_ids"], positions[:, :2])
    assert (second["names"], second["tokens"]) == (["c"], 7)


@pytest.mark.parametrize("n", [0, 4, 1.5, True])
def test_n_must_fit_the_rows(batch, n):
    with pytest.raises(rope_patch.RopePatchError, match="from 1 to the batch's 3 rows"):
        rope_patch.split_batch(batch, n)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("pixel_values", lambda pixels: pixels[:10], "10 rows, but image_grid_thw describes 72"),
        ("pixel_values", list, "as one tensor"),
        ("image_grid_thw", lambda grids: None, "describes 0 patches"),
        ("input_ids", lambda ids: ids[:, :6], "cannot tell which rows"),
        ("input_ids", lambda ids: ids.tolist(), "as a tensor"),
        ("attention_mask", lambda mask: mask[:2], "attention_mask has 2 entries"),
    ],
)
def test_it_never_guesses(batch, key, change, message):
    with pytest.raises(rope_patch.RopePatchError, match=message):
        rope_patch.split_batch({**batch, key: change(batch[key])}, 2)
