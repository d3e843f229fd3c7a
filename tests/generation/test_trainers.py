"""TRL's trainers get the same rollouts and weights with shared prefill and graphs, and the callback logs the gap."""

import datasets
import pytest
import torch
import trl

import rope_patch
from rope_patch._cli import check as check_command
from rope_patch._generation import graph_layers
from rope_patch._generation.logprob_gap import LogProbGap
from rope_patch.testing import tiny_processor
from tests.forward.vision.training import QUIET, Data, sum_of_ids
from tests.generation.rollouts import NEW_TOKENS, build, inputs_of, needs_recent_loop, with_lora

pytestmark = [pytest.mark.stacks, needs_recent_loop, pytest.mark.filterwarnings("ignore")]
PROMPTS = [{"prompt": "abc"}, {"prompt": "defgh"}]


def trainer_for(name, folder, family="llama", callbacks=(), lora=False, **settings):
    model = with_lora(build(family)) if lora else build(family)
    data = Data(family, [[(2, 2)], [(1, 2)]] * 2) if family == "qwen3_vl" else None
    common = {
        "processing_class": data.processor if data else tiny_processor(family),
        "train_dataset": data.dataset() if data else datasets.Dataset.from_list(PROMPTS),
        "callbacks": list(callbacks),
    }
    settings = {
        **QUIET, "max_steps": 2, "optim": "sgd", "learning_rate": 0.01, "per_device_train_batch_size": 4,
        "generation_kwargs": {"suppress_tokens": list(range(256, 263))}, **settings,
    }  # fmt: skip
    if name == "OnlineDPO":
        online_dpo = pytest.importorskip("trl.experimental.online_dpo")
        settings["generation_kwargs"]["use_cache"] = True
        arguments = online_dpo.OnlineDPOConfig(folder, max_new_tokens=NEW_TOKENS, **settings)
        reward = lambda completions, **_: [float(len(text)) for text in completions]  # noqa: E731
        return online_dpo.OnlineDPOTrainer(model, build(family), reward_funcs=reward, args=arguments, **common)
    settings["max_completion_length"] = NEW_TOKENS
    if name == "Distillation":
        del settings["generation_kwargs"]
        common["train_dataset"] = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "abc"}]}] * 4)
        arguments = trl.DistillationConfig(folder, **settings)
        return trl.DistillationTrainer(model, teacher_model=build("qwen3"), args=arguments, **common)
    arguments = getattr(trl, f"{name}Config")(folder, **{"num_generations": 2, "beta": 0.0, **settings})
    return getattr(trl, f"{name}Trainer")(model, reward_funcs=sum_of_ids, args=arguments, **common)


@pytest.mark.parametrize(
    ("name", "family"), [("GRPO", "qwen3_vl"), ("RLOO", "llama"), ("OnlineDPO", "llama"), ("Distillation", "llama")]
)
def test_two_steps_give_the_weights_of_a_run_with_eager_rollouts(name, family, tmp_path, graphs):
    # The position fixes stay on, since unpatched TRL misplaces images in padded rows.
    rope_patch.apply(strict=True, skip=["shared_prefill", "graph_decoding"])
    eager = trainer_for(name, tmp_path, family)
    eager.train()
    rope_patch.revert()
    rope_patch.apply(strict=True)
    trainer = trainer_for(name, tmp_path, family)
    with inputs_of(trainer.model.get_decoder().layers[0].mlp.up_proj) as shapes:
        trainer.train()
    assert graphs["captures"] == 2
    assert shapes[0][0] < next(rows for rows, length in shapes if length == 1)
    assert not torch.equal(trainer.model.lm_head.weight, build(family).lm_head.weight)
    torch.testing.assert_close(trainer.model.state_dict(), eager.model.state_dict(), atol=1e-5, rtol=0)


def logged_gaps(trainer):
    trainer.train()
    return [log.get("rope_patch/logprob_gap") for log in trainer.state.log_history if "loss" in log]


