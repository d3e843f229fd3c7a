"""`inv_freq` stays exact through casts, and is restored where it was rounded."""

import copy

import pytest
import torch

import rope_patch
from rope_patch.testing import tiny_model
from tests.support.stack import families

pytestmark = pytest.mark.stacks

IDS = torch.arange(6)[None]
REAL_THETA = {"rope_theta": 1e6}


def frequencies(model):
    return {name: value.clone() for name, value in model.named_buffers() if name.endswith("inv_freq")}


def assert_exact(model, expected):
    torch.testing.assert_close(frequencies(model), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", families())
def test_casts_leave_the_frequencies_alone(family):
    model = tiny_model(family)
    exact = frequencies(model)
    rope_patch.apply(strict=True)
    assert_exact(model.half().to(torch.bfloat16), exact)
    assert model.dtype == torch.bfloat16


@pytest.mark.parametrize("family", families("llama", "qwen2_5_vl", "qwen3_vl"))
@pytest.mark.parametrize("casts", [["half"], ["bfloat16"], ["bfloat16", "float"], ["half", "bfloat16"]], ids="-".join)
def test_frequencies_rounded_before_apply_are_restored(family, casts):
    model = tiny_model(family, rope_parameters=REAL_THETA)
    exact = frequencies(model)
    for cast in casts:
        getattr(model, cast)()
    report = rope_patch.apply(model)
    assert_exact(model, exact)
    assert report.repairs == {"fp32_frequencies": sum(name.endswith(".inv_freq") for name in exact)}


def test_a_cast_behind_the_modules_back_is_undone_at_the_next_forward():
    rope_patch.apply()
    model = tiny_model("llama")
    exact, expected = frequencies(model), model(IDS).logits
    for buffer in model.buffers():
        buffer.data = buffer.to(torch.bfloat16)  # as FSDP's mixed precision does
    with torch.inference_mode():
        assert torch.equal(model(IDS).logits, expected)
    assert_exact(model, exact)
    assert not model.model.rotary_emb.inv_freq.is_inference()


@pytest.mark.parametrize("cast_first", [False, True])
def test_frequencies_edited_on_purpose_are_kept(cast_first):
    model = tiny_model("llama")
    model.model.rotary_emb.inv_freq[8:] /= 3
    edited = (model.bfloat16() if cast_first else model).model.rotary_emb.inv_freq.float().clone()
    rope_patch.apply(model)
    model.bfloat16()(IDS)
    assert torch.equal(model.model.rotary_emb.inv_freq, edited)


def test_an_exact_model_is_left_as_it_is():
    model = tiny_model("qwen3")
    expected, state = model(IDS).logits, set(vars(model.model.rotary_emb))
    assert rope_patch.apply(model).repairs == {}
    assert torch.equal(copy.deepcopy(model)(IDS).logits, expected)
    assert set(vars(model.model.rotary_emb)) == state
    rope_patch.revert()
    assert model.bfloat16().model.rotary_emb.inv_freq.dtype == torch.bfloat16


def test_fullgraph_compiles_once():
    rope_patch.apply(max_seq_length=10_000)
    rotary, graphs = tiny_model("llama").bfloat16().model.rotary_emb, []
    compiled = torch.compile(
        rotary, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for length in (5, 9):
        inputs = (torch.zeros(1, length, 64), torch.arange(length)[None])
        torch.testing.assert_close(compiled(*inputs), rotary(*inputs))
    assert len(graphs) == 1


def test_a_rotary_embedding_of_another_build_is_reported(monkeypatch):
    from transformers.models.llama import modeling_llama

    class Altered(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.table = torch.ones(config.head_dim)

    monkeypatch.setattr(modeling_llama, "LlamaRotaryEmbedding", Altered)
    states = {entry.name: entry.state for entry in rope_patch.apply().entries if entry.target == "llama"}
    assert states["fp32_frequencies"] == states["dynamic_ntk"] == "skipped"
