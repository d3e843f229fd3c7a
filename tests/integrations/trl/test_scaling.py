"""After `scaling="yarn"`, the reference model, vLLM and a reloaded adapter have the policy's positions.

vLLM needs a GPU, so `LLM` and the server's client are stand-ins here, with the fields of its releases 0.10 to 0.36.
tests/integrations/peers/test_vllm.py gives the overrides to vLLM's own functions.
"""

import contextlib
import importlib
import json
import math
import os
import re
import shlex
import sys
from types import ModuleType, SimpleNamespace

import datasets
import peft
import pytest
import torch
import transformers
import trl

import rope_patch
from rope_patch._integrations.trl import vllm as vllm_patch
from rope_patch.testing import tiny_model, tiny_processor
from tests.integrations.trl import runs
from tests.support.stack import DEVICE

ROW = {"prompt": "Once upon a time there was", "chosen": " a king", "rejected": " nobody"}
COLUMNS = {"DPO": ROW, "KTO": {"prompt": ROW["prompt"], "completion": " a king", "label": True}}
IDS = torch.arange(40, device=DEVICE)[None]


@pytest.fixture
def load(tmp_path):
    tiny_model("qwen3", max_position_embeddings=64).save_pretrained(tmp_path / "base")
    return lambda **options: transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options).to(DEVICE)


def scaled(model):
    rope_patch.apply(model, max_seq_length=256, scaling="yarn", strict=True)
    return model


def trainer_for(name, model, folder, dataset=None, arguments=None, **options):
    dataset = dataset or datasets.Dataset.from_list([COLUMNS.get(name, {"prompt": ROW["prompt"]})] * 4)
    options = {"beta": 0.1, "generation_kwargs": None, **options} if name in ("GRPO", "RLOO") else options
    return runs.trainer_for(name, model, tiny_processor("qwen3", "left"), dataset, folder, arguments, **options)


@pytest.mark.stacks
@pytest.mark.parametrize("name", ["GRPO", "RLOO", "DPO", "KTO"])
def test_the_reference_model_agrees_with_the_policy_before_any_update(name, load, tmp_path):
    trainer = trainer_for(name, scaled(load()), tmp_path)
    torch.testing.assert_close(trainer.ref_model(IDS).logits, trainer.model(IDS).logits)
    assert not torch.allclose(load()(IDS).logits, trainer.model(IDS).logits, atol=0.01)
    trainer.train()
    key, value = {"DPO": ("loss", math.log(2)), "KTO": ("loss", 0.5)}.get(name, ("kl", 0))
    assert trainer.state.log_history[0][key] == pytest.approx(value, abs=1e-4)


def test_a_scaling_that_is_set_after_the_trainer_was_built_reaches_a_reference_that_was_passed_in(load, tmp_path):
    trainer = trainer_for("DPO", load(), tmp_path, arguments={"ref_model": load()})
    scaled(trainer.model)
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-5)


def test_precomputed_log_probs_are_not_taken_from_a_run_without_the_scaling(load, tmp_path):
    datasets.Dataset.from_list([ROW] * 2).save_to_disk(tmp_path / "data")
    for prepare in (lambda model: model, scaled):
        dataset, reference = datasets.load_from_disk(tmp_path / "data"), {"ref_model": load()}
        trainer = trainer_for("DPO", prepare(load()), tmp_path, dataset, reference, precompute_ref_log_probs=True)
        assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-5)


def test_a_reference_from_another_checkpoint_is_left_as_it_is(load, tmp_path, caplog):
    other = tiny_model("qwen3", seed=1).to(DEVICE)
    before = other(IDS).logits
    trainer_for("DPO", scaled(load()), tmp_path, arguments={"ref_model": other})
    torch.testing.assert_close(other(IDS).logits, before, atol=1e-4, rtol=0)
    assert "would not give a KL of 0" in caplog.text


@pytest.mark.stacks
def test_an_adapter_loads_rightly_in_both_of_the_ways_that_the_notice_gives(load, tmp_path, caplog):
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    rope_patch.apply(strict=True)
    peft.get_peft_model(load(), lora).save_pretrained(tmp_path / "plain")
    assert "adapter" not in caplog.text
    model = scaled(peft.get_peft_model(load(), lora))
    model.save_pretrained(tmp_path / "adapter")
    model.config.save_pretrained(tmp_path / "config")
    assert 'rope_patch.apply(model, max_seq_length=256, scaling="yarn")' in caplog.text
    expected = model(IDS).logits
    torch.testing.assert_close(
        scaled(peft.PeftModel.from_pretrained(load(), tmp_path / "adapter"))(IDS).logits, expected
    )
    rope_patch.revert()
    base = load(config=transformers.AutoConfig.from_pretrained(tmp_path / "config"))
    found = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(IDS).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.fixture
