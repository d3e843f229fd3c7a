"""Videos in Unsloth's GRPOTrainer: they are scored with their frames, or refused."""

import inspect

import pytest
import torch

import rope_patch
from tests.integrations.unsloth.models import load_vision, save, unpatched
from tests.integrations.unsloth.session import DEVICE, ON_GPU, unsloth

pytestmark = pytest.mark.skipif(unsloth.__version__ < "2026", reason="this release has no vision GRPO")

FAMILY = "qwen3_vl"
TAKES_VIDEOS = unsloth.__version__.startswith("2026.10")


@pytest.fixture
def build(tmp_path, monkeypatch):
    def rows_and_trainer(layout):
        from datasets import Dataset
        from trl import GRPOConfig, GRPOTrainer

        from tests.forward.vision import reference, training
        from tests.integrations.trl import runs

        for module in (reference, runs):
            monkeypatch.setattr(module, "DEVICE", DEVICE)
        if not ON_GPU:  # Unsloth turns bf16 on by itself
            monkeypatch.setattr(torch, "set_autocast_enabled", lambda *_: None)
        rows = runs.Rows(FAMILY, layout, [([], [(2, 1)]), ([], [(1, 3)])])
        processor.video_processor.do_sample_frames = rows.processor.video_processor.do_sample_frames = False
        lines = [rows.row(index, "prompt") for index in range(2)]
        for index, line in enumerate(lines if layout == "messages" else ()):
            part = line["prompt"][0]["content"][0]
            paths = [str(tmp_path / f"{index}-{frame}.png") for frame in range(len(part["video"]))]
            for frame, path in zip(part["video"], paths, strict=True):
                frame.save(path)
            part["video"] = paths
        settings = GRPOConfig(
            tmp_path / "out", max_steps=1, max_completion_length=3, num_generations=2, per_device_train_batch_size=2,
            gradient_accumulation_steps=2, beta=0.0, optim="sgd", bf16=ON_GPU, fp16=False, report_to="none",
            save_strategy="no",
        )  # fmt: skip
        return rows, GRPOTrainer(
            model, training.sum_of_ids, settings, Dataset.from_list(lines), processing_class=processor
        )

    rope_patch.apply(strict=True)
    model, processor = load_vision(save(tmp_path, FAMILY, limit=4096))
    model = unsloth.FastVisionModel.get_peft_model(model, r=4, use_gradient_checkpointing=False)
    return rows_and_trainer


def test_a_video_column_is_refused(build):
    with pytest.raises(rope_patch.RopePatchError, match="would score these samples without their videos"):
        _, trainer = build("single")
        assert TAKES_VIDEOS, "an older release refuses as the trainer is built"
        trainer.train()


@pytest.mark.skipif(not TAKES_VIDEOS, reason="this release takes no videos")
def test_a_video_in_the_messages_is_scored_as_it_is_alone(build, tmp_path, monkeypatch):
    (rows, trainer), alone = build("messages"), unpatched(tmp_path, FAMILY)
    batches, scores = [], []
    loss = inspect.unwrap(trainer.compute_loss).__globals__["UnslothEfficientGRPO"]
    monkeypatch.setattr(loss, "apply", lambda *args, apply=loss.apply: scores.append(args[0]) or apply(*args))
    prepare = trainer._prepare_inputs
    trainer._prepare_inputs = lambda batch: batches.append(prepare(batch)) or batches[-1]
    trainer.train()
    assert len(batches) == 2
    for batch, log_probs in zip(batches, scores, strict=True):
        for row, (prompt, shown) in enumerate(zip(batch["prompt_ids"], batch["prompt_mask"].bool(), strict=True)):
            written = batch["completion_ids"][row][batch["completion_mask"][row].bool()]
            logits = rows.logits_alone(alone, [*prompt[shown].tolist(), *written.tolist()])[-len(written) - 1 : -1]
            expected = logits.log_softmax(-1).gather(1, written[:, None])[:, 0]
            torch.testing.assert_close(log_probs[row, : len(written)], expected, atol=0.3 if ON_GPU else 1e-3, rtol=0)
