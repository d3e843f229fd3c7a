"""Turning the plugin on and off."""

import importlib
import inspect
import random
import sys

import numpy as np
import pytest
import torch

import rope_patch
from rope_patch import RopePatchError
from rope_patch._models import FAMILIES
from rope_patch.testing import tiny_model
from tests.support import process
from tests.support.kernels import count_launches
from tests.support.models import entry, padded_batch
from tests.support.stack import DEVICE, has_family, let_old_trl_import


def import_every_target():
    let_old_trl_import()
    for module in ("trl.trainer.grpo_trainer", "trl.trainer.sft_trainer"):
        importlib.import_module(module)
    for family in FAMILIES.values():
        if has_family(family.name):
            importlib.import_module(family.module)


def snapshot():
    """Every attribute of every loaded module, and of the classes in it, in the libraries that we patch."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(("transformers.", "trl.", "torch.nn.modules")) and type(module) is type(sys):
            for key, value in list(vars(module).items()):
                found[name, key] = value
                if isinstance(value, type):
                    found.update({(name, key, inner): item for inner, item in vars(value).items()})
    return found


def launches_of(model, family):
    with count_launches() as launches, torch.no_grad():
        model(**padded_batch(family))
    return launches


@pytest.mark.stacks
def test_every_patch_installs_on_this_stack_and_revert_leaves_no_trace():
    import_every_target()
    rope_patch.apply(strict=True)
    rope_patch.revert()
    before = snapshot()
    report = rope_patch.apply(strict=True)
    assert {patch.state for patch in report.entries if patch.target in FAMILIES} <= {"active", "not needed"}
    assert any(before.get(key) is not value for key, value in snapshot().items())
    rope_patch.apply(skip=["rope"])
    rope_patch.revert()
    after = snapshot()
    assert [key for key in before.keys() | after.keys() if before.get(key) is not after.get(key)] == []
    assert not rope_patch.status().applied


def test_before_the_imports():
    process.script("""
        import sys, rope_patch
        state = lambda target: {e.target: e.state for e in rope_patch.status().entries if e.name == "rope"}[target]
        rope_patch.apply()
        assert not {"transformers", "trl", "unsloth", "peft"} & set(sys.modules)
        assert state("llama") == "waiting"
        from transformers import LlamaForCausalLM
        assert (state("llama"), state("qwen3")) == ("active", "waiting")
        rope_patch.revert()
        from transformers.models.qwen3 import modeling_qwen3
        assert not hasattr(modeling_qwen3.apply_rotary_pos_emb, "_rope_patch_site")
        rope_patch.apply()
        from transformers import MistralForCausalLM
        assert state("qwen3") == state("mistral") == "active"
    """)


def test_a_built_model_follows_apply_and_revert(triton_backend):
    model = tiny_model("qwen3").to(DEVICE)
    first = rope_patch.apply(model)
    assert rope_patch.apply() == first
    assert launches_of(model, "qwen3") == {"norm_rope": 2}
    built_while_patched = tiny_model("qwen3").to(DEVICE)
    rope_patch.revert()
    assert not launches_of(model, "qwen3") and not launches_of(built_while_patched, "qwen3")


def test_random_state_is_left_alone():
    def state():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    import_every_target()
    before = state()
    rope_patch.apply()
    assert state() == before


def test_patches_install_whatever_modes_are_on():
    import_every_target()
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        torch.set_default_dtype(torch.bfloat16)
        try:
            report = rope_patch.apply()
        finally:
            torch.set_default_dtype(torch.float32)
    assert [patch for patch in report.entries if patch.state == "skipped"] == []


def test_skip_and_families_hold_until_revert(triton_backend):
    qwen3, llama = tiny_model("qwen3").to(DEVICE), tiny_model("llama").to(DEVICE)
    rope_patch.apply()
    rope_patch.apply(families=["qwen3"], skip="qk_norm_rope", strict=True)
    rope_patch.apply(qwen3)
    assert launches_of(qwen3, "qwen3") == {"rope": 2}
    assert not launches_of(llama, "llama")
    assert entry("rope", "llama").state == entry("qk_norm_rope", "qwen3").state == "skipped"
    assert "qk_norm_rope (named in skip=)" in " ".join(str(rope_patch.status()).split())
    rope_patch.revert()
    rope_patch.apply()
    assert launches_of(llama, "llama") == {"rope": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"families": ["qwen9"]}, "Unknown family 'qwen9'. Known: .*llama.*qwen3_vl"),
        ({"skip": ["ropes"]}, "Unknown patch 'ropes'. Known: .*qk_norm_rope"),
        ({"model": "Qwen/Qwen3-8B"}, "loaded torch.nn.Module, not str"),
    ],
)
def test_bad_arguments_change_nothing(options, message):
    with pytest.raises(RopePatchError, match=message) as raised:
        rope_patch.apply(**options)
    assert isinstance(raised.value, ValueError)
    assert not rope_patch.status().applied


def test_signatures_survive():
    """Trainer and generate decide what to pass by looking at them."""
    model = tiny_model("qwen3_vl")
    signatures = lambda: [inspect.signature(module.forward) for module in model.modules()]  # noqa: E731
    before = signatures()
    rope_patch.apply()
    assert signatures() == before


def test_a_family_of_ones_own(triton_backend):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.GraniteConfig(vocab_size=300, num_hidden_layers=1, initializer_range=0.3, **sizes)
    model, batch = transformers.GraniteModel(config).to(DEVICE), padded_batch("llama", "right")
    unpatched = model(**batch).last_hidden_state
    rope_patch.apply(strict=True)
    try:
        rope_patch.register_family("granite", like="llama", prefix="Granite")
        with count_launches() as launches:
            torch.testing.assert_close(model(**batch).last_hidden_state, unpatched, atol=1e-4, rtol=1e-4)
        assert launches == {"rope": 1}
    finally:
        del FAMILIES["granite"]
    with pytest.raises(RopePatchError, match="'llama' is already registered"):
        rope_patch.register_family("llama", like="qwen3", prefix="Llama")


def test_the_report_does_not_call_a_family_absent_because_unsloth_is():
    tiny_model("llama")
    # A long line is wrapped, and goes on with this indent.
    lines = rope_patch.apply().details().replace("\n" + " " * 16, " ").splitlines()
    absent = [line for line in lines if "not installed" in line or "waiting" in line]
    assert "unsloth" in " ".join(absent) and "llama" not in " ".join(absent)


def test_an_unknown_tiny_model_lists_the_families():
    with pytest.raises(rope_patch.RopePatchError, match=r"Unknown family 'qwen0'\. Known: .*llama, mistral, qwen2"):
        tiny_model("qwen0")


@pytest.mark.parametrize(
    ("package", "version", "said"),
    [("transformers", "4.51.3", 1), ("trl", "0.19.0", 1), ("torch", "2.9.1+cu128", 1), ("torch", "2.11.0a0+git", 0)],
)
def test_a_release_older_than_any_tested_is_named_once(package, version, said, monkeypatch, caplog):
    importlib.import_module("trl.trainer.sft_trainer")
    monkeypatch.setattr(sys.modules[package], "__version__", version)
    rope_patch.apply()
    rope_patch.apply()
    assert caplog.text.count(f"{package} {version} is older than") == said
