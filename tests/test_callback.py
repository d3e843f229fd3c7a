"""What the callback adds to a real trainer's logs."""

import pytest
import torch
import transformers

import rope_patch
from rope_patch.testing import tiny_model


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def logged_savings(folder):
    rows = []
    for length in (16, 8, 16, 16, 16, 4):
        mask = (torch.arange(16) < length).long()
        rows.append({"input_ids": 7 * mask, "attention_mask": mask, "labels": torch.where(mask == 1, 7, -100)})
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, max_steps=3, logging_steps=1, save_strategy="no", report_to=[]
    )
    trainer = InOrder(tiny_model("llama"), arguments, train_dataset=rows, callbacks=[rope_patch.RopePatchCallback()])
    trainer.train()
    return [log.get("rope_patch/tokens_saved") for log in trainer.state.log_history]


def test_each_log_has_the_share_of_tokens_saved_since_the_last(tmp_path):
    # The last log is the run's summary.
    assert logged_savings(tmp_path) == [pytest.approx(8 / 32), 0, pytest.approx(12 / 32), None]


def test_no_share_is_logged_where_saving_is_off(tmp_path):
    rope_patch.apply(skip=["shared_prefixes", "dropped_padding"])
    assert logged_savings(tmp_path) == [None] * 4
