"""Dynamic NTK gives each call what a fresh model would."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rope_patch
from rope_patch.testing import tiny_model
from tests.support.stack import families

pytestmark = pytest.mark.stacks

DYNAMIC = {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}


def cos(rotary, length):
    return rotary(torch.zeros(1), torch.tensor([[0, 7, length - 1]]))[0]


@settings(max_examples=15)
@given(before=st.lists(st.integers(8, 200), max_size=2), lengths=st.lists(st.integers(8, 200), min_size=1, max_size=4))
def test_any_order_of_lengths_and_only_real_repairs_are_counted(before, lengths):
    rope_patch.revert()
    rotary = tiny_model("llama", **DYNAMIC).model.rotary_emb
    fresh = [cos(copy.deepcopy(rotary), length) for length in lengths]
    for length in before:
        cos(rotary, length)
    unpatched = copy.deepcopy(rotary)
    wrong = sum(not torch.equal(cos(unpatched, length), right) for length, right in zip(lengths, fresh, strict=True))
    rope_patch.apply(families=["llama"])
    torch.testing.assert_close([cos(rotary, length) for length in lengths], fresh, rtol=0, atol=0)
    assert rope_patch.status().repairs.get("dynamic_ntk", 0) == wrong


@pytest.mark.parametrize("family", families("qwen3", "qwen3_vl", "qwen3_5"))
def test_generation_after_a_longer_call(family):
    model, ids = tiny_model(family, **DYNAMIC), torch.arange(100)[None]
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = copy.deepcopy(model).generate(ids[:, :40], **options).logits
    rope_patch.apply(strict=True)
    model(ids)
    torch.testing.assert_close(model.generate(ids[:, :40], **options).logits, expected, rtol=0, atol=1e-4)


def test_threads_do_not_disturb_each_other():
    rotary, lengths = tiny_model("llama", **DYNAMIC).model.rotary_emb, [50, 400] * 50
    expected = [cos(copy.deepcopy(rotary), length) for length in lengths]
    rope_patch.apply()
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(lambda length: cos(rotary, length), lengths)), expected)
