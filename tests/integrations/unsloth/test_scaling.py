"""Unsloth's fast models rotate as unpatched transformers does, whatever the scaling and however it is spelled."""

import sys

import pytest
import torch

import rope_patch
from tests.integrations.unsloth.models import (
    TOLERANCE,
    YARN,
    edit_config,
    error,
    load,
    logits,
    positions,
    save,
    tokens,
    unpatched,
)
from tests.support import process

LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [4.0] * 16, "factor": 4.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("qwen3", {}),
        ("qwen3", {**YARN, "attention_factor": 1.5, "beta_fast": 2.0}),
        ("qwen2", YARN),
        ("llama", LLAMA3),
        ("mistral", {"rope_type": "linear", "factor": 2.0}),
    ],
    ids=lambda value: value if isinstance(value, str) else value.get("rope_type", "default"),
)
def test_static_scaling(tmp_path, family, rope, request):
    if f"unsloth_compiled_module_{family}" in sys.modules:
        # Unsloth cannot load this family in a process where it has generated its code for a vision model.
        assert "1 passed" in process.python("-m", "pytest", "-q", "-p", "no:cacheprovider", request.node.nodeid).stdout
        return
    if family == "mistral" and not hasattr(unpatched(save(tmp_path, family), family).config, "rope_scaling"):
        pytest.skip("this transformers has no scaling for Mistral")
    rope_patch.apply(strict=True)
    model, ids = load(save(tmp_path, family, rope=rope)), tokens(12)
    assert error(logits(model, ids), logits(unpatched(tmp_path, family), ids)) < TOLERANCE


@pytest.mark.parametrize("rope", [DYNAMIC, LONGROPE], ids=lambda rope: rope["rope_type"])
def test_scaling_that_follows_the_length(tmp_path, rope):
    rope_patch.apply(strict=True)
    trained = {"original_max_position_embeddings": 16} if rope is LONGROPE else {}
    model, ids = load(save(tmp_path, rope={**rope, **trained}, **trained)), tokens(6)
    for stop in (240, 96, 6):  # longest first, so that anything kept from a call shows
        inputs = {"position_ids": positions(0, stop, stop // 6), "attention_mask": torch.ones_like(ids)}
        assert error(logits(model, ids, **inputs), logits(unpatched(tmp_path), ids, **inputs)) < TOLERANCE


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16}, "rope_theta": 100},
        {"rope_scaling": {**YARN, "attn_factor": 0.878}, "rope_theta": 100.0},
        {"rope_parameters": {**YARN, "rope_theta": 100}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}, "rope_scaling": YARN},
        {"rope_scaling": YARN, "rope_theta": 100.0, "max_position_embeddings": 20},
    ],
    ids=["type-and-integers", "extra-key", "rope_parameters", "both-keys", "limit-not-raised"],
)
def test_configs_as_people_save_them(tmp_path, spelling):
    ids = tokens(8)
    expected = logits(unpatched(save(tmp_path, rope=YARN)), ids)
    edit_config(tmp_path, **{"rope_scaling": None, "rope_parameters": None, "rope_theta": None, **spelling})
    rope_patch.apply(strict=True)
    assert error(logits(load(tmp_path, 20), ids), expected) < TOLERANCE


@pytest.mark.parametrize("rope", [LLAMA3, DYNAMIC], ids=lambda rope: rope["rope_type"])
def test_native_scaling_outlives_a_longer_max_seq_length(tmp_path, rope):
    ids = tokens(6)
    inputs = {"position_ids": positions(0, 120, 20), "attention_mask": torch.ones_like(ids)}
    expected = logits(unpatched(save(tmp_path, "llama", rope=rope), "llama"), ids, **inputs)
    model = load(tmp_path, 128)
    rope_patch.apply(strict=True)
    assert error(logits(model, ids, **inputs), expected) < TOLERANCE


def test_an_unscaled_model_gets_the_stretch_that_unsloth_announces(tmp_path, caplog):
    rope_patch.apply(strict=True)
    model, ids = load(save(tmp_path / "plain"), 128), tokens(8)
    linear = unpatched(save(tmp_path / "linear", rope={"rope_type": "linear", "factor": 2.0}))
    assert error(logits(model, ids), logits(linear, ids)) < TOLERANCE
    assert 'scaling="yarn"' in caplog.text


def test_yarn_on_request_replaces_the_stretch_and_is_saved(tmp_path):
    model, ids = load(save(tmp_path / "plain", limit=16), 64), tokens(8)
    rope_patch.apply(model, max_seq_length=64, scaling="yarn")
    actual = logits(model, ids)
    assert error(actual, logits(unpatched(save(tmp_path / "yarn", rope=YARN)), ids)) < TOLERANCE
    rope_patch.revert()
    model.config.save_pretrained(tmp_path / "plain")
    assert error(actual, logits(unpatched(tmp_path / "plain"), ids)) < TOLERANCE


def test_yarn_on_request_is_refused_without_the_table_patch(tmp_path):
    model = load(save(tmp_path))
    with pytest.raises(rope_patch.RopePatchError, match="unsloth_rotary_table"):
        rope_patch.apply(model, max_seq_length=256, scaling="yarn", skip=["unsloth_rotary_table"])


def test_the_loaders_rope_scaling_argument_counts(tmp_path):
    rope_patch.apply(strict=True)
    model, ids = load(save(tmp_path / "plain", limit=16), 64, rope_scaling=dict(YARN)), tokens(8)
    assert error(logits(model, ids), logits(unpatched(save(tmp_path / "yarn", rope=YARN)), ids)) < TOLERANCE
