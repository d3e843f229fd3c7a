"""Rotary settings are read however they were saved, and give transformers' own frequencies."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

import rope_patch
from rope_patch import RopePatchError
from rope_patch._rotary.scaling import Scaling
from rope_patch._rotary.settings import frequencies, read_scaling
from rope_patch.testing import tiny_model
from tests.support.stack import families

pytestmark = pytest.mark.stacks

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LONGROPE = {**YARN, "rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [4.0] * 16}


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {**YARN, "beta_fast": 2.0},
        {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        LONGROPE,
    ],
    ids=lambda rope: rope.get("rope_type", "default"),
)
def test_frequencies_are_those_of_the_models_own_embedding(rope):
    trained = {"original_max_position_embeddings": 16} if rope is LONGROPE else {}
    model = tiny_model("llama", max_position_embeddings=64, rope_parameters=dict(rope), **trained)
    scaling = read_scaling(model.config)
    for length in (16, 17, 64, 65):
        inv_freq, attention_factor = frequencies(model.config, scaling, scaling.regime(length))
        cos, _ = model.model.rotary_emb(torch.zeros(1), torch.tensor([[length - 1]]))
        torch.testing.assert_close(((length - 1) * inv_freq).cos() * attention_factor, cos[0, 0, :16])


@pytest.mark.parametrize("family", families("qwen3", "qwen2_5_vl", "qwen3_vl", "deepseek_v3"))
@pytest.mark.parametrize("added", [False, True], ids=["rope_parameters", "and-rope_scaling"])
def test_a_config_saved_by_transformers_5(tmp_path, family, added):
    model, ids = tiny_model(family, max_position_embeddings=64, rope_parameters=dict(YARN)), torch.arange(9)[None]
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    text, parameters = saved.get("text_config", saved), dict(read_scaling(model.config).parameters)
    for settings in (saved, text):
        settings.pop("rope_scaling", None), settings.pop("rope_theta", None)
    if added:
        text["rope_scaling"] = {**YARN, "factor": 4, "attn_factor": 0.9}
        parameters = {key: value for key, value in parameters.items() if key not in YARN} | {"rope_type": "default"}
    text["rope_parameters"] = parameters
    (tmp_path / "config.json").write_text(json.dumps(saved))
    expected = model(ids).logits
    rope_patch.apply(strict=True)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(ids).logits, expected, rtol=0, atol=1e-4)


def test_a_clean_config_loads_as_unpatched(tmp_path):
    tiny_model("qwen3", rope_parameters=dict(YARN)).config.save_pretrained(tmp_path)
    expected = AutoConfig.from_pretrained(tmp_path).to_dict()
    rope_patch.apply(strict=True)
    assert AutoConfig.from_pretrained(tmp_path).to_dict() == expected
    assert rope_patch.status().repairs == {}


@pytest.mark.parametrize(
    ("rope", "message"),
    [
        ({"rope_type": "yarn", "factor": "4.0"}, "'factor' must be a positive number, not '4.0'"),
        ({"rope_type": "linear", "factor": 0}, "'factor' must be a positive number"),
        ({"rope_type": "linear"}, "lacks the setting 'factor'"),
        ({"rope_type": "YaRN", "factor": 4}, "of type 'YaRN'. Known: .*yarn"),
    ],
)
def test_settings_that_define_nothing_are_refused(rope, message):
    config = AutoConfig.for_model("llama")
    with pytest.raises(RopePatchError, match=message):
        frequencies(config, read_scaling(config).replaced_by(rope))


@given(limit=st.integers(1, 2**20), more=st.integers(1, 2**23), again=st.integers(1, 2**22))
def test_suggested_yarn_covers_the_length_from_the_trained_one(limit, more, again):
    yarn = Scaling.merged(limit, {"rope_theta": 1e6}).yarn_for(limit + more).yarn_for(limit + more + again)
    assert (yarn.covered_length, yarn.trained_length) == (limit + more + again, limit)
    assert yarn.parameters["rope_theta"] == 1e6