@pytest.mark.parametrize(
    ("name", "family", "settings"),
    [
        ("GRPO", "qwen3_vl", {"temperature": 0.7, "top_k": 5, "gradient_accumulation_steps": 2}),
        ("RLOO", "llama", {"temperature": 1.3, "beta": 0.1, "lora": True}),
    ],
)  # fmt: skip
def test_the_gap_is_rounding_at_any_temperature(name, family, settings, tmp_path, graphs, caplog):
    gaps = logged_gaps(trainer_for(name, tmp_path, family, [rope_patch.RopePatchCallback()], **settings))
    assert len(gaps) == 2 and all(0 < gap < 1e-4 for gap in gaps)
    assert "log-probs differ" not in caplog.text


def test_rollouts_are_not_compared_once_the_weights_have_changed(tmp_path):
    first, second = logged_gaps(
        trainer_for("GRPO", tmp_path, callbacks=[rope_patch.RopePatchCallback()], num_iterations=2)
    )
    assert first < 1e-4 and second is None


def test_a_fault_in_decoding_is_warned_of(tmp_path, graphs, monkeypatch, caplog):
    attend = graph_layers.attend

    def with_wrong_query(original, module, query, *args, **kwargs):
        return attend(original, module, query.roll(1, -1), *args, **kwargs)

    monkeypatch.setattr(graph_layers, "attend", with_wrong_query)
    gaps = logged_gaps(trainer_for("GRPO", tmp_path, callbacks=[rope_patch.RopePatchCallback()], max_steps=1))
    assert gaps[0] > 0.1 and "log-probs differ" in caplog.text


def test_neftune_is_named_as_a_cause_of_the_gap(tmp_path, caplog):
    callbacks = [rope_patch.RopePatchCallback()]
    logged_gaps(trainer_for("GRPO", tmp_path, callbacks=callbacks, max_steps=1, neftune_noise_alpha=5))
    assert "NEFTune's noise is on" in caplog.text


def test_each_turn_of_a_row_with_tool_calls_is_compared(tmp_path):
    gap = LogProbGap(build("llama"), trl.GRPOConfig(tmp_path, **QUIET))
    prompt, call, result, answer, stop, pad = [1, 2], [3, 9], [4], [5, 6, 9], 9, 0
    gap.add_rollouts(torch.tensor([[*prompt, *call, pad]]), None, torch.tensor([[-1.0, -1, -50]]), stop)
    history = torch.tensor([[pad, *prompt, *call, *result, *answer]])
    gap.add_rollouts(history, history[:, :6] != pad, torch.tensor([[-2.0, -2, -2]]), stop)
    row = torch.tensor([[pad, pad, *prompt, *call, *result, *answer, pad]])
    gap.compare(row, row != pad, torch.tensor([[-1.0, -1.5, -30, -2, -2, -3, -40]]))
    assert gap.take_mean() == pytest.approx((0.5 + 1) / 5)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_check_compares_the_rollouts(is_faulty, tmp_path, capsys):
    trainer = trainer_for("GRPO", tmp_path, callbacks=[rope_patch.RopePatchCallback(check=True)], max_steps=1)
    # A stand-in for a fault in decoding.
    trainer.model.model.norm.register_forward_hook(lambda _, x, y: -y if is_faulty and y.shape[1] == 1 else y)
    if is_faulty:
        with pytest.raises(rope_patch.RopePatchError, match=r"WRONG.*\n  The sampled tokens' log-probs differ"):
            trainer.train()
    else:
        trainer.train()
        assert "training pass, which is rounding" in " ".join(capsys.readouterr().out.split())


def test_the_command_compares_the_rollouts(tmp_path, capsys):
    script = tmp_path / "train.py"
    script.write_text(f"import {__name__} as test\ntest.trainer_for('GRPO', {str(tmp_path)!r}).train()")
    rope_patch.apply(strict=True)
    assert check_command.main(str(script), as_json=False) == 0
    assert "training pass, which is rounding" in " ".join(capsys.readouterr().out.split())
