"""Running an example notebook in its tiny form."""

import os

import pytest

from tests.support.process import ROOT


def execute(name, folder, monkeypatch, first_cell=""):
    """Returns what each code cell put out."""
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.read(ROOT / "examples" / name, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert code[0].source == "TINY = True" and not any(cell.outputs for cell in code)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(first_cell))
    search_path = [str(ROOT), *map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(search_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in code for output in cell.outputs]
