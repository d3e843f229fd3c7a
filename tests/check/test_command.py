"""`rope-patch check` on unedited scripts."""

import json
import multiprocessing
import sys

import pytest
import transformers

import rope_patch
from rope_patch._cli import main
from tests.check.batches import words
from tests.support import process

START = """
import sys, torch, transformers
from tests.check.batches import packed
from tests.forward.vision.reference import model_of
from tests.forward.vision.training import QUIET

model, batch = model_of("llama").train(), packed(6, 5)
batch["labels"] = batch["input_ids"]
"""
LOOP = """
optimizer = torch.optim.SGD(model.parameters())
for _ in range(int(sys.argv[1])):
    try:
        model(**batch).loss.backward()
        optimizer.step()
    except Exception:
        continue
print("trained")
model.save_pretrained("saved")
"""
TRAINER = """
arguments = transformers.TrainingArguments("saved", **{**QUIET, "max_steps": 9, "save_strategy": "steps"}, save_steps=1)
transformers.Trainer(model, arguments, lambda _: dict(batch), [{"input_ids": [0]}]).train()
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, and makes sure that the script has saved nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(multiprocessing.current_process(), "_config", dict(multiprocessing.current_process()._config))

    def run(source, *options, steps=9):
        (tmp_path / "train.py").write_text(START + source)
        status = main(["check", *options, "train.py", str(steps)])
        assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["train.py"]
        return status, capsys.readouterr().out

    return run


@pytest.mark.parametrize("source", [LOOP, pytest.param(TRAINER, marks=pytest.mark.stacks)], ids=["loop", "trainer"])
def test_the_status_says_whether_the_patched_run_is_right(check, source):
    status, printed = check(source)
    assert status == 0 and "this run is right. Without the plugin it would be WRONG" in printed
    assert "trained" not in printed
    status, printed = check(source, "--skip", "packing")
    assert status == 1 and "this run is WRONG" in printed


def test_json_stands_alone_and_a_short_script_does_not_save(check):
    status, printed = check(LOOP, "--json", steps=1)
    found = json.loads(printed)
    assert (status, found["ok"], found["stock_ok"], found["batches"]) == (0, True, False, 1)


def test_a_script_that_calls_apply_itself_is_still_checked(check):
    assert check("import rope_patch; rope_patch.apply(model, skip=['packing'])" + LOOP)[0] == 1


def test_a_script_that_reverts_and_applies_again_is_checked(check):
    assert check("import rope_patch; rope_patch.revert(); rope_patch.apply()" + LOOP)[0] == 0
    rope_patch.revert()
    assert "__call__" not in vars(transformers.PreTrainedModel)


def test_a_loss_that_calls_the_layers_without_the_head_is_checked(check):
    assert check("model.model(**packed(6, 5))", "--skip", "packing")[0] == 1


@pytest.mark.parametrize("source", ["1 / 0", "model(**batch); sys.exit(3)"])
def test_a_script_that_fails(check, source):
    status, printed = check(source)
    assert status == 1 and "The script FAILED" in printed


def test_a_script_that_trains_nothing(check):
    status, printed = check("with torch.no_grad(): model(**batch)")
    assert status == 2 and "nothing was checked" in words(printed)


@pytest.mark.parametrize("arguments", [[], ["nowhere.py"], ["--skip", "ropes", __file__]])
def test_a_mistake_in_the_command(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])


def test_on_two_ranks(tmp_path):
    done = process.python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
        *("--local-addr=127.0.0.1", "-m", "tests.check.ranks", tmp_path),
        GLOO_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES="",
    )
    assert done.stdout.count("passed") == 2
