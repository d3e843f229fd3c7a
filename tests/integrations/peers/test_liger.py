"""The real Liger kernels, applied before or after the plugin."""

import pytest
import torch
import triton
from transformers.models.llama import modeling_llama
from transformers.models.qwen3 import modeling_qwen3

import rope_patch
from rope_patch.testing import tiny_model, tiny_processor
from tests.forward import samples
from tests.support.kernels import count_launches
from tests.support.models import assert_same, entry, logits_and_gradients, padded_batch
from tests.support.stack import DEVICE

liger = pytest.importorskip("liger_kernel.transformers")
ROPE_AND_NORM = {"fused_linear_cross_entropy": False, "swiglu": False}


@pytest.fixture(autouse=True)
def undo_liger(triton_backend, monkeypatch):
    """Liger has no undo of its own."""
    if DEVICE == "cpu":
        # A stand-in for CUDA's libdevice, which the interpreter lacks.
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: triton.language.rsqrt(x))
    saved = {module: dict(vars(module)) for module in (modeling_llama, modeling_qwen3)}
    forward = modeling_qwen3.Qwen3ForCausalLM.forward
    yield
    rope_patch.revert()
    for module, names in saved.items():
        vars(module).update(names)
    modeling_qwen3.Qwen3ForCausalLM.forward = forward


@pytest.mark.parametrize("norms", ["classes", "instances"])
@pytest.mark.parametrize("order", ["liger first", "liger last"])
def test_qwen3_is_rotated_once_and_stays_fused(order, norms):
    model, batch = tiny_model("qwen3").to(DEVICE), padded_batch("qwen3")
    unpatched = logits_and_gradients(model, batch)
    if order == "liger last":
        rope_patch.apply(strict=True)
    liger.apply_liger_kernel_to_qwen3(**ROPE_AND_NORM, model=model if norms == "instances" else None)
    if order == "liger first":
        rope_patch.apply(strict=True)
    if norms == "classes":
        model = tiny_model("qwen3").to(DEVICE)
        assert type(model.model.layers[0].self_attn.q_norm) is liger.LigerRMSNorm

    with count_launches() as launches:
        assert_same(logits_and_gradients(model, batch), unpatched)
    assert launches == {"norm_rope": 2, "norm_rope_backward": 2}
    assert entry("qk_norm_rope", "qwen3").state == "active"
    rope_patch.revert()
    assert modeling_qwen3.apply_rotary_pos_emb is liger.liger_rotary_pos_emb


def test_the_report_names_the_owner_and_a_second_apply_takes_the_function_back():
    model, batch = tiny_model("llama").to(DEVICE), padded_batch("llama", "right")
    unpatched = logits_and_gradients(model, batch)
    rope_patch.apply(strict=True)
    liger.apply_liger_kernel_to_llama(**ROPE_AND_NORM)
    assert entry("rope", "llama").state == "replaced"
    assert "apply_rotary_pos_emb by liger_kernel" in entry("rope", "llama").detail
    with count_launches() as launches:
        assert_same(logits_and_gradients(model, batch), unpatched)
        assert not launches
        rope_patch.apply(strict=True)
        assert_same(logits_and_gradients(model, batch), unpatched)
    assert launches == {"rope": 4}


def test_each_token_once_through_ligers_layers():
    from tests.forward.test_token_savings import group, tokens_run

    model, batch = tiny_model("qwen3", num_hidden_layers=1).to(DEVICE), group()
    unpatched = samples.together(model, batch)
    # The interpreter cannot run its SwiGLU.
    liger.apply_liger_kernel_to_qwen3(model=model, fused_linear_cross_entropy=False, swiglu=DEVICE == "cuda")
    rope_patch.apply(strict=True)
    found, run = tokens_run(lambda: samples.together(model, batch))
    samples.assert_same(found, unpatched)
    assert run == 6 + 3 + 5 + 1


@pytest.mark.parametrize("packed", [False, True])
def test_use_liger_kernel_in_sft(packed, tmp_path):
    import datasets
    import trl

    def trained(**options):
        settings = {"max_steps": 1, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 1.0}
        trainer = trl.SFTTrainer(
            tiny_model("qwen3", num_hidden_layers=1),
            trl.SFTConfig(tmp_path, **settings, **options, bf16=False, use_cpu=DEVICE == "cpu", report_to=[]),
            train_dataset=datasets.Dataset.from_dict({"text": ["abc", "defgh"]}),
            processing_class=tiny_processor("qwen3"),
        )
        trainer.train()
        return trainer.model.state_dict()

    unpatched = trained()
    rope_patch.apply(strict=True)
    with count_launches() as launches:
        found = trained(use_liger_kernel=True, liger_kernel_config=ROPE_AND_NORM, padding_free=packed, max_length=None)
    torch.testing.assert_close(found, unpatched, atol=1e-4, rtol=1e-3)
    assert launches["norm_rope_backward"] == 1


@pytest.mark.parametrize("is_forced", [False, True])
def test_check_catches_regrouping_under_ligers_grpo_loss(is_forced, tmp_path, monkeypatch, capsys):
    """Liger normalises its loss within each micro-batch. TRL called it in this way up to release 1.10."""
    import trl
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    from rope_patch._integrations.trl import known_trainers
    from tests.check.test_trainer_step import assert_caught, grpo, train_with_check

    class WithLiger(trl.GRPOTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            ids, mask = (
                torch.cat([inputs[f"prompt_{key}"], inputs[f"completion_{key}"]], 1) for key in ("ids", "mask")
            )
            states = model.model(ids, mask, use_cache=False)[0][:, inputs["prompt_ids"].shape[1] - 1 : -1]
            loss = LigerFusedLinearGRPOLoss(beta=0.0, compiled=False, use_ref_model=False, loss_type="dapo")
            scored = (inputs[key] for key in ("completion_ids", "completion_mask", "advantages"))
            return loss(states, model.lm_head.weight, *scored)[0]

    monkeypatch.setenv("ROPE_PATCH_BACKEND", "auto")
    if is_forced:
        monkeypatch.setattr(known_trainers, "why_rows_must_stay", lambda trainer: None)
        assert_caught(grpo(tmp_path, WithLiger))
    else:
        train_with_check(grpo(tmp_path, WithLiger))
        assert "this run is right" in capsys.readouterr().out
