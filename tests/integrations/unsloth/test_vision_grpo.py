"""FastVisionModel under Unsloth's GRPOTrainer: every log-prob in the loss is that of the sample run alone."""

import inspect

import pytest
import torch
from packaging.version import Version

import rope_patch
from rope_patch._integrations.trl import known_trainers
from rope_patch._reporting import optimisations
from tests.integrations.unsloth.models import load_vision, save, unpatched
from tests.integrations.unsloth.session import DEVICE, ON_GPU, unsloth
from tests.support.models import said_of, trust_observers

from rope_patch.testing._processors import EOS, IMAGE, PAD, VISION_END, VISION_START  # isort: skip

pytestmark = pytest.mark.skipif(unsloth.__version__ < "2026", reason="this release has no vision GRPO")

# Each row's images, in tokens. 16 x 16 of Qwen3-VL's are 512 x 512 pixels.
CASES = {
    "512-pixels": ("qwen3_vl", [[(16, 16)]] * 2, {"gradient_accumulation_steps": 2}),
    "mixed-sizes": ("qwen2_5_vl", [[(2, 3)], [(4, 4)], [(5, 2)], [(3, 3)]], {"gradient_accumulation_steps": 4}),
    "several-or-no-images": (
        "qwen3_vl",
        [[(2, 2), (3, 2)], [], [(2, 4)], []],
        {"num_generations": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_iterations": 2},
    ),
}


def largest_errors(tmp_path, monkeypatch, family, shapes, settings, completion=None):
    """Train for a step, and compare the policy's, the old and the reference log-probs of each row."""
    from trl import GRPOConfig, GRPOTrainer

    from tests.forward.vision import reference, training

    for module in (reference, training):
        monkeypatch.setattr(module, "DEVICE", DEVICE)
    data, alone = training.Data(family, shapes), unpatched(save(tmp_path, family, limit=4096), family)
    model, processor = load_vision(tmp_path)
    model = unsloth.FastVisionModel.get_peft_model(model, r=4, use_gradient_checkpointing=ON_GPU and "unsloth")
    processor.tokenizer.padding_side = "right"
    # Older releases default to a loss under which rows may not change micro-batches.
    settings = {"num_generations": 4, "per_device_train_batch_size": 4, "loss_type": "grpo", **settings}
    arguments = GRPOConfig(
        tmp_path / "out", max_steps=1, max_completion_length=5, beta=0.1, optim="sgd", bf16=ON_GPU, fp16=False,
        report_to="none", save_strategy="no", unsloth_grpo_mini_batch=2, **settings,
    )  # fmt: skip
    trainer = GRPOTrainer(model, training.sum_of_ids, arguments, data.dataset(), processing_class=processor)
    if not ON_GPU:  # Unsloth turns bf16 on by itself
        monkeypatch.setattr(torch, "set_autocast_enabled", lambda *_: None)
    if completion:
        training.complete_with(model, completion)

    batches, scores = [], []
    loss = inspect.unwrap(trainer.compute_loss).__globals__["UnslothEfficientGRPO"]
    monkeypatch.setattr(loss, "apply", lambda *args, apply=loss.apply: scores.append(args[:3]) or apply(*args))
    trust_observers(monkeypatch, __name__)
    prepare = trainer._prepare_inputs
    trainer._prepare_inputs = lambda batch: batches.append(prepare(batch)) or batches[-1]
    before = {name: weight.clone() for name, weight in model.named_parameters() if "lora_B" in name}
    trainer.train()
    # The loss sets some attributes in its first call, and those must not turn regrouping off for later steps.
    assert known_trainers.why_rows_must_stay(trainer) is None

    errors = []
    for batch, passes in zip(batches, scores, strict=True):
        for row, (prompt, shown) in enumerate(zip(batch["prompt_ids"], batch["prompt_mask"].bool(), strict=True)):
            written = batch["completion_ids"][row][batch["completion_mask"][row].bool()]
            expected = data.log_probs_alone(alone, [*prompt[shown].tolist(), *written.tolist()])[-len(written) :]
            used = [log_probs[row, : len(written)] for log_probs in passes if log_probs is not None]
            errors.append(max((log_probs - expected).abs().mean().item() for log_probs in used))
    assert len(errors) == settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"]
    assert all(weight.isfinite().all() for name, weight in model.named_parameters() if name in before)
    print(f"{family}: largest mean error of a row {max(errors)}; repairs {rope_patch.status().repairs}")
    return max(errors)


TOLERANCE = 0.15 if ON_GPU else 1e-3


@pytest.mark.parametrize("case", CASES)
def test_log_probs_are_those_of_each_sample_alone(tmp_path, monkeypatch, case):
    rope_patch.apply(strict=True)
    before = optimisations.tokens.copy()
    assert largest_errors(tmp_path, monkeypatch, *CASES[case]) < TOLERANCE
    assert optimisations.share_saved(before) > 0.3
    assert said_of("grouped_completions").startswith("on, and saved")


def test_a_policy_that_writes_an_image(tmp_path, monkeypatch):
    rope_patch.apply(strict=True)
    settings = {"num_generations": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
    written = [VISION_START, IMAGE, IMAGE, VISION_END, EOS]
    assert largest_errors(tmp_path, monkeypatch, "qwen3_vl", [[(2, 2)]], settings, lambda *_: written) < TOLERANCE


def test_a_prompt_and_its_image_are_run_once_for_completions_of_all_lengths(tmp_path, monkeypatch):
    def write(prompt, row):
        return [*range(10 * row, 11 * row + 1), EOS, *[PAD] * (3 - row)]

    rope_patch.apply(strict=True)
    before, settings = optimisations.tokens.copy(), {"gradient_accumulation_steps": 1}
    assert largest_errors(tmp_path, monkeypatch, "qwen3_vl", [[(4, 4)]], settings, write) < TOLERANCE
    # Unsloth scores two rows at a time here, so half is the most.
    assert optimisations.share_saved(before) > 0.4


@pytest.mark.skipif(Version(unsloth.__version__) < Version("2026.10"), reason="its transformers is older than 5.17")
@pytest.mark.parametrize("four_bit", [False, True][: 1 + ON_GPU])
def test_rollouts_share_their_prefill_and_replay_a_graph(tmp_path, monkeypatch, four_bit):
    from rope_patch._generation import cuda_graph
    from tests.forward.vision import reference
    from tests.generation import graph_stand_in, rollouts

    monkeypatch.setattr(reference, "DEVICE", DEVICE)
    if not ON_GPU:
        graph_stand_in.install(monkeypatch)
    captures, capture = [], cuda_graph.capture
    monkeypatch.setattr(cuda_graph, "capture", lambda *args: captures.append(capture(*args)) or captures[-1])
    rope_patch.apply(strict=True)
    model, _ = load_vision(save(tmp_path, "qwen3_vl", limit=4096, intermediate_size=128), load_in_4bit=four_bit)
    batch = rollouts.batch_for(model)
    model = unsloth.FastVisionModel.get_peft_model(model, r=4, use_gradient_checkpointing=False)

    def log_probs():
        seen = []

        def force(ids, scores):
            seen.append(scores.log_softmax(-1))
            return torch.full_like(scores, -torch.inf).index_fill_(1, ids.new_tensor([ids.shape[1]]), 0)

        model.generate(**batch, max_new_tokens=16, do_sample=False, logits_processor=[force])
        return torch.stack(seen)

    found = log_probs()
    on = [optimisation.name for optimisation in optimisations.summary() if optimisation.on]
    assert len(captures) == 1 and on == ["shared_prefill", "graph_decoding"], rollouts.report()
    rope_patch.apply(strict=True, skip=["shared_prefill", "graph_decoding"])
    assert (found - log_probs()).abs().mean() < (0.05 if ON_GPU else 1e-4)
