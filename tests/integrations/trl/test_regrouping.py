"""GRPO's rows change micro-batches only where that is safe and pays, and a run can be interrupted or resumed."""

import contextlib
import functools
import inspect
import sys
import textwrap

import datasets
import pytest
import torch
import transformers
import trl

import rope_patch
from rope_patch._integrations.trl import known_trainers
from rope_patch._models.code_origin import inspect_class
from rope_patch._reporting import optimisations
from rope_patch.testing import tiny_image, tiny_model, tiny_processor
from rope_patch.testing._processors import EOS
from tests.forward.vision.training import sum_of_ids
from tests.integrations.trl.test_token_savings import OLD_TRL, STEP, say
from tests.support.models import said_of
from tests.support.stack import families, let_old_trl_import

let_old_trl_import()

pytestmark = pytest.mark.stacks
SORTS_BY_LENGTH = "argsort" in inspect.getsource(trl.GRPOTrainer._prepare_inputs)
# A fused head gives zeros at the padding with or without the plugin, so no subclass can read anything there.
PADDING = "on" if known_trainers.has_a_fused_head(trl.GRPOTrainer) else "off"


def grpo(folder, trainer=None, family="llama", question="what is the question? " * 2, ends=4.0, config=(), **options):
    """`ends` is the bias of the token that ends a completion."""
    settings = {
        **STEP, "max_steps": 1, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 5,
        "generation_kwargs": {"sequence_bias": [[[EOS], ends]], "suppress_tokens": list(range(259, 263))}, **options,
    }  # fmt: skip
    rows = datasets.Dataset.from_list([{"prompt": say("user", f"{index} {question}")} for index in range(12)])
    model = tiny_model(family, initializer_range=0.02, text_only=True, **dict(config))
    return (trainer or trl.GRPOTrainer)(
        model,
        sum_of_ids,
        trl.GRPOConfig(str(folder), **settings),
        train_dataset=rows,
        processing_class=tiny_processor("llama"),
    )


def assert_same_update(build, run=lambda trainer: trainer.train()):
    """Compare with the unpatched run, and return the patched trainer."""
    updates, logs = [], []
    for patched in (False, True):
        rope_patch.apply(strict=True) if patched else rope_patch.revert()
        transformers.set_seed(0)
        trainer = build()
        before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
        run(trainer)
        updates.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - before)
        logs.append({key: value for key, value in trainer.state.log_history[-2].items() if "time" not in key})
    assert updates[0].norm() > 0 and (updates[1] - updates[0]).norm() < 1e-3 * updates[0].norm()
    assert logs[1] == pytest.approx(logs[0], rel=1e-3, abs=1e-4, nan_ok=True)
    return trainer


def is_regrouped():
    return said_of("grouped_completions").startswith("on, and saved")


def test_a_subclass_that_centres_each_micro_batch(tmp_path):
    class Centred(trl.GRPOTrainer):
        def _prepare_inputs(self, batch):
            inputs = super()._prepare_inputs(batch)
            return {**inputs, "advantages": inputs["advantages"] - inputs["advantages"].mean()}

    assert_same_update(lambda: grpo(tmp_path, Centred))
    assert "off, because the trainer runs" in said_of("grouped_completions")
    assert "Centred._prepare_inputs" in said_of("grouped_completions")