def vllm(monkeypatch):
    """Puts the stand-ins where the real TRL looks for them. `server` is what /server_info shows; None is a 404."""

    class LLM:
        def __init__(self, model, hf_overrides=None, **_):
            config = transformers.AutoConfig.from_pretrained(model)
            overrides = hf_overrides or {}
            config = config.get_text_config()
            config.update(overrides.get("text_config", overrides))
            self.llm_engine = SimpleNamespace(model_config=SimpleNamespace(hf_text_config=config))
            state.config = config

    def client(**_):
        info = {"vllm_config": {"model_config": state.server}, "version": state.version}
        response = SimpleNamespace(status_code=200 if state.server else 404, json=lambda: info)
        session = SimpleNamespace(get=lambda *_, **__: response)
        return SimpleNamespace(session=session, base_url="", init_communicator=lambda **_: None)

    state, module = SimpleNamespace(server=None, version="0.36.0"), ModuleType("vllm.entrypoints.llm")
    module.LLM = LLM
    monkeypatch.setitem(sys.modules, module.__name__, module)
    old = trl.__version__.startswith("0.")
    user = importlib.import_module("trl.trainer.grpo_trainer" if old else "trl.generation.vllm_generation")
    for name, value in {"LLM": LLM, "VLLMClient": client, "is_vllm_available": lambda **_: True}.items():
        monkeypatch.setattr(user, name, value, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    # TRL sets these for vLLM.
    monkeypatch.setattr("os.environ", dict(os.environ))
    return state


def with_vllm(model, folder, mode):
    return trainer_for(
        "GRPO", model, folder, beta=0.0, use_vllm=True, vllm_mode=mode, vllm_importance_sampling_correction=False
    )


@pytest.mark.stacks
def test_a_colocated_engine_starts_with_the_policys_scaling(vllm, load, tmp_path):
    trainer = with_vllm(scaled(load()), tmp_path, "colocate")
    assert vllm.config.max_position_embeddings == 256
    torch.testing.assert_close(load(config=vllm.config)(IDS).logits, trainer.model(IDS).logits)


def test_an_engine_that_was_started_before_the_scaling_is_refused(vllm, load, tmp_path):
    trainer = with_vllm(load(), tmp_path, "colocate")
    scaled(trainer.model)
    with pytest.raises(rope_patch.RopePatchError, match="vLLM was started without the policy's scaling"):
        trainer.train()


@pytest.mark.parametrize(
    ("family", "release", "pruning", "is_right"),
    [
        ("qwen3_vl", "0.36.0", None, True),
        ("qwen3_vl", "0.35.0", None, False),
        ("qwen3_vl", "0.36.0", 0.5, False),
        ("qwen2_5_vl", "0.36.0", None, False),
    ],
)
def test_yarn_on_m_rope_is_refused_where_vllm_has_other_frequencies(family, release, pruning, is_right, vllm, tmp_path):
    model = scaled(tiny_model(family, max_position_embeddings=64))
    overrides = {"text_config": {"rope_parameters": dict(model.config.text_config.rope_parameters)}}
    vllm.version = release
    vllm.server = {"hf_overrides": overrides, "multimodal_config": {"video_pruning_rate": pruning}}
    refusal = pytest.raises(rope_patch.RopePatchError, match=r"M-RoPE models differently.*use_vllm=False")
    with contextlib.nullcontext() if is_right else refusal:
        assert with_vllm(model, tmp_path, "server").use_vllm


def test_a_composite_config_needs_the_flag_in_its_text_config(vllm, tmp_path):
    model = scaled(tiny_model("qwen3_vl", max_position_embeddings=64))
    vllm.server = {"hf_overrides": {"rope_parameters": dict(model.config.text_config.rope_parameters)}}
    with pytest.raises(rope_patch.RopePatchError, match=r"""--hf-overrides '{"text_config": {"rope_parameters"""):
        with_vllm(model, tmp_path, "server")


def test_any_trainers_engine_starts_with_the_scaling(vllm, load, tmp_path, monkeypatch):
    monkeypatch.setattr("trl.trainer.distillation_trainer.is_vllm_available", lambda **_: True)
    args = trl.DistillationConfig(tmp_path, **runs.QUIET, use_vllm=True, vllm_mode="colocate")
    dataset = datasets.Dataset.from_list([{"prompt": ROW["prompt"]}] * 8)
    trl.DistillationTrainer(scaled(load()), load(), args, dataset, processing_class=tiny_processor("qwen3", "left"))
    assert vllm.config.rope_parameters["rope_type"] == "yarn"


def test_an_asynchronous_trainer_is_given_the_flag(load, caplog):
    # A stand-in for AsyncGRPOTrainer, which cannot be built without a server.
    vllm_patch.check(SimpleNamespace(model=scaled(load()), vllm_client=SimpleNamespace()))
    assert "cannot see whether" in caplog.text and "--hf-overrides" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_continuous_batching_is_said_to_round_float32_weights(dtype, load, tmp_path, caplog, monkeypatch):
    rope_patch.apply(strict=True)
    options = {"beta": 0.0, "bf16": True, "use_transformers_continuous_batching": True}
    trainer = trainer_for("GRPO", load(dtype=dtype), tmp_path, **options)
    monkeypatch.setattr(trainer, "_inner_training_loop", lambda *_, **__: None)
    trainer.train()
    assert ("rounds the trained float32 weights" in caplog.text) == (dtype == torch.float32)


@pytest.mark.stacks
def test_a_server_is_refused_until_it_has_the_flag(vllm, load, tmp_path, caplog):
    model = scaled(load())
    vllm.server = {"model": str(tmp_path / "base"), "hf_overrides": {}}
    with pytest.raises(rope_patch.RopePatchError, match="server runs without") as refusal:
        with_vllm(model, tmp_path, "server")
    flag = re.search("--hf-overrides '.*'", str(refusal.value))[0]
    vllm.server["hf_overrides"] = overrides = json.loads(shlex.split(flag)[1])
    with_vllm(model, tmp_path, "server")
    assert "vLLM" not in caplog.text
    overrides["rope_parameters"]["factor"] = 2.0
    with pytest.raises(rope_patch.RopePatchError, match="server runs without"):
        with_vllm(model, tmp_path, "server")
    vllm.server = None
    with_vllm(model, tmp_path, "server")
    assert flag in caplog.text


def test_a_checkpoint_that_has_the_scaling_needs_nothing(vllm, load, tmp_path, caplog):
    scaled(load()).save_pretrained(tmp_path / "base")
    vllm.server = {"model": str(tmp_path / "base"), "hf_overrides": {}}
    for mode in ("server", "colocate"):
        with_vllm(load(), tmp_path, mode)
    assert "vLLM" not in caplog.text
