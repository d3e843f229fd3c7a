"""The Unsloth notebook runs in its tiny form."""

import os

import pytest

from tests.support.catalogue import ROOT
from tests.support.stack import STACK


@pytest.mark.skipif(STACK != "unsloth-2026.4", reason="once is enough, on a release that drops YaRN")
def test_long_context_notebook(tmp_path, monkeypatch):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.read(ROOT / "examples/unsloth_long_context.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import tests.unsloth.session"))
    search_path = [str(ROOT), *map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(search_path))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert "unsloth_scaling" in notebook.cells[-1].outputs[0].data["text/plain"]
