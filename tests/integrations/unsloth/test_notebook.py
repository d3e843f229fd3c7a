"""The Unsloth notebook runs in its tiny form."""

import pytest

from tests.support import notebooks
from tests.support.stack import STACK


@pytest.mark.skipif(STACK != "unsloth-2026.4", reason="once is enough, on a release that drops YaRN")
def test_long_context_notebook(tmp_path, monkeypatch):
    outputs = notebooks.execute(
        "unsloth_long_context.ipynb", tmp_path, monkeypatch, "import tests.integrations.unsloth.session"
    )
    assert "unsloth_scaling" in outputs[-1].data["text/plain"]
