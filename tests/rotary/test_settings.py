"""A model rotates by the settings that it was given, however they reached its config and however they were typed."""

import copy
import itertools
import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

import rope_patch
from rope_patch import RopePatchError
from rope_patch._rotary.settings import read_scaling, text_config
from rope_patch._rotary.spelling import normalise
from rope_patch.testing import tiny_model
from tests.support.stack import families

IDS = torch.arange(5, 14)[None]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.fixture(scope="module", params=families("qwen3", "qwen2_5_vl", "qwen3_vl"))
def checkpoint(request, tmp_path_factory):
    """Its family, its class and its folder. It has no scaling, and a theta of 100."""
    model, folder = tiny_model(request.param), tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    return request.param, type(model), folder


def cos(config, rotary_class):
    positions = IDS * torch.arange(1, 4)[:, None, None] if "VL" in rotary_class.__name__ else IDS
    return rotary_class(text_config(config))(torch.zeros(1), positions)[0]


def rotary_class(model):
    return type(model.get_decoder().rotary_emb)


def assigned(key, value, nested):
    def load(folder):
        config = AutoConfig.from_pretrained(folder)
        setattr(text_config(config) if nested else config, key, copy.deepcopy(value))
        return config

    return load


def argument(key, value, nested):
    def load(folder):
        edit = {key: copy.deepcopy(value)}
        is_nested = nested and hasattr(AutoConfig.from_pretrained(folder), "text_config")
        return AutoConfig.from_pretrained(folder, **({"text_config": edit} if is_nested else edit))

    return load


# A key, the value that it is given, and the settings that are meant.
EDITS = [
    ("rope_scaling", OLD_YARN, YARN),
    ("rope_parameters", YARN, YARN),
    ("rope_theta", 500, {"rope_theta": 500.0}),
    ("rope_scaling", None, {}),
]


@pytest.mark.stacks
def test_arguments_and_assignments_count_and_survive_saving(checkpoint, tmp_path):
    family, _, folder = checkpoint
    edited = []
    rights = [tiny_model(family, rope_parameters=dict(meant)) for *_, meant in EDITS]
    rotary = rotary_class(rights[0])
    expected = [cos(right.config, rotary) for right in rights]
    rope_patch.apply(strict=True)
    for (key, value, _), right, cosines in zip(EDITS, rights, expected, strict=True):
        for load, nested in itertools.product((argument, assigned), (False, True)):
            config, case = load(key, value, nested)(folder), (key, value, load.__name__, nested)
            assert torch.equal(cos(config, rotary), cosines), case
            edited.append((config, right, cosines, case))
    rope_patch.revert()
    for config, right, cosines, case in edited:
        config.save_pretrained(tmp_path)
        found = AutoConfig.from_pretrained(tmp_path)
        assert read_scaling(found) == read_scaling(right.config), case
        assert torch.equal(cos(found, rotary), cosines), case


@pytest.mark.stacks
@pytest.mark.parametrize("through_config", [False, True], ids=["own-variable", "through-config"])
def test_an_assigned_dict_may_be_edited_or_filled_in_afterwards(checkpoint, tmp_path, through_config):
    family, _, folder = checkpoint
    right = tiny_model(family, rope_parameters={**YARN, "rope_theta": 500.0})
    expected = cos(right.config, rotary_class(right))
    rope_patch.apply(strict=True)
    # What is assigned, and what is added to it afterwards.
    for first, later in [
        ({**YARN, "factor": 2.0}, {"factor": 4.0}),
        ({}, YARN),
        ({}, OLD_YARN),
        ({"factor": 4.0}, YARN),
        ({"rope_type": "yarn"}, YARN),
        ({"rope_type": "default"}, YARN),
        ({"type": "linear", "factor": 2.0}, OLD_YARN),
    ]:
        config, own = AutoConfig.from_pretrained(folder), dict(first)
        config.rope_scaling = own
        config.rope_theta = 500.0
        assert own == first
        (text_config(config).rope_scaling if through_config else own).update(later)
        pickled = pickle.dumps(config)
        assert b"rope_patch" not in pickled
        config.save_pretrained(tmp_path)
        for found in (config, copy.deepcopy(config), pickle.loads(pickled), AutoConfig.from_pretrained(tmp_path)):
            assert torch.equal(cos(found, rotary_class(right)), expected), (first, later)


