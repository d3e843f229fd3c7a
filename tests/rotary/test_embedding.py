"""Four patches share one wrapper on the rotary embedding, and are still skipped and reported one by one."""

import itertools

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import rope_patch
from rope_patch.testing import tiny_model

PATCHES = ("dynamic_ntk", "fp32_frequencies", "config_frequencies", "length_warning")


def states():
    return {entry.name: entry.state for entry in rope_patch.status().entries if entry.family == "llama"}


def patches_that_act(caplog):
    model = tiny_model("llama", max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    rotary, x = model.model.rotary_emb, torch.zeros(1)
    model.config.rope_parameters["rope_theta"] = 7.0
    first, _, again = (rotary(x, torch.arange(length)[None])[0] for length in (12, 40, 12))
    effects = (
        torch.equal(first, again),
        rotary.half().inv_freq.dtype == torch.float32,
        "not those that its config defines" in caplog.text,
        "max_seq_length is 99" in caplog.text,
    )
    return set(itertools.compress(PATCHES, effects))


@pytest.mark.parametrize("skipped", [(), *zip(PATCHES), *itertools.combinations(PATCHES, 3), PATCHES], ids=str)
def test_each_patch_can_leave_while_the_others_stay(skipped, caplog):
    original = dict(vars(LlamaRotaryEmbedding))
    rope_patch.apply(families=["llama"], max_seq_length=99)
    assert LlamaRotaryEmbedding.forward.__wrapped__ is original["forward"]
    rope_patch.apply(skip=skipped)
    assert (
        patches_that_act(caplog) == {name for name in PATCHES if states()[name] == "active"} == {*PATCHES} - {*skipped}
    )
    rope_patch.revert()
    assert vars(LlamaRotaryEmbedding) == original


def test_a_replaced_wrapper_is_reported_by_every_patch_and_put_back_once(monkeypatch, caplog):
    original = LlamaRotaryEmbedding.forward
    monkeypatch.setattr(LlamaRotaryEmbedding, "forward", original)
    rope_patch.apply(families=["llama"], max_seq_length=99)
    LlamaRotaryEmbedding.forward = original
    assert {states()[name] for name in PATCHES} == {"replaced"}
    rope_patch.apply()
    assert LlamaRotaryEmbedding.forward.__wrapped__ is original
    assert patches_that_act(caplog) == {*PATCHES}
