"""`RopePatchCallback(check=True)` in the real trainers."""

import datasets
import pytest
import torch
import transformers
import trl
from transformers import default_data_collator

import rope_patch
from rope_patch.testing import tiny_processor
from rope_patch.testing._processors import IMAGE
from tests.check.batches import packed, words
from tests.check.test_trainer_step import AGREES
from tests.forward.vision.reference import model_of
from tests.forward.vision.training import QUIET
from tests.integrations.trl import test_token_savings as runs
from tests.integrations.trl.runs import Rows, vision_trainer


@pytest.mark.parametrize(
    ("kind", "family", "lora"),
    [
        ("grpo", "qwen3_vl", True),
        ("rloo", "llama", False),
        ("dpo", "qwen3", False),
        ("sft", "qwen3_vl", False),
        ("plain", "llama", False),
    ],
)
def test_a_run_is_checked_as_it_is_and_equals_one_without_the_check(kind, family, lora, tmp_path, monkeypatch, capsys):
    build = runs.TRAINERS[kind]

    def train(check):
        def with_callback(*arguments):
            trainer = build(*arguments)
            trainer.add_callback(rope_patch.RopePatchCallback(check=check))
            return trainer

        monkeypatch.setitem(runs.TRAINERS, kind, with_callback)
        return runs.train(tmp_path, kind, family, [], lora=lora)

    (moved, logs, saved), checked = train(False), train(True)
    assert torch.equal(checked[0], moved) and checked[1:] == (logs, saved)
    printed = words(capsys.readouterr().out)
    assert printed.count("rope_patch.check: this run is right") == 1
    assert "each token computed once" in printed and AGREES in printed


def test_grpo_whose_rows_get_their_videos_from_a_hook(tmp_path, capsys):
    rope_patch.apply(strict=True)
    options = {"callbacks": [rope_patch.RopePatchCallback(check=True)]}
    vision_trainer("GRPO", Rows("qwen3_vl", "lists"), tmp_path, arguments=options).train()
    printed = words(capsys.readouterr().out)
    assert "this run is right" in printed and "batches: 3" in printed and AGREES in printed


def packing_trainer(folder, model):
    def collate(_):
        return {**packed(6, 5), "labels": packed(6, 5)["input_ids"]}

    arguments = transformers.TrainingArguments(folder, **{**QUIET, "max_steps": 1, "dataloader_num_workers": 0})
    callbacks = [rope_patch.RopePatchCallback(check=True)]
    return transformers.Trainer(model, arguments, collate, [{"input_ids": [0]}], callbacks=callbacks)


@pytest.mark.stacks
def test_a_wrong_run_is_stopped_before_its_first_update(tmp_path):
    rope_patch.apply(skip=["packing"])
    model, call = model_of("llama"), transformers.PreTrainedModel.__call__
    with pytest.raises(rope_patch.RopePatchError, match=r"(?s)this run is WRONG.*1 of 2 samples are off.*packing"):
        packing_trainer(tmp_path, model).train()
    assert all(map(torch.equal, model.parameters(), model_of("llama").parameters()))
    assert transformers.PreTrainedModel.__call__ is call


def test_a_run_of_one_batch_gets_its_verdict(tmp_path, capsys):
    packing_trainer(tmp_path, model_of("llama")).train()
    assert "this run is right. Without the plugin it would be WRONG" in capsys.readouterr().out


def test_a_check_that_fails_says_why_and_lets_training_go_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("rope_patch._check.samples.take_apart", lambda *_: 1 / 0)
    assert packing_trainer(tmp_path, model_of("llama")).train().global_step == 1
    assert "The check itself failed with ZeroDivisionError" in caplog.text


def test_distillation_is_checked(tmp_path, capsys):
    args = trl.DistillationConfig(
        tmp_path, **{**QUIET, "max_steps": 1}, per_device_train_batch_size=2, max_completion_length=3
    )
    dataset = datasets.Dataset.from_list([{"prompt": "a"}, {"prompt": "a longer one"}])
    options = {
        "processing_class": tiny_processor("qwen3", "left"),
        "callbacks": [rope_patch.RopePatchCallback(check=True)],
    }
    trl.DistillationTrainer(model_of("qwen3"), model_of("llama"), args, dataset, **options).train()
    printed = words(capsys.readouterr().out)
    assert "this run is right" in printed and AGREES in printed


@pytest.mark.parametrize(
    ("collator", "advice"),
    [
        (None, "The trainer's own collator left it out"),
        (lambda rows: default_data_collator(rows), "Have your collator"),
    ],
)
def test_lost_pixels_lead_the_verdict_with_advice_that_fits_the_collator(collator, advice, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, **{**QUIET, "max_steps": 1})
    rows, callback = [{"input_ids": [5, IMAGE, 6], "labels": [5, -100, 6]}], rope_patch.RopePatchCallback(check=True)
    rope_patch.apply(skip=["multimodal_positions", "missing_media"])
    with pytest.raises(rope_patch.RopePatchError) as verdict:
        transformers.Trainer(model_of("qwen3_vl"), arguments, collator, rows, callbacks=[callback]).train()
    assert str(verdict.value).splitlines()[1].startswith("  Row 0 has image placeholders")
    assert advice in words(verdict.value) and "wrong samples" not in words(verdict.value)
