import re
import runpy
import sys

import pytest

from rope_patch.testing import tiny_model, tiny_processor
from tests.support.process import ROOT


def test_the_demo_shows_stocks_losses_the_saving_and_a_repair(tmp_path, monkeypatch, capsys, caplog):
    caplog.set_level("WARNING", "rope_patch")  # which puts the level back afterwards
    for name in ("set_verbosity_error", "disable_progress_bar"):
        monkeypatch.setattr(f"transformers.logging.{name}", lambda: None)
    tiny_model("llama").save_pretrained(tmp_path)
    tiny_processor("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["demo.py", "--model", str(tmp_path), "--steps", "3"])
    runpy.run_path(str(ROOT / "examples/demo.py"))["main"]()
    printed = capsys.readouterr().out
    stock, patched = zip(*re.findall(r"loss, step \d +([\d.]+) +([\d.]+)", printed), strict=True)
    assert len(stock) == 3 and list(map(float, patched)) == pytest.approx(list(map(float, stock)), abs=2e-4)
    assert 30 < int(re.search(r"left out (\d+)% of the tokens", printed)[1]) < 100
    assert "this run is right. Without the plugin it would be WRONG" in printed
    assert len(printed.splitlines()) < 25
