import textwrap

import pytest

from rope_patch._cli import main
from tests.support import process


def write(folder, source):
    (folder / "train.py").write_text(textwrap.dedent(source))
    return folder / "train.py"


def test_a_catalogue_script_passes_under_run():
    done = process.python("-m", "rope_patch", "run", "patches/packed-samples-see-each-other/repro.py")
    assert "packed samples x2" in done.stderr


def test_the_script_runs_as_under_python_and_its_workers_are_patched_too(tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 3")
    script = write(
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
    done = process.python("-m", "rope_patch", "run", "--skip", "rope", script, "--strict", "--", "-h", check=False)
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["nowhere.py"], "there is no script 'nowhere.py'"), (["--skip", "ropes", __file__], "Unknown patch 'ropes'")],
)
def test_mistakes_are_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err
