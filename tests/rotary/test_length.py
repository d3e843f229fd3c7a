"""`max_seq_length` and `scaling` on plain transformers."""

import numpy as np
import pytest
import torch

import rope_patch
from rope_patch import RopePatchError
from rope_patch.testing import tiny_model
from tests.support.stack import families

pytestmark = pytest.mark.stacks

IDS = torch.arange(12)[None]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("length", [0, -1, 4096.0, "4096", True, 2**24 + 1, int(1e30)])
def test_a_bad_length_is_refused_before_anything_is_patched(length):
    with pytest.raises(RopePatchError, match="must be an integer from 1 to 16,777,216"):
        rope_patch.apply(max_seq_length=length)
    assert not rope_patch.status().applied


@pytest.mark.parametrize("handed_over", [True, False])
def test_an_uncovered_length_warns_once_and_changes_nothing(caplog, handed_over):
    model = tiny_model("qwen3", max_position_embeddings=64)
    expected, config = model(IDS).logits, model.config.to_dict()
    rope_patch.apply(model if handed_over else None, max_seq_length=np.int64(256))
    for _ in range(2):
        assert torch.equal(model(IDS).logits, expected)
    assert model.config.to_dict() == config
    assert caplog.text.count("covers 64 tokens") == 1
    assert str(YARN) in caplog.text


def test_a_length_that_the_scaling_covers_is_met_with_silence(caplog):
    rope_patch.apply(tiny_model("qwen3", max_position_embeddings=80, rope_parameters=YARN), max_seq_length=256)
    assert "rope_patch" not in caplog.text


@pytest.mark.parametrize("family", families("llama", "qwen3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "deepseek_v3"))
def test_yarn_on_request_survives_saving(tmp_path, family):
    model = tiny_model(family, max_position_embeddings=64)
    expected = tiny_model(family, max_position_embeddings=256, rope_parameters=dict(YARN))(IDS).logits
    assert (model(IDS).logits - expected).abs().max() > 0.05
    for _ in range(2):
        rope_patch.apply(model, max_seq_length=256, scaling="yarn")
    torch.testing.assert_close(model(IDS).logits, expected, rtol=0, atol=1e-4)
    model.save_pretrained(tmp_path)
    rope_patch.revert()
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(IDS).logits, expected, rtol=0, atol=1e-4)


def test_yarn_grows_from_the_trained_length_under_peft():
    from peft import LoraConfig, get_peft_model

    model = tiny_model("qwen3", max_position_embeddings=128, rope_parameters={**YARN, "factor": 2.0})
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    rope_patch.apply(model, max_seq_length=256, scaling="yarn")
    expected = tiny_model("qwen3", max_position_embeddings=256, rope_parameters=YARN)(IDS).logits
    torch.testing.assert_close(model(IDS).logits, expected, rtol=0, atol=1e-4)


def test_yarn_is_not_set_where_it_is_not_needed(caplog):
    model = tiny_model("qwen3")
    expected = model(IDS).logits
    rope_patch.apply(model, max_seq_length=100, scaling="yarn")
    assert torch.equal(model(IDS).logits, expected)
    assert "YaRN was not set" in caplog.text


def test_yarn_never_replaces_another_scaling():
    llama3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = tiny_model("llama", rope_parameters=llama3)
    config = model.config.to_dict()
    with pytest.raises(RopePatchError, match=r"llama3.* cannot be turned into YaRN"):
        rope_patch.apply(model, max_seq_length=8192, scaling="yarn")
    assert model.config.to_dict() == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_seq_length": 256, "scaling": "yarn"}, "needs a model and a length"),
        ({"model": torch.nn.Identity(), "scaling": "yarn"}, "needs a model and a length"),
        ({"model": torch.nn.Identity(), "max_seq_length": 256, "scaling": "yarn"}, "Identity holds none"),
        ({"model": torch.nn.Identity(), "max_seq_length": 256, "scaling": "linear"}, 'must be "yarn"'),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(arguments, message):
    with pytest.raises(RopePatchError, match=message):
        rope_patch.apply(**arguments)
