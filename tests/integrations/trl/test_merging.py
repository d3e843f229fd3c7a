"""The micro-batches of a GRPO or RLOO step share passes through the model, and the run stays the unpatched one."""

import random

import pytest
import torch
import transformers

import rope_patch
from tests.forward import kernels
from tests.integrations.trl import test_token_savings
from tests.integrations.trl.test_regrouping import assert_same_update, grpo
from tests.integrations.trl.test_token_savings import OLD_TRL, assert_the_same_run
from tests.support.models import inputs_of, said_of, savings


def share_merged():
    return savings()["merged_micro_batches"]


@pytest.fixture
def budget(monkeypatch):
    """Gives every later `apply` of a test this budget."""
    apply = rope_patch.apply
    return lambda value: monkeypatch.setattr(
        rope_patch, "apply", lambda **options: apply(**options, merge_budget=value)
    )


@pytest.mark.stacks
@pytest.mark.parametrize("seed", range(8))
def test_random_settings(seed, tmp_path, budget):
    draw = random.Random(seed)
    losses = ["grpo", "dr_grpo", "dapo"] + ([] if OLD_TRL else ["cispo", "sapo", "luspo", "vespo"])
    options = {
        "loss_type": losses[seed % len(losses)], "per_device_train_batch_size": draw.choice([1, 2, 4]),
        "gradient_accumulation_steps": draw.choice([3, 4, 6]), "steps_per_generation": draw.choice([4, 8]),
        "num_iterations": draw.choice([1, 2]), "importance_sampling_level": draw.choice(["token", "sequence"]),
        "mask_truncated_completions": draw.random() < 0.3, "pad_to_multiple_of": None, "max_steps": 2,
    }  # fmt: skip
    options = {name: value for name, value in options.items() if not (OLD_TRL and name == "pad_to_multiple_of")}
    budget(draw.choice([2, 3, 99]))
    assert assert_same_update(lambda: grpo(tmp_path, **options)).state.global_step == 2
    assert share_merged() > 0.2


@pytest.mark.parametrize(
    ("kind", "family", "options"),
    [
        pytest.param("grpo", "qwen3_vl", {"lora": True}, marks=pytest.mark.stacks),
        ("grpo", "qwen3_5", {}),
        pytest.param("rloo", "qwen2_5_vl", {}, marks=pytest.mark.stacks),
    ],
)
def test_images_and_a_reference_model(kind, family, options, tmp_path, budget, monkeypatch):
    monkeypatch.setitem(test_token_savings.STEP, "gradient_accumulation_steps", 4)
    budget(2)
    assert assert_the_same_run(tmp_path, kind, family, **options) and share_merged() >= 0.25


def passes(trainer):
    """The number of tokens in each pass that trains, and in each that scores rollouts."""
    with inputs_of(trainer.model.model.layers[0].mlp.down_proj) as shapes:
        trainer.train()
    return [rows * length for rows, length, _ in shapes if length > 1]


@pytest.mark.skipif(OLD_TRL, reason="this release holds all logits, which leaves no room to merge")
def test_by_default_no_pass_is_larger_than_the_largest_unpatched_one(tmp_path, monkeypatch):
    kernels.watch_varlen(monkeypatch)
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "num_generations": 8}
    options.update(gradient_checkpointing=False, pad_to_multiple_of=None, num_iterations=2)
    counts = []
    for settings in (None, {}, {"merge_budget": 0}):
        rope_patch.revert() if settings is None else rope_patch.apply(strict=True, **settings)
        transformers.set_seed(0)
        counts.append(passes(grpo(tmp_path, **options))[1:])  # The first is the prefill of `generate`.
    unpatched, merged, off = counts
    # The old policy's passes come first, and are merged too.
    assert len(unpatched) == len(off) == 8 + 8 and len(merged) <= 2 + 2 and max(merged) <= max(unpatched)
    assert said_of("merged_micro_batches") == "off, because merge_budget is 0."


def test_without_the_varlen_kernel_the_rows_count_in_full(tmp_path):
    rope_patch.apply(strict=True, skip=["varlen_packing"])
    grpo(tmp_path, gradient_accumulation_steps=4).train()
    assert share_merged() == 0


def test_a_resume_gives_the_run_that_was_not_stopped(tmp_path, budget):
    budget(99)
    options = {"gradient_accumulation_steps": 3, "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    rope_patch.apply(strict=True)
    (whole := grpo(tmp_path, **options)).train()
    (resumed := grpo(tmp_path / "again", **options)).train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    assert share_merged() == pytest.approx(2 / 3)


@pytest.mark.parametrize("wrong", [-1, "2", float("nan")])
def test_a_budget_that_is_no_number_from_zero_up_is_refused(wrong):
    with pytest.raises(rope_patch.RopePatchError, match="merge_budget must be a number"):
        rope_patch.apply(merge_budget=wrong)
