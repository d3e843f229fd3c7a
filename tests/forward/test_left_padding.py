"""Left padding in the real trainers, and with PEFT's virtual tokens. tests/models/test_padding.py has the sweep."""

import datasets
import peft
import pytest
import torch
import transformers

import rope_patch
from rope_patch.testing import tiny_model, tiny_processor
from tests.integrations.trl import runs
from tests.support.small_models import small_model
from tests.support.stack import DEVICE

IDS = torch.tensor([[0] * 20 + list(range(5, 11)), list(range(12, 38))], device=DEVICE)
MASK = (IDS != 0).long()
SMALL = {
    "vocab_size": 266,
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 16.0, "original_max_position_embeddings": 16}
LAYERS = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 256}
CONFIGS = {
    "gpt2": {},
    "ministral3": {**LAYERS, "rope_parameters": {**YARN, "llama_4_scaling_beta": 0.5}},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_grpo_scores_a_left_padded_row_as_it_does_alone(name, tmp_path):
    config = transformers.AutoConfig.for_model(name, **SMALL, **CONFIGS[name])
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    expected = model(IDS[:1, 20:]).logits[0, -4:-1].log_softmax(-1).gather(1, IDS[0, -3:, None])[:, 0]
    dataset = datasets.Dataset.from_list([{"prompt": "a"}] * 4)
    for skip, is_right in (([], True), (["left_padding"], False)):
        rope_patch.apply(strict=True, skip=skip)
        trainer = runs.trainer_for("GRPO", model, tiny_processor("llama", "left"), dataset, tmp_path)
        found = trainer._get_per_token_logps_and_entropies(model.eval(), IDS, MASK, 3)[0][0]
        assert torch.allclose(found, expected, atol=1e-4) == is_right


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens_before_left_padding_get_a_notice(config, caplog):
    model = peft.get_peft_model(tiny_model("llama"), config(task_type="CAUSAL_LM", num_virtual_tokens=4)).to(DEVICE)
    rope_patch.apply(strict=True)
    model(input_ids=IDS.flip(1), attention_mask=MASK.flip(1))
    assert "virtual tokens" not in caplog.text
    model(input_ids=IDS, attention_mask=MASK)
    assert "virtual tokens" in caplog.text


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        output = model(**inputs)
        return (output.loss, output) if return_outputs else output.loss


@pytest.mark.parametrize("trainer_class", [transformers.Trainer, OwnLoss])
def test_a_classifier_trains_and_evaluates_as_on_its_samples_alone(trainer_class, tmp_path):
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = small_model("gpt2", transformers.AutoModelForSequenceClassification, **no_dropout)
    expected = model(IDS[:1, 20:], labels=MASK[:1, -1]).loss.item()
    rows = [{"input_ids": IDS[0].tolist(), "attention_mask": MASK[0].tolist(), "labels": 1}]
    rope_patch.apply(strict=True)
    arguments = transformers.TrainingArguments(tmp_path, **runs.QUIET, max_steps=1)
    trainer = trainer_class(model, arguments, train_dataset=rows, eval_dataset=rows)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-4)
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-4)
