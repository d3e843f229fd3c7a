"""`check=True` catches an optimisation that changes a trainer's own result, when the allowlist is forced to pass it."""

import inspect
import random
import sys
import textwrap
from collections import Counter

import pytest
import torch
import transformers
import trl

import rope_patch
from rope_patch._forward import support
from rope_patch._integrations.trl import known_trainers, savings
from tests.check.batches import words
from tests.integrations.trl.test_regrouping import dpo, grpo
from tests.integrations.trl.test_token_savings import OLD_TRL
from tests.support.models import said_of

AGREES = "The optimisations leave the trainer's own loss and gradients as they are"
needs_dpo_with_images = pytest.mark.skipif(OLD_TRL, reason="this release's DPO takes no Qwen images")


def train_with_check(trainer):
    trainer.add_callback(rope_patch.RopePatchCallback(check=True))
    transformers.set_seed(0)
    trainer.train()


def assert_caught(trainer, difference=""):
    before = [weight.detach().clone() for weight in trainer.model.parameters()]
    with pytest.raises(rope_patch.RopePatchError, match="this run is WRONG") as verdict:
        train_with_check(trainer)
    assert "The optimisations change the result of" in words(verdict.value) and difference in words(verdict.value)
    assert all(map(torch.equal, trainer.model.parameters(), before))


@pytest.fixture
def forced_regrouping(monkeypatch):
    monkeypatch.setattr(known_trainers, "why_rows_must_stay", lambda trainer: None)


class Centred(trl.GRPOTrainer):
    def _prepare_inputs(self, batch):
        inputs = super()._prepare_inputs(batch)
        inputs["advantages"] -= inputs["advantages"].mean()
        return inputs


@pytest.mark.stacks
def test_a_subclass_that_centres_each_micro_batch(tmp_path, forced_regrouping):
    assert_caught(grpo(tmp_path, Centred))


def test_the_same_subclass_passes_where_the_allowlist_decides(tmp_path, capsys):
    train_with_check(grpo(tmp_path, Centred))
    assert AGREES in words(capsys.readouterr().out)


def test_a_release_that_renames_a_setting(tmp_path, monkeypatch, forced_regrouping):
    """TRL's own loss, compiled again with the entropy quantile under another name."""
    source, scope = textwrap.dedent(inspect.getsource(trl.GRPOTrainer._compute_loss)), {}
    exec(source.replace("top_entropy_quantile", "kept_quantile"), vars(sys.modules[trl.GRPOTrainer.__module__]), scope)
    monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", scope["_compute_loss"])
    trainer = grpo(tmp_path)
    trainer.kept_quantile = 0.3
    # Or all tokens would have nearly the same entropy, and rounding would choose among them.
    trainer.model.lm_head.weight.data *= 10
    assert_caught(trainer)


def test_a_loss_that_is_normalised_within_each_micro_batch(tmp_path, forced_regrouping):
    assert_caught(grpo(tmp_path, loss_type="bnpo"))


def test_merging_alone_is_caught(tmp_path, forced_regrouping):
    class Averaged(trl.GRPOTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, inputs, **kwargs) / len(inputs["advantages"])

    rope_patch.apply(merge_budget=8)
    assert_caught(grpo(tmp_path, Averaged))
    assert said_of("merged_micro_batches").startswith("on, and saved 50%")


def test_the_verdict_waits_for_a_pass_that_holds_many_micro_batches(tmp_path, capsys):
    rope_patch.apply(merge_budget=8)
    train_with_check(grpo(tmp_path, gradient_accumulation_steps=4))
    assert said_of("merged_micro_batches").startswith("on, and saved 75%")
    printed = words(capsys.readouterr().out)
    assert "this run is right" in printed and AGREES in printed


@pytest.mark.skipif(OLD_TRL, reason="this release's DPO passes no per-token logits to compute_metrics")
@pytest.mark.parametrize("is_forced", [False, True])
def test_compute_metrics_that_would_get_zeros_at_the_padding(is_forced, tmp_path, monkeypatch, capsys):
    trainer, request = dpo(tmp_path, compute_metrics=lambda output: 1 / 0), savings._requesting
    if is_forced:
        monkeypatch.setattr(
            savings, "_requesting", lambda *given: request(*given[:3], given[3] | {"return_outputs": 0})
        )
        assert_caught(trainer, "the predictions for compute_metrics are off by")
    else:
        train_with_check(trainer)
        assert AGREES in words(capsys.readouterr().out)


class Penalised(trl.DPOTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        seen = []
        with model.model.visual.merger.register_forward_hook(lambda _, __, output: seen.append(output)):
            return super().compute_loss(model, inputs, *args, **kwargs) + seen[0].square().sum() / 100


@needs_dpo_with_images
def test_a_penalty_that_the_trainer_takes_from_a_hook_on_the_tower(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "unknown_code", lambda *models, **options: None)
    assert_caught(dpo(tmp_path, "qwen3_vl", Penalised), "the loss is")


@needs_dpo_with_images
def test_a_hook_that_the_loss_adds_gets_none_of_the_checks_calls(tmp_path, caplog):
    unchecked, checked = dpo(tmp_path, "qwen3_vl", Penalised), dpo(tmp_path, "qwen3_vl", Penalised)
    rope_patch.apply()
    transformers.set_seed(0)
    unchecked.train()
    train_with_check(checked)
    assert all(map(torch.equal, checked.model.parameters(), unchecked.model.parameters()))
    assert "was added for this call" in caplog.text and AGREES in caplog.text


def test_a_loss_with_side_effects_trains_as_it_does_without_the_check(tmp_path):
    class Noisy(trl.GRPOTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            self.calls += 1
            self.seen["rows"] += len(inputs["advantages"])
            self.log({"draw": random.random()})
            return super().compute_loss(model, inputs, **kwargs) * torch.rand(())

    runs = []
    for check in (False, True):
        trainer = grpo(tmp_path, Noisy, max_steps=2)
        trainer.calls, trainer.seen = 0, Counter()
        trainer.add_callback(rope_patch.RopePatchCallback(check=check))
        trainer.train()
        logs = [{key: log[key] for key in log if "time" not in key} for log in trainer.state.log_history[:-1]]
        runs.append((trainer.calls, trainer.seen, repr(logs), trainer.model.lm_head.weight.tolist()))
    assert runs[0] == runs[1]


def test_a_trainer_that_would_generate_again_is_not_replayed(tmp_path, capsys):
    class Unbuffered(trl.GRPOTrainer):
        def _prepare_inputs(self, batch):
            self._buffered_inputs = [self._generate_and_score_completions(batch)]
            return self._buffered_inputs[0]

    train_with_check(grpo(tmp_path, Unbuffered))
    assert "was not compared: This trainer would have to generate new rollouts" in words(capsys.readouterr().out)


def test_gradients_that_are_all_zero_are_not_said_to_agree(tmp_path, capsys):
    trainer = grpo(tmp_path, beta=0.0)
    trainer.reward_funcs[0] = lambda completions, **_: [1.0] * len(completions)
    train_with_check(trainer)
    assert "was not compared: All the gradients are zero" in words(capsys.readouterr().out)
