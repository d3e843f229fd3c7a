"""`get_rope_index` against a plain loop, and against upstream where upstream is right."""

import functools
import inspect
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rope_patch
from rope_patch._models.releases import joining_model
from rope_patch.testing import tiny_model
from rope_patch.testing._processors import IMAGE, TRANSFORMERS_5, VIDEO, VISION_END, VISION_START
from tests.forward.vision.reference import VISION, Sample, collate, types_of
from tests.support.stack import DEVICE, STACK, families

pytestmark = pytest.mark.stacks

SIDE = st.integers(1, 4)
SECONDS = st.sampled_from([0.25, 0.5, 0.75, 1.0, 2.0, 3.5])
STRAYS = st.sampled_from(
    [(IMAGE,), (VIDEO, VIDEO), (VISION_START,), (VISION_START, IMAGE, IMAGE), (IMAGE, IMAGE, VISION_END)]
)


def rows(markers=True, strays=False):
    parts = [
        st.tuples(st.just("text"), st.integers(1, 6)),
        st.tuples(st.just("image"), SIDE, SIDE, st.just(True) if markers else st.booleans()),
        st.tuples(st.just("video"), SIDE, SIDE, SIDE, SECONDS, st.just(True) if markers else st.booleans()),
        *[STRAYS.map(lambda ids: ("tokens", 9, *ids, 9))] * strays,
    ]
    return st.lists(st.lists(st.one_of(parts), min_size=1, max_size=5), min_size=1, max_size=4)


def build(family, recipes):
    samples = [Sample(family) for _ in recipes]
    for sample, recipe in zip(samples, recipes, strict=True):
        for method, *arguments in recipe:
            getattr(sample, method)(*arguments)
    return samples


@functools.cache
def backbone(family):
    return joining_model(tiny_model(family))


def rope_index(family, samples, side="left", **changes):
    inputs = {**collate(samples, side, pixels=False), "mm_token_type_ids": types_of(samples, side), **changes}
    inputs["second_per_grids"] = inputs.get("video_second_per_grid")
    if "feature_attention_mask" in inputs:
        inputs["audio_seqlens"] = inputs["feature_attention_mask"].sum(1)
    taken = inspect.signature(backbone(family).get_rope_index).parameters
    return backbone(family).get_rope_index(**{key: value for key, value in inputs.items() if key in taken})


def assert_matches_loop(family, samples, side):
    positions, deltas = rope_index(family, samples, side)
    mask = collate(samples, side, pixels=False)["attention_mask"].bool()
    for row, sample in enumerate(samples):
        assert torch.equal(positions[:, row, mask[row]], sample.positions)
        assert deltas[row] == sample.following - (len(sample.ids) if TRANSFORMERS_5 else mask.shape[1])
    assert (positions[:, ~mask] == (0 if TRANSFORMERS_5 else 1)).all()


@pytest.mark.parametrize("family", families("qwen2_vl", "qwen2_5_vl", "qwen3_vl"))
@pytest.mark.parametrize("mix", [rows(markers=False), rows(strays=True)], ids=["back to back", "strays"])
def test_any_mix_equals_a_plain_loop(family, mix):
    rope_patch.apply(strict=True)

    @given(mix, st.sampled_from(["left", "right"]))
    def check(recipes, side):
        assert_matches_loop(family, build(family, recipes), side)

    check()


@pytest.mark.skipif(STACK != "newest", reason="older releases misplace videos")
@pytest.mark.parametrize("family", families(*VISION))
def test_clean_input_equals_upstream(family):
    unpatched = type(backbone(family)).get_rope_index
    rope_patch.apply(strict=True)

    @given(rows(), st.sampled_from(["left", "right"]))
    def check(recipes, side):
        samples = build(family, recipes)
        inputs = {**collate(samples, side, pixels=False), "mm_token_type_ids": types_of(samples, side)}
        expected = unpatched(backbone(family), **inputs)
        torch.testing.assert_close(backbone(family).get_rope_index(**inputs), expected, atol=0, rtol=0)

    check()
    assert rope_patch.status().repairs == {}


@pytest.mark.parametrize("family", families(*VISION))
def test_signature_pads_and_deltas_are_the_release_s_own(family):
    samples = [Sample(family).image(2, 3).text(2), Sample(family).text(3)]
    signature = inspect.signature(backbone(family).get_rope_index)
    inputs = {**collate(samples, pixels=False), "mm_token_type_ids": types_of(samples)}
    by_position = [inputs.get(name) for name in signature.parameters if name != "kwargs"]
    unpatched_positions, unpatched_deltas = backbone(family).get_rope_index(*by_position)
    rope_patch.apply(strict=True)
    positions, deltas = backbone(family).get_rope_index(*by_position)
    assert inspect.signature(backbone(family).get_rope_index) == signature
    # One release gets every image's time wrong.
    assert torch.equal(positions[1:], unpatched_positions[1:])
    assert torch.equal(deltas, unpatched_deltas)


@pytest.mark.parametrize(("seconds", "times", "following"), [(0.5, [2, 3, 4], 5), (2.0, [2, 6, 10], 11)])
def test_video_time_follows_the_seconds_per_frame(seconds, times, following):
    rope_patch.apply(strict=True)
    sample = Sample("qwen2_5_vl").text(1).video(3, 1, 1, seconds)
    for as_given in (torch.tensor([seconds]), [seconds], torch.tensor([seconds], dtype=torch.bfloat16)):
        positions, _ = rope_index("qwen2_5_vl", [sample], second_per_grid_ts=as_given)
        assert positions[0, 0].tolist() == [0, 1, *times, following]


def test_a_row_of_padding_alone_and_no_mask():
    rope_patch.apply(strict=True)
    sample = Sample("qwen3_vl").text(2).image(2, 2)
    assert torch.equal(rope_index("qwen3_vl", [Sample("qwen3_vl"), sample])[0][:, 1], sample.positions)
    assert torch.equal(rope_index("qwen3_vl", [sample], attention_mask=None)[0][:, 0], sample.positions)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"video_grid_thw": torch.tensor([[2, 3, 4]])}, r"video_grid_thw\[0\] is \[2, 3, 4\]"),
        ({"video_grid_thw": torch.tensor([[0, 4, 4]])}, "a grid is positive"),
        ({"video_grid_thw": torch.tensor([[[2, 4, 4]]])}, r"has shape \[1, 1, 3\]"),
        ({"second_per_grid_ts": [1.0, 1.0]}, "each of the 1 videos"),
        ({"second_per_grid_ts": [float("nan")]}, "finite"),
        ({"attention_mask": torch.ones(1, 3)}, r"attention_mask has shape \[1, 3\]"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    rope_patch.apply(strict=True)
    with pytest.raises(rope_patch.RopePatchError, match=message):
        rope_index("qwen2_5_vl", [Sample("qwen2_5_vl").video(2, 2, 2)], **changes)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_one_host_sync(family):
    rope_patch.apply(strict=True)
    samples = [Sample(family).text(row).image(2, 3).video(3, 2, 2, 0.5).tokens(IMAGE) for row in range(4)]
    inputs = {**collate(samples, pixels=False), "mm_token_type_ids": types_of(samples)}
    model = backbone(family)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            positions, deltas = model.get_rope_index(**inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
    assert positions.device.type == deltas.device.type == DEVICE
