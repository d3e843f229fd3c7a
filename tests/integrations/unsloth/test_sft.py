"""Unsloth's SFTTrainer with LoRA, on a YaRN model."""

import pytest
import torch

import rope_patch
from tests.integrations.unsloth.models import DTYPE, YARN, load, save, tiny_processor, tokens, unpatched
from tests.integrations.unsloth.session import ON_GPU, unsloth


@pytest.mark.parametrize(
    "four_bit", [False, pytest.param(True, marks=pytest.mark.skipif(not ON_GPU, reason="needs a GPU"))]
)
def test_first_loss_is_unchanged_and_training_lowers_it(tmp_path, four_bit):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rope_patch.apply(strict=True)
    length, dtype = (40_960, torch.bfloat16) if ON_GPU else (8, DTYPE)
    rope = {**YARN, "original_max_position_embeddings": 32_768} if ON_GPU else YARN
    save(tmp_path, limit=4 * rope["original_max_position_embeddings"], rope=rope, num_key_value_heads=2)
    reference = unpatched(tmp_path, dtype=dtype)
    model = load(tmp_path, length, dtype=dtype, load_in_4bit=four_bit)
    model = unsloth.FastLanguageModel.get_peft_model(model, r=8, use_gradient_checkpointing="unsloth")
    ids = tokens(length)
    settings = SFTConfig(
        output_dir=tmp_path / "out", max_steps=3, per_device_train_batch_size=1, gradient_accumulation_steps=1,
        learning_rate=3e-3, warmup_steps=0, warmup_ratio=0.0, optim="adamw_torch", logging_steps=1, max_length=length,
        bf16=ON_GPU, fp16=False, save_strategy="no", report_to="none", dataset_num_proc=1,
    )  # fmt: skip
    trainer = SFTTrainer(
        model=model, args=settings, processing_class=tiny_processor("qwen3"),
        train_dataset=Dataset.from_dict({"input_ids": ids.tolist()}),
    )  # fmt: skip
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    with torch.no_grad():
        expected = torch.nn.functional.cross_entropy(reference(ids).logits[0, :-1].float(), ids[0, 1:]).item()
    print(f"{length} tokens, 4-bit {four_bit}: losses {losses}, the unpatched first {expected}")
    assert losses[0] == pytest.approx(expected, rel=0.02 if four_bit else 0.002)
    assert losses[-1] < losses[0]