@pytest.mark.stacks
def test_one_dict_assigned_to_two_configs_leaves_each_its_theta():
    configs, shared = (
        [tiny_model("llama", rope_parameters={"rope_theta": theta}).config for theta in (1e2, 1e3)],
        dict(YARN),
    )
    rope_patch.apply(strict=True)
    for config in configs:
        config.rope_scaling = shared
    shared["factor"] = 8.0
    found = [read_scaling(config).parameters for config in configs]
    assert [(settings["rope_theta"], settings["factor"]) for settings in found] == [(1e2, 8.0), (1e3, 8.0)]


def test_a_model_whose_scaling_was_assigned_can_be_compiled():
    """LongRoPE, and the attention of some families, read the config's dict in the forward pass."""
    model = tiny_model("llama", max_position_embeddings=16)
    rope_patch.apply(strict=True)
    factors = {"short_factor": [1.0] * 16, "long_factor": [2.0] * 16, "original_max_position_embeddings": 8}
    model.config.rope_parameters = {"rope_type": "longrope", "factor": 2.0, **factors}
    rotary, x = rotary_class(model)(model.config), torch.zeros(1)
    assert torch.equal(torch.compile(rotary, backend="eager")(x, IDS)[0], rotary(x, IDS)[0])

    def read(x, settings):
        return x + settings["factor"] + settings.get("factor") + ("factor" in settings)

    assert torch.compile(read, backend="eager", fullgraph=True)(x, model.config.rope_parameters) == 5


def test_assigned_settings_by_layer_type_may_be_edited_afterwards():
    rope_patch.apply(strict=True)
    flat, layered = dict(YARN), {"full_attention": dict(YARN), "sliding_attention": {"rope_type": "default"}}
    for assigned_dict, edited in ((flat, flat), (layered, layered["full_attention"])):
        config = AutoConfig.for_model("gemma3_text")
        config.rope_parameters = assigned_dict
        edited["factor"] = 8.0
        assert config.to_dict()["rope_parameters"]["full_attention"] == {**YARN, "factor": 8.0, "rope_theta": 1e6}


def test_a_model_loaded_with_scaling_as_an_argument(checkpoint):
    family, model_class, folder = checkpoint
    expected = tiny_model(family, rope_parameters={**YARN, "rope_theta": 500.0})(IDS).logits
    rope_patch.apply(strict=True)
    model = model_class.from_pretrained(folder, rope_scaling=dict(YARN), rope_theta=500.0)
    torch.testing.assert_close(model(IDS).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.stacks
def test_scaling_added_at_the_top_of_a_file(checkpoint, tmp_path):
    family, _, folder = checkpoint
    expected = read_scaling(tiny_model(family, rope_parameters=dict(YARN)).config)
    saved = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(saved | {"rope_scaling": OLD_YARN}))
    rope_patch.apply(strict=True)
    config = AutoConfig.from_pretrained(tmp_path)
    config.save_pretrained(tmp_path)
    rope_patch.revert()
    assert read_scaling(config) == read_scaling(AutoConfig.from_pretrained(tmp_path)) == expected


@pytest.mark.stacks
def test_a_stale_copy_at_the_top_does_not_undo_the_text_configs_scaling(tmp_path):
    config = tiny_model("qwen3_vl", rope_parameters=dict(YARN)).config
    stale = {"rope_scaling": {"type": "mrope", "mrope_section": [6, 5, 5]}, "rope_theta": 100.0}
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | stale))
    rope_patch.apply(strict=True)
    assert read_scaling(AutoConfig.from_pretrained(tmp_path)) == read_scaling(config)


def typed(tmp_path, settings, **arguments):
    """The cosines of a small Qwen3 whose config.json has these settings."""
    from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", "rope_theta": 100.0, **settings}))
    return cos(AutoConfig.from_pretrained(tmp_path, **arguments), Qwen3RotaryEmbedding)


# What was typed, and the scaling that is meant.
MISTYPED = [
    ({"rope_scaling": {**YARN, "rope_type": " YaRN "}}, YARN),
    ({"Rope_Scaling ": {key.upper(): value for key, value in OLD_YARN.items()}}, YARN),
    ({"rope_theta": "1e2", "rope_scaling": {key: str(value) for key, value in YARN.items()}}, YARN),
    ({"rope_scaling": {**YARN, "truncate": "False"}}, {**YARN, "truncate": False}),
    ({"rope_scaling": {**OLD_YARN, "rope_type": None}}, YARN),
    ({"rope_scaling": {**YARN, "type": "default"}}, YARN),
    ({"rope_scaling": {**YARN, "rope_theta": 100.0}, "rope_theta": None}, YARN),
    ({"rope_parameters": {**YARN, "rope_theta": None}}, YARN),
    (
        {"rope_scaling": {**YARN, "original_max_position_embeddings": None}, "max_position_embeddings": "16"},
        YARN,
    ),
    ({"rope_scaling": {"rope_type": ""}}, None),
    ({"rope_scaling": {}}, None),
]


