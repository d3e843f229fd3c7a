"""What the callback adds to a real trainer's logs."""

import pytest
import torch
import transformers

import rope_patch
from rope_patch.testing import tiny_model


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def logged_savings(folder, **options):
    rows = []
    for length in (16, 8, 16, 16, 16, 4):
        mask = (torch.arange(16) < length).long()
        rows.append({"input_ids": 7 * mask, "attention_mask": mask, "labels": torch.where(mask == 1, 7, -100)})
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, max_steps=3, save_strategy="no", report_to=[],
        **{"logging_steps": 1, **options},
    )  # fmt: skip
    data = {"train_dataset": rows, "eval_dataset": {"short": rows[-2:], "all": rows}}
    trainer = InOrder(tiny_model("llama"), arguments, **data, callbacks=[rope_patch.RopePatchCallback()])
    trainer.train()
    return [log.get("rope_patch/tokens_saved") for log in trainer.state.log_history]


def test_each_log_has_the_share_of_tokens_saved_since_the_last(tmp_path):
    # The last log is the run's summary.
    assert logged_savings(tmp_path) == [pytest.approx(8 / 32), 0, pytest.approx(12 / 32), None]


def test_evaluation_does_not_count_in_the_training_logs(tmp_path, monkeypatch):
    """A plain `Trainer` saves nothing in evaluation, so this one is asked to, as TRL's trainers are."""

    def prediction_step(self, model, inputs, *args, **kwargs):
        with rope_patch.each_token_once(), torch.no_grad():
            return model(**inputs).loss, None, None

    monkeypatch.setattr(InOrder, "prediction_step", prediction_step)
    logged = logged_savings(tmp_path, logging_steps=3, eval_strategy="steps", eval_steps=1)
    assert [share for share in logged if share is not None] == [pytest.approx(20 / 96)]


def test_no_share_is_logged_where_saving_is_off(tmp_path):
    rope_patch.apply(skip=["shared_prefixes", "dropped_padding"])
    assert logged_savings(tmp_path) == [None] * 4
