"""Families whose settings differ by layer type, and Phi-3's longrope, under the patches to configs and frequencies."""

import copy

import pytest
import torch
import transformers

import rope_patch
from rope_patch import RopePatchError
from rope_patch._rotary.settings import read_scaling
from tests.rotary.test_agreement import emptied
from tests.support.stack import families

IDS = torch.arange(5, 45)[None]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
# The model type, and what else the config needs.
MODELS = {
    "gemma3": ("gemma3_text", MIXED),
    "gemma4": ("gemma4_text", {**MIXED, "global_head_dim": 32, "vocab_size_per_layer_input": 64}),
    "olmo3": ("olmo3", MIXED),
    "gpt_oss": ("gpt_oss", {**MIXED, "num_local_experts": 2, "num_experts_per_tok": 1}),
    "phi3": ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 16}),
}


def build(family, **settings):
    model_type, needed = MODELS[family]
    sizes = {
        "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16,
        "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 32, "pad_token_id": 0,
        "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2,
    }  # fmt: skip
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(sizes | needed | settings))
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def frequencies(model):
    return {name: value.cpu().clone() for name, value in model.named_buffers() if name.endswith("inv_freq")}


@pytest.mark.stacks
@pytest.mark.parametrize("family", families(*MODELS))
def test_same_as_unpatched_in_silence_and_exact_after_a_cast_or_to_empty(family, tmp_path, caplog):
    unpatched = build(family)
    exact, rounded = frequencies(unpatched), copy.deepcopy(unpatched).bfloat16()
    unpatched.save_pretrained(tmp_path)
    config, expected = transformers.AutoConfig.from_pretrained(tmp_path).to_dict(), unpatched(IDS).logits
    rope_patch.apply(strict=True, max_seq_length=32)
    assert transformers.AutoConfig.from_pretrained(tmp_path).to_dict() == config
    for model in (unpatched, build(family), type(unpatched).from_pretrained(tmp_path, attn_implementation="eager")):
        torch.testing.assert_close(model(IDS).logits, expected, rtol=0, atol=1e-5)
    if not hasattr(unpatched.model, "rotary_emb"):  # OLMo 3's, on transformers 4, are left alone
        assert [
            "frequencies are not kept in fp32" in message for message in caplog.messages if "rope_patch:" in message
        ] == [True]
        return
    assert "rope_patch:" not in caplog.text
    rope_patch.apply(rounded)
    for model in (rounded, build(family).half(), emptied(unpatched)):
        torch.testing.assert_close(frequencies(model), exact, rtol=0, atol=0)


@pytest.mark.stacks
@pytest.mark.parametrize("family", families("gemma3", "olmo3"))
def test_a_scaling_goes_to_the_layers_that_see_the_whole_context(family, tmp_path):
    expected = build(family, rope_scaling={"rope_type": "linear", "factor": 4.0})(IDS).logits
    build(family).save_pretrained(tmp_path)
    rope_patch.apply(strict=True)
    old_spelling = {"type": "linear", "factor": 4.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, rope_scaling=old_spelling, attn_implementation="eager"
    )
    for candidate in (model, build(family, rope_scaling=old_spelling)):
        torch.testing.assert_close(candidate(IDS).logits, expected, rtol=0, atol=1e-5)


@pytest.mark.stacks
def test_yarn_on_request_by_layer_type(tmp_path, caplog):
    model = build("gemma3")
    try:
        expected = build("gemma3", rope_scaling=YARN)(IDS).logits
    except KeyError:  # transformers 5.5 cannot load such a config, so none may be written
        with pytest.raises(RopePatchError, match="could not load it again"):
            rope_patch.apply(model=model, max_seq_length=128, scaling="yarn")
        return
    rope_patch.apply(model=model, max_seq_length=128, scaling="yarn")
    torch.testing.assert_close(model(IDS).logits, expected, rtol=0, atol=1e-5)
    assert "rope_patch:" not in caplog.text
    model.save_pretrained(tmp_path)
    rope_patch.revert()
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(IDS).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("scaling", [LONGROPE, None], ids=["longrope", "none"])
def test_yarn_is_refused_for_phi3_which_could_not_load_it_again(scaling):
    model = build("phi3", rope_scaling=scaling)
    before = read_scaling(model.config)
    with pytest.raises(RopePatchError, match="YaRN"):
        rope_patch.apply(model=model, max_seq_length=128, scaling="yarn")
    assert read_scaling(model.config) == before


@pytest.mark.stacks
def test_dynamic_ntk_by_layer_type_forgets_a_longer_call():
    model = build("gemma3", rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    expected = [copy.deepcopy(model)(IDS[:, :length]).logits for length in (34, 8)]
    model(IDS)
    rope_patch.apply(strict=True)
    torch.testing.assert_close([model(IDS[:, :length]).logits for length in (34, 8)], expected, rtol=0, atol=1e-5)
    assert rope_patch.status().repairs == {"dynamic_ntk": 1}


@pytest.mark.parametrize("family", families("gemma4"))
def test_a_scaling_added_to_a_file_with_settings_by_layer_type(family):
    config = build(family).config
    saved, linear = config.to_dict(), {"rope_type": "linear", "factor": 2.0}
    rope_patch.apply(strict=True)
    found = type(config).from_dict(copy.deepcopy(saved) | {"rope_scaling": linear}).rope_parameters
    assert found == saved["rope_parameters"] | {"full_attention": saved["rope_parameters"]["full_attention"] | linear}
    saved["rope_parameters"]["full_attention"] = None
    with pytest.raises(RopePatchError, match=r"unclear which of .* is to get the scaling"):
        type(config).from_dict(saved | {"rope_scaling": linear})


@pytest.mark.parametrize("off", [None, {"rope_theta": None}], ids=str)
@pytest.mark.parametrize("family", families("olmo_hybrid"))
def test_a_rotation_that_is_turned_off_stays_off(family, off):
    rope_patch.apply(strict=True)
    config = transformers.AutoConfig.for_model(family)
    config.rope_parameters = off
    assert (config.rope_parameters or {}).get("rope_theta") is None
