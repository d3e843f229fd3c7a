import json
import sys
import textwrap

import pytest

from rope_patch._cli import main
from rope_patch.testing import tiny_model, tiny_processor
from tests.support import process


def write(folder, source):
    (folder / "train.py").write_text(textwrap.dedent(source))
    return folder / "train.py"


def test_a_catalogue_script_passes_under_run():
    done = process.python("-m", "rope_patch", "run", "patches/packed-samples-see-each-other/repro.py")
    assert "packed samples x2" in done.stderr


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]], ids=["script", "module"])
def test_it_runs_as_under_python_and_its_workers_are_patched_too(target, tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 3")
    write(
        tmp_path,
        """
        import multiprocessing, sys
        import neighbour, rope_patch

        def skipped():
            return {entry.name for entry in rope_patch.status().entries if entry.state == "skipped"}

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(sys.argv[1:], skipped(), pool.apply(skipped))
            sys.exit(neighbour.VALUE)
        """,
    )
    command = ["-m", "rope_patch", "run", "--skip", "rope", *target, "--strict", "--", "-h"]
    done = process.python(*command, cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (3, "['--strict', '--', '-h'] {'rope'} {'rope'}\n"), done.stderr


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0", 2),
        ("accelerate.commands.launch --num_processes=1", 1),
    ],
    ids=["torchrun", "accelerate"],
)
def test_under_a_launcher(launcher, ranks, tmp_path):
    script = write(tmp_path, "import sys, rope_patch; print(f'{rope_patch.status().applied} {sys.argv[1:]};')")
    done = process.python("-m", *launcher.split(), "-m", "rope_patch", "run", script, "--steps", "3")
    assert done.stdout.count("True ['--steps', '3'];") == ranks
    assert done.stderr.count("rope_patch, back end") == 1


def trl_sft(folder):
    """What stands in place of `trl sft --config sft.yaml`, with a tiny model and a local dataset."""
    for part in (tiny_model("llama"), tiny_processor("llama")):
        part.save_pretrained(folder / "model")
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("\n".join(json.dumps({"text": "words " * n}) for n in range(1, 17, 2)))
    settings = {
        "model_name_or_path": "model", "dataset_name": "data", "output_dir": "output", "max_steps": 1,
        "per_device_train_batch_size": 4, "use_cpu": True, "bf16": False, "report_to": "none",
    }  # fmt: skip
    (folder / "sft.yaml").write_text("\n".join(f"{name}: {value}" for name, value in settings.items()))
    return ["-m", "trl.scripts.sft", "--config", "sft.yaml"]


@pytest.mark.parametrize(
    "launcher",
    [
        "",
        "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 "
        "--local-addr=127.0.0.1",
        "-m accelerate.commands.launch --num_processes=1",
    ],
    ids=["python", "torchrun", "accelerate"],
)
def test_trls_own_script_trains_with_the_plugin(launcher, tmp_path):
    command = [*launcher.split(), "-m", "rope_patch", "run", *trl_sft(tmp_path)]
    done = process.python(*command, cwd=tmp_path, **offline(tmp_path))
    assert "rope_patch: dropped_padding is on, and saved" in done.stderr
    assert (tmp_path / "output/model.safetensors").exists()


def test_trls_own_script_is_checked(tmp_path):
    done = process.python("-m", "rope_patch", "check", *trl_sft(tmp_path), cwd=tmp_path, **offline(tmp_path))
    assert "this run is right" in done.stdout and "the trainer's own loss and gradients as they are" in done.stdout
    assert not (tmp_path / "output/model.safetensors").exists()


def offline(folder):
    return {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache"), "GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.py"], "there is no script 'nowhere.py'"),
        (["-m", "trl.scripts.nowhere"], "there is no module 'trl.scripts.nowhere'"),
        (["-m", ".relative"], "there is no module"),
        (["-m"], "needs a script, or -m and a module"),
        (["--skip", "ropes", __file__], "Unknown patch 'ropes'"),
        (["trl", "dpo", "--config", "dpo.yaml"], "rope-patch run -m trl.scripts.dpo ..."),
        (["-m", "trl.cli.main", "sft"], "rope-patch run -m trl.scripts.sft ..."),
        (["bin/accelerate", "launch", "train.py"], "Put the launcher first"),
        (["-m", "torch.distributed.run", "train.py"], "Put the launcher first"),
    ],
)
def test_mistakes_are_explained(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err
