import re
import runpy
import sys

import pytest

from rope_patch.testing import tiny_model, tiny_processor
from tests.support.process import ROOT


def test_the_demo_shows_equal_losses_and_rollouts_the_saving_and_a_fix(tmp_path, monkeypatch, capsys, caplog):
    caplog.set_level("WARNING", "rope_patch")  # which puts the level back afterwards
    for name in ("set_verbosity_error", "disable_progress_bar"):
        monkeypatch.setattr(f"transformers.logging.{name}", lambda: None)
    tiny_model("llama").save_pretrained(tmp_path)
    tiny_processor("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["demo.py", "--model", str(tmp_path), "--steps", "3"])
    runpy.run_path(str(ROOT / "examples/demo.py"))["main"]()
    printed, announced = capsys.readouterr()
    unpatched, patched = zip(*re.findall(r"loss, step \d +([\d.]+) +([\d.]+)", printed), strict=True)
    assert len(unpatched) == 3 and list(map(float, patched)) == pytest.approx(list(map(float, unpatched)), abs=2e-4)
    assert 30 < int(re.search(r"left out (\d+)% of the tokens", printed)[1]) < 100
    assert printed.count("same as unpatched") == 4 and "shared_prefill is on, and saved 75%" in announced
    assert float(re.search(r"training differ by (\S+)", printed)[1]) < 0.01
    assert "this run is right. Without the plugin it would be WRONG" in printed
    assert len(printed.splitlines()) < 32
