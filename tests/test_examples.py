"""The scripts of the manual's guides run, and do what the guides say."""

import runpy

import pytest
import torch
from transformers import AutoModelForCausalLM

import rope_patch
from tests.support.models import savings, share_of_real_tokens_shared
from tests.support.process import ROOT, python


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def test_the_custom_loop_crashes_on_an_even_split_and_gets_the_whole_gradient_with_the_helper(capsys):
    assert example("custom_loop")() < 1e-5
    printed = capsys.readouterr().out
    assert "no error" not in printed
    assert "RopePatchError" in printed


def test_vision_grpo_crashes_unpatched_and_learns_patched():
    with pytest.raises(RuntimeError, match="shape mismatch"):
        example("grpo_vision")(["--unpatched"])
    logs = example("grpo_vision")([])
    rewards = [log["reward"] for log in logs]
    assert sum(rewards[-5:]) > 2 * sum(rewards[:5])
    assert max(log["rope_patch/logprob_gap"] for log in logs) < 0.01
    assert share_of_real_tokens_shared() > 0.5 and savings()["shared_prefill"] > 0.5


def test_sft_packs_images_and_passes_its_check(capsys):
    example("sft_packing")([])
    printed = capsys.readouterr().out
    assert "12 samples in 2 packs" in printed and "this run is right" in printed


def test_sft_takes_a_step_for_each_conversation_and_shares_its_history(capsys):
    example("sft_conversations")([])
    assert "3 conversations became 12 rows, and took 3 steps" in capsys.readouterr().out
    assert share_of_real_tokens_shared() > 0.5


def test_the_extended_model_gives_the_same_logits_when_loaded_without_the_plugin(tmp_path):
    model, ids = example("long_context")(["--output", str(tmp_path)]).cpu().eval(), torch.arange(256)[None]
    expected = model(ids).logits
    rope_patch.revert()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.rope_parameters["factor"] == 4
    torch.testing.assert_close(loaded(ids).logits, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_two_ranks_train_although_some_have_no_image():
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    command = ("--rdzv-endpoint=127.0.0.1:0", "-m", "rope_patch", "run", "examples/several_gpus.py")
    done = python(*launcher, *command, CUDA_VISIBLE_DEVICES="")
    assert "2 ranks took 4 steps" in done.stdout and "idle_tower" in done.stderr


@pytest.mark.slow
def test_the_check_command_finds_the_silent_bug():
    printed = python("-m", "rope_patch", "check", "examples/check_a_run.py").stdout
    assert "this run is right" in printed and "patches/packed-samples-see-each-other" in printed
