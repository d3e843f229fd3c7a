"""`rope_patch.check` on Unsloth's own layers."""

import pytest
import torch

import rope_patch
from tests.check.batches import words
from tests.check.pages import IN_UNSLOTH
from tests.integrations.unsloth.models import YARN, load, load_vision, positions, save, tokens
from tests.integrations.unsloth.session import ON_GPU, unsloth
from tests.support import catalogue
from tests.support.stack import STACK

# The oldest release has the most faults. The later ones are slow to compile, and run with `-m sweep`.
pytestmark = [] if STACK == "unsloth-2025.8" else [pytest.mark.sweep]

# For each fault: the checkpoint's settings, max_seq_length, and the positions of the batch.
CASES = {
    "unsloth-dropped-scaling": ({"rope": YARN}, 64, (0, 8)),
    "unsloth-dynamic-ntk": ({"rope": {"rope_type": "dynamic", "factor": 4.0}, "limit": 4}, 4, (0, 12)),
    "unsloth-ignored-position-ids": ({}, 64, (0, 40, 5)),
    "unsloth-non-causal-attention": ({}, 64, (0, 8)),
    "unsloth-padding-and-packing": ({}, 64, (0, 4)),
    "unsloth-positions-past-table": ({}, 64, (64, 72)),
    "unsloth-short-rotary-table": ({"limit": 8}, 8, (0, 12)),
    "unsloth-linear-replaces-yarn": ({"rope": YARN}, 128, (0, 8)),
}
HERE = [page for page in catalogue.pages() if STACK in page.stacks and page.folder.name in IN_UNSLOTH]


@pytest.mark.parametrize("page", HERE, ids=lambda page: page.folder.name)
def test_a_fault_is_found(page, tmp_path):
    config, longest, places = CASES[page.folder.name]
    save(tmp_path, **config)

    def check(skip):
        rope_patch.apply(skip=skip)
        model, given = load(tmp_path, longest).train(), positions(*places)
        model.model.max_seq_length = 128  # or Unsloth cuts the input
        if packs := page.folder.name == "unsloth-padding-and-packing":
            given = given.repeat(1, 2)
        batch = {"input_ids": tokens(given.shape[1])}
        if places[0] or places[2:] or packs:
            batch |= {"position_ids": given, "attention_mask": torch.ones_like(given)}
        return rope_patch.check(model, batch)

    result = check(page.patches)
    assert not result.ok, str(result)
    if page.folder.name == "unsloth-positions-past-table":  # On a GPU, that read would end the process.
        assert "stopped before reading past" in words(result), str(result)
    result = check([])
    assert result.ok and not result.stock_ok and page.folder.name in words(result), str(result)


def test_a_clean_batch_passes_with_lora_and_yarn(tmp_path, caplog):
    model = unsloth.FastLanguageModel.get_peft_model(load(save(tmp_path, limit=16), 64), r=8)
    rope_patch.apply(model, max_seq_length=64, scaling="yarn")
    mask = (positions(0, 6) < positions(4, 8, 2).T).long()
    result = rope_patch.check(model.train(), {"input_ids": tokens(6, 2), "attention_mask": mask})
    assert result.ok and result.samples == 2, str(result)
    assert (result.gradient_error is not None) == result.stock.ok, str(result)
    assert all(weight.grad is None for weight in model.parameters())
    assert 'scaling="yarn"' not in caplog.text


@pytest.mark.skipif(unsloth.__version__ < "2026", reason="this release has no vision GRPO")
def test_grpo_is_replayed_and_trains_as_it_does_without_the_check(tmp_path, monkeypatch, capsys):
    from trl import GRPOConfig, GRPOTrainer

    from tests.forward.vision import training

    def train(check):
        model, processor = load_vision(tmp_path)
        model = unsloth.FastVisionModel.get_peft_model(model, r=4, use_gradient_checkpointing=ON_GPU and "unsloth")
        arguments = GRPOConfig(
            tmp_path / "out", max_steps=1, max_completion_length=5, optim="sgd", learning_rate=0.1, warmup_steps=0,
            warmup_ratio=0.0, bf16=ON_GPU, fp16=False, report_to="none", save_strategy="no", loss_type="grpo",
            num_generations=4, per_device_train_batch_size=4, gradient_accumulation_steps=2, unsloth_grpo_mini_batch=2,
        )  # fmt: skip
        data = training.Data("qwen3_vl", [[(4, 4)]] * 2).dataset()
        trainer = GRPOTrainer(model, training.sum_of_ids, arguments, data, processing_class=processor)
        trainer.add_callback(rope_patch.RopePatchCallback(check=check))
        if not ON_GPU:  # Unsloth turns bf16 on by itself.
            monkeypatch.setattr(torch, "set_autocast_enabled", lambda *_: None)
        trainer.train()
        return torch.cat([weight.flatten() for name, weight in model.named_parameters() if "lora_B" in name])

    rope_patch.apply()
    save(tmp_path, "qwen3_vl", limit=4096)
    unchecked = train(check=False)
    assert unchecked.any() and (train(check=True) - unchecked).norm() <= (0.05 if ON_GPU else 1e-6) * unchecked.norm()
    printed = words(capsys.readouterr().out)
    assert "this run is right" in printed and "the trainer's own loss and gradients as they are" in printed, printed