def test_a_loss_that_reads_the_padding_still_shares_its_prompts(tmp_path):
    class Unmasked(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            ids, mask = (
                torch.cat([inputs[f"prompt_{key}"], inputs[f"completion_{key}"]], 1) for key in ("ids", "mask")
            )
            scores = self._get_per_token_logps_and_entropies(model, ids, mask, inputs["completion_ids"].shape[1])
            return scores[0].mean()

    assert_same_update(lambda: grpo(tmp_path, Unmasked))
    assert said_of("shared_prefixes").startswith("on, and saved") and said_of("dropped_padding").startswith(PADDING)


def test_a_subclass_that_only_scores_its_rollouts_otherwise_is_regrouped(tmp_path):
    class Doubled(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return {**batch, "advantages": 2 * batch["advantages"]}

        def log(self, logs, *args, **kwargs):
            super().log({**logs, "mine": 1.0}, *args, **kwargs)

    assert_same_update(lambda: grpo(tmp_path, Doubled))
    assert is_regrouped()


@pytest.mark.parametrize(("module", "name"), [("gmpo", "GMPOTrainer"), ("gspo_token", "GRPOTrainer")])
def test_trls_own_subclasses_with_another_loss_keep_their_micro_batches(module, name, tmp_path, monkeypatch):
    experimental = pytest.importorskip(f"trl.experimental.{module}")
    monkeypatch.setattr(trl, "GRPOConfig", getattr(experimental, "GMPOConfig", trl.GRPOConfig))
    monkeypatch.setattr(rope_patch, "apply", functools.partial(rope_patch.apply, merge_budget=4))
    assert_same_update(lambda: grpo(tmp_path, getattr(experimental, name), gradient_accumulation_steps=4))
    assert f"off, because the trainer runs {name}._compute_loss" in said_of("merged_micro_batches")


def test_a_subclass_that_reads_the_old_scores_of_the_padding(tmp_path):
    class Shaped(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return {**batch, "advantages": batch["advantages"] + batch["old_per_token_logps"].mean(1)}

    assert_same_update(lambda: grpo(tmp_path, Shaped, num_iterations=2))
    assert said_of("dropped_padding").startswith(PADDING)


def test_gradients_that_are_clipped_for_each_micro_batch(tmp_path):
    def build():
        trainer = grpo(tmp_path)
        trainer.model.lm_head.weight.register_hook(lambda gradient: gradient.sign() / 99)
        return trainer

    assert_same_update(build)
    assert "a gradient hook" in said_of("grouped_completions")


def test_each_attribute_that_is_missing_turns_it_off(tmp_path):
    rope_patch.apply(strict=True)
    trainer = grpo(tmp_path)
    read = inspect_class(type(trainer), ("compute_loss", "_compute_loss"))[1]
    names = [*known_trainers.REQUIRED, *read.intersection(known_trainers.SAFE_VALUES)]
    assert known_trainers.why_rows_must_stay(trainer) is None and {"loss_type", "top_entropy_quantile"} < set(names)
    for name in names:
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(trainer, name)
            assert f"no attribute {name}" in known_trainers.why_rows_must_stay(trainer)


def test_a_release_that_renames_a_setting(tmp_path, monkeypatch):
    """TRL's own loss, compiled again in its own module with the quantile under another name."""
    source, scope = textwrap.dedent(inspect.getsource(trl.GRPOTrainer._compute_loss)), {}
    exec(source.replace("top_entropy_quantile", "kept_quantile"), vars(sys.modules[trl.GRPOTrainer.__module__]), scope)
    monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", scope["_compute_loss"])

    def build():
        trainer = grpo(tmp_path)
        trainer.kept_quantile = 0.5
        return trainer

    assert_same_update(build)
    assert "loss reads kept_quantile" in said_of("grouped_completions")


def test_ligers_loss_under_the_name_that_this_release_reads(tmp_path):
    rope_patch.apply(strict=True)
    trainer, source = grpo(tmp_path), inspect.getsource(trl.GRPOTrainer.compute_loss)
    flags = [name for name in ("use_liger_loss", "use_liger_kernel") if f"self.{name}" in source]
    vars(trainer).update(dict.fromkeys(flags, True))
    assert (known_trainers.why_rows_must_stay(trainer) is None) == (not flags)


def test_training_again_after_an_interrupt(tmp_path, monkeypatch):
    def interrupt_and_train(trainer):
        backward, calls = torch.Tensor.backward, []

        def fail_on_the_first(*args, **kwargs):
            calls.append(backward(*args, **kwargs))
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(torch.Tensor, "backward", fail_on_the_first)
            trainer.train()
        assert calls
        trainer._metrics["train"].clear()
        trainer.train()

    assert_same_update(lambda: grpo(tmp_path, gradient_accumulation_steps=3, max_steps=2), interrupt_and_train)
    assert is_regrouped()


def test_a_resume_in_the_middle_of_a_generation_batch(tmp_path):
    options = {"steps_per_generation": 2, "gradient_accumulation_steps": 3, "save_strategy": "steps", "save_steps": 1}
    grpo(tmp_path, **options).train()
    resume = str(tmp_path / "checkpoint-1")
    assert_same_update(lambda: grpo(tmp_path / "again", **options, max_steps=2), lambda trainer: trainer.train(resume))
    assert is_regrouped()


def test_micro_batches_that_are_scored_again(tmp_path):
    class Rescoring(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            with torch.no_grad():
                for inputs in self.trainer._buffered_inputs:
                    self.trainer.compute_loss(self.trainer.model, inputs)

    def build():
        callback = Rescoring()
        callback.trainer = grpo(tmp_path)
        callback.trainer.add_callback(callback)
        return callback.trainer

    assert_same_update(build)
    assert is_regrouped()


@pytest.mark.skipif(not SORTS_BY_LENGTH, reason="this release does not sort its micro-batches by length")
@pytest.mark.parametrize("family", families("qwen3_5"))
def test_linear_attention_keeps_trls_sort_by_length(family, tmp_path):
    options = {"ends": 2.0, "max_completion_length": 100, "gradient_accumulation_steps": 4, "pad_to_multiple_of": None}
    assert_same_update(lambda: grpo(tmp_path, family=family, question="", **options))
    assert said_of("grouped_completions") == "on, but no batch so far had enough to save."


def test_nothing_is_regrouped_for_a_model_that_shares_nothing(tmp_path):
    def build():
        trainer = grpo(tmp_path)
        trainer.model.model.norm.register_forward_hook(lambda *_: None)
        return trainer

    before = optimisations.tokens.copy()
    assert_same_update(build)
    assert not optimisations.share_saved(before) and "builds on shared_prefixes" in said_of("grouped_completions")


def test_frequencies_that_follow_the_length_keep_trls_micro_batches(tmp_path):
    dynamic = {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}
    rope_patch.apply(strict=True)
    grpo(tmp_path, config=dynamic).train()
    assert "may not share their prompt" in said_of("grouped_completions")


def dpo(folder, family="llama", trainer=None, **options):
    pictures = lambda index: {"images": [tiny_image(family, 2, 2, index // 3)]} if family != "llama" else {}  # noqa: E731
    answers = lambda index: {"chosen": say("assistant", "a cat" * index), "rejected": say("assistant", "no")}  # noqa: E731
    rows = [{"prompt": say("user", "what is it? " * 3), **answers(index), **pictures(index)} for index in range(1, 5)]
    data, config = datasets.Dataset.from_list(rows), trl.DPOConfig(str(folder), **STEP, per_device_train_batch_size=4)
    return (trainer or trl.DPOTrainer)(
        tiny_model(family), tiny_model(family, initializer_range=0.1), config, train_dataset=data, eval_dataset=data,
        processing_class=tiny_processor(family), **options,
    )  # fmt: skip


def test_compute_metrics_gets_the_logits_of_the_padding(tmp_path):
    seen = []
    for patch in (rope_patch.revert, rope_patch.apply):
        patch()
        dpo(tmp_path, compute_metrics=lambda output: seen.append(torch.as_tensor(output.predictions)) or {}).evaluate()
    torch.testing.assert_close(*seen, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(OLD_TRL, reason="this release's DPO takes no Qwen images")
def test_a_hook_on_the_tower_sees_every_image(tmp_path):
    class Penalised(trl.DPOTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            seen = []
            with model.model.visual.merger.register_forward_hook(lambda _, __, output: seen.append(output)):
                return super().compute_loss(model, inputs, *args, **kwargs) + seen[0].square().sum(1).mean() / 100

    assert_same_update(lambda: dpo(tmp_path, "qwen3_vl", Penalised))
    assert "model.visual.merger has the hook" in said_of("shared_prefixes")
    assert said_of("dropped_padding").startswith("on, and saved")
