"""A tower's indices, and the backend that each of its segments takes."""

import importlib
import importlib.util

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rope_patch
from rope_patch._integrations.transformers.vision import indices, tower
from rope_patch.ops import _varlen
from tests.forward import kernels
from tests.forward.samples import assert_same, model_for
from tests.forward.test_varlen import tower_scores
from tests.forward.vision.reference import Sample, collate, model_of
from tests.support.stack import DEVICE, families

pytestmark = pytest.mark.stacks
takes_indices = pytest.mark.skipif(
    importlib.util.find_spec("transformers.vision_utils") is None, reason="this transformers has no such helpers"
)


@pytest.mark.parametrize(
    ("sizes", "calls"),
    [
        ([(3, 5), (4, 4)], []),
        ([(1, 1), (2, 2), (3, 5), (1, 2), (1, 3), (4, 4), (1, 1)], [[0, 4, 20], [0, 8, 20]]),
        ([(2, 7), (1, 1)], [[0, 56, 60]]),
    ],
)
@pytest.mark.parametrize("family", families("qwen3_vl"))
def test_long_segments_keep_sdpa_and_each_run_of_short_ones_takes_one_call(family, sizes, calls, monkeypatch):
    model = model_for(family, "varlen", monkeypatch)
    expected = tower_scores(model, family, sizes)
    monkeypatch.setattr(tower, "LONG", 60)
    rope_patch.apply(strict=True)
    assert_same(tower_scores(model, family, sizes), expected)
    assert model.varlen_calls == calls * 2


def test_no_call_is_one_that_torch_would_give_to_cudnn(monkeypatch):
    varlen = kernels.torch_varlen
    if not hasattr(varlen, "_can_use_cudnn"):
        pytest.skip("this torch has no such backend")
    monkeypatch.setattr(varlen, "_should_use_cudnn", lambda index: True)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    states = [torch.zeros(200, 2, 64, dtype=torch.bfloat16)] * 3
    assert varlen._can_use_cudnn(*states, 200, [-1, -1])
    assert not varlen._can_use_cudnn(*states, 200, list(_varlen.BOTH_WAYS))


@takes_indices
def test_the_indices_are_transformers_own_for_any_grids():
    helpers = importlib.import_module("transformers.vision_utils")

    @given(st.lists(st.tuples(*[st.integers(1, most) for most in (3, 9, 9)]), min_size=1), st.integers(1, 3), st.data())
    def check(sizes, merge, data):
        grids = torch.tensor(sizes, device=DEVICE) * torch.tensor([1, merge, merge], device=DEVICE)
        taps = data.draw(st.tuples(st.integers(1, 7), st.sampled_from(["bilinear", "bicubic"]), st.booleans()))
        for name, arguments in {
            "get_vision_position_ids": (merge,),
            "get_vision_window_index": (merge, 14 * merge * data.draw(st.integers(1, 4)), 14),
            "get_vision_interpolation_indices_and_weights": (*taps, merge),
        }.items():
            ours = tuple(indices._HELPERS[name][0](grids.cpu().numpy(), grids.device, *arguments).values())
            theirs = getattr(helpers, name)(grids, *arguments)
            torch.testing.assert_close(ours, theirs if isinstance(theirs, tuple) else (theirs,), rtol=0, atol=0)

    check()


@takes_indices
@pytest.mark.parametrize("family", families("qwen2_5_vl", "qwen3_vl"))
def test_a_tower_reads_nothing_back_and_does_as_much_for_many_images_as_for_few(family, monkeypatch):
    model, counts = model_of(family), []
    kernels.watch_varlen(monkeypatch)
    monkeypatch.setattr(_varlen, "attend", lambda query, *_: query.transpose(1, 2))
    for reader in (indices, tower):
        monkeypatch.setattr(reader, "to_host", None)
    rope_patch.apply(strict=True)

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            counts[-1] += 1
            return function(*args, **(kwargs or {}))

    def counted(*args, forward=model.model.visual.forward, **kwargs):
        counts.append(0)
        with Counting():
            return forward(*args, **kwargs)

    model.model.visual.forward = counted
    for images in (2, 2, 9):  # the first call also looks at the model
        model(**collate([Sample(family).image(2, size) for size in range(1, images + 1)]))
    assert counts[1] == counts[2] > 0