@pytest.mark.stacks
def test_a_file_as_people_type_it_reads_as_a_clean_one(tmp_path):
    expected = [typed(tmp_path, {"rope_scaling": meant}) for _, meant in MISTYPED]
    rope_patch.apply(strict=True)
    for (settings, _), cosines in zip(MISTYPED, expected, strict=True):
        assert torch.equal(typed(tmp_path, settings), cosines), settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        pytest.param({"rope_theta": None}, "'rope_theta' is None", marks=pytest.mark.stacks),
        ({"rope_theta": ""}, "'rope_theta' must be a positive number, not ''"),
        ({"rope_theta": float("nan")}, "'rope_theta' must be a positive number, not nan"),
        ({"rope_theta": "1,000,000"}, "'rope_theta' must be a positive number, not '1,000,000'"),
        ({"rope_scaling": "yarn"}, "'rope_scaling' must be a dict .*, not 'yarn'"),
        ({"rope_scaling": {"factor": 4.0}}, "'factor': 4.0 but no 'rope_type'"),
        ({"rope_scaling": {**YARN, "factor": float("inf")}}, "'factor' must be a positive number, not inf"),
        ({"rope_scaling": {**YARN, "rope_type": float("nan")}}, "'rope_type' must be a name .*, not nan"),
        ({"rope_scaling": {**YARN, "rope_type": "yran"}}, "'rope_type' asks for scaling of type 'yran'"),
        ({"rope_scaling": {**YARN, "Factor": 2.0}}, "both 'Factor': 2.0 and 'factor': 4.0"),
    ],
    ids=str,
)
def test_a_setting_that_would_need_a_guess_is_refused_by_name(tmp_path, settings, message):
    rope_patch.apply(strict=True)
    with pytest.raises(RopePatchError, match=message):
        typed(tmp_path, settings)


@pytest.mark.stacks
def test_a_lost_theta_can_be_given_as_an_argument(tmp_path):
    expected = typed(tmp_path, {})
    rope_patch.apply(strict=True)
    assert torch.equal(typed(tmp_path, {"rope_theta": None}, rope_theta=100.0), expected)


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({**YARN, "type": "linear"}, "'type': 'linear' beside 'rope_type': 'yarn'"),
        ({**OLD_YARN, "rope_type": "default"}, "'type': 'yarn' beside 'rope_type': 'default'"),
        ({**YARN, "rope_type": "default"}, "'factor': 4.0, which does nothing"),
        ({**YARN, "attn_factor": 0.8782488562869419}, "add 'attention_factor': 1.0000"),
    ],
    ids=["two-scalings", "type-beside-default", "factor-without-effect", "attn_factor"],
)
def test_a_setting_with_two_readings_gets_the_unpatched_one_and_a_notice(tmp_path, caplog, scaling, message):
    expected = typed(tmp_path, {"rope_scaling": scaling})
    rope_patch.apply(strict=True)
    assert torch.equal(typed(tmp_path, {"rope_scaling": scaling}), expected)
    assert caplog.text.count(message) == 1


@pytest.mark.stacks
def test_clean_configs_are_left_as_they_are_in_silence(checkpoint, caplog):
    _, model_class, folder = checkpoint
    expected = model_class.from_pretrained(folder).config.to_dict()
    rope_patch.apply(strict=True)
    model = model_class.from_pretrained(folder)
    model(IDS)
    assert model.config.to_dict() == expected
    assert "rope_patch:" not in caplog.text


def test_another_familys_config_is_left_alone():
    rope_patch.apply(families=["llama"])
    config = AutoConfig.for_model("qwen3")
    config.rope_scaling = {"rope_type": "Linear", "factor": "2"}
    assert config.rope_scaling["factor"] == "2"


@given(st.data())
def test_case_spaces_and_quotes_never_change_the_settings(data):
    def mistyped(text):
        spaces, case = st.sampled_from(["", " ", "\t"]), st.sampled_from([str, str.upper, str.title])
        return data.draw(spaces) + data.draw(case)(str(text)) + data.draw(spaces)

    clean = {**YARN, "factor": data.draw(st.floats(1, 1e3)), "mrope_interleaved": data.draw(st.booleans())}
    assert normalise("rope_scaling", {mistyped(key): mistyped(value) for key, value in clean.items()}) == clean
