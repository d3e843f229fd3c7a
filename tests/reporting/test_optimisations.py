"""A run says once what each optimisation did, and the report says the same."""

import datasets
import pytest
import torch
import transformers

import rope_patch
from rope_patch.testing import tiny_model, tiny_processor
from tests.forward.samples import model_for, pack, random_samples, without
from tests.forward.test_token_savings import group, tokens_run
from tests.integrations.trl.test_regrouping import grpo
from tests.integrations.trl.test_token_savings import STEP, sft
from tests.support.models import said_of
from tests.support.stack import DEVICE


def lines(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("rope_patch: ")]


def test_one_line_for_each_optimisation_in_each_run(tmp_path, capsys):
    rope_patch.apply(strict=True)
    for steps in (3, 1):
        grpo(tmp_path, max_steps=steps, pad_to_multiple_of=None).train()
        printed = lines(capsys)
        assert [line.split()[1] for line in printed] == [
            "shared_prefixes",
            "dropped_padding",
            "grouped_completions",
            "merged_micro_batches",
            "shared_prefill",
        ]
    report = rope_patch.status()
    assert printed == [f"rope_patch: {item.name} is {item.detail}" for item in report.optimisations]
    assert "(generation is not counted)" in printed[0] and report.optimisations[0].saved > 0.5
    assert " ".join(printed[0].split()[1:]) in " ".join(str(report).split())
    assert report.to_dict()["optimisations"][0]["on"] is True


def test_a_loop_of_ones_own_is_told_once_and_again_when_something_turns_it_off(capsys):
    model = model_for("llama")
    rope_patch.apply(strict=True, skip=["dropped_padding"])
    for _ in range(2):
        tokens_run(lambda: model(**group()))
    assert lines(capsys)[1:] == ["rope_patch: dropped_padding is off, because it is named in skip=."]
    model.lm_head.register_forward_hook(lambda *_: None)
    for _ in range(2):
        tokens_run(lambda: model(**group()))
    (line,) = lines(capsys)
    assert "the module lm_head has the hook" in line and "Remove the hook" in line


def test_a_trainer_that_saves_nothing_says_so(tmp_path):
    rope_patch.apply(strict=True)
    model = transformers.LlamaForSequenceClassification(tiny_model("llama", num_labels=1, pad_token_id=256).config)
    rows = datasets.Dataset.from_list([{"input_ids": [1] * length, "label": 0.5} for length in (2, 30)] * 2)
    settings = transformers.TrainingArguments(str(tmp_path), **STEP)
    transformers.Trainer(model, settings, train_dataset=rows, processing_class=tiny_processor("llama")).train()
    assert not any(item.on for item in rope_patch.status().optimisations)
    assert str(rope_patch.status()).count("shared_prefixes") == 1 and "off, because" in said_of("shared_prefixes")


def test_a_model_without_its_adapter_is_told_what_is_not_covered_and_why_it_shares_nothing():
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_attention_heads=1, num_hidden_layers=2
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_model("llama").config)
    model = transformers.LlavaForConditionalGeneration(config).to(DEVICE)
    coverage = rope_patch.apply(model, skip=["vision_adapters"]).model
    assert coverage.covered == ("packed samples", "rotary frequencies and long context")
    assert "its images and audio are left to transformers" in coverage.not_covered[0]
    tokens_run(lambda: model(input_ids=torch.arange(20, device=DEVICE).repeat(4, 1), use_cache=False))
    assert said_of("shared_prefixes").startswith("off, because the text model is given embeddings")


def test_trls_tree_attention_draws_no_warning(caplog, monkeypatch):
    """The attention function stands in for TRL's, which needs flash attention 3."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
    from trl.trainer.async_grpo_trainer import TREE_ATTENTION

    model, batch = model_for("llama"), without(pack(random_samples(4, 5)), "attention_mask")
    rope_patch.apply(strict=True)
    for name, warns in ((TREE_ATTENTION, False), ("mine", True)):
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, name, ALL_ATTENTION_FUNCTIONS["sdpa"])
        model.config._attn_implementation_internal = name
        model(**batch)
        assert ("see each other" in caplog.text) == warns


@pytest.mark.parametrize("option", ["packing", "padding_free"])
def test_packed_images_are_not_blamed_on_the_users_position_ids(option, tmp_path, caplog):
    rope_patch.apply(strict=True)
    common = {"model": tiny_model("qwen3_vl"), "processing_class": tiny_processor("qwen3_vl")}
    sft(str(tmp_path), "qwen3_vl", common, **{option: True}).train()
    assert "2-D position_ids" not in caplog.text and "flat_positions" not in rope_patch.status().repairs


def test_a_plugin_that_is_applied_after_a_step_does_not_judge_that_step(tmp_path, capsys):
    class Late(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            rope_patch.apply()

    trainer = grpo(tmp_path, max_steps=2)
    trainer.add_callback(Late())
    trainer.train()
    assert (printed := lines(capsys)) and not any(" off" in line for line in printed)
