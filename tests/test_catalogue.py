"""Each script in patches/ is a regression test: it fails on stock and passes with the plugin."""

import re
import runpy

import pytest

import rope_patch
from tests.support import catalogue
from tests.support.stack import STACK, let_old_trl_import

# Unsloth cannot be unloaded, so tests/unsloth runs its scripts in processes of their own.
HERE = [page for page in catalogue.pages() if STACK in page.stacks and not STACK.startswith("unsloth")]


@pytest.mark.stacks
@pytest.mark.parametrize("page", HERE, ids=lambda page: page.folder.name)
def test_script_fails_on_stock_and_passes_with_the_plugin(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    let_old_trl_import()
    with pytest.raises(Exception, match=re.escape(page.failure)):
        runpy.run_path(str(page.script), run_name="__main__")
    rope_patch.apply(strict=True)
    runpy.run_path(str(page.script), run_name="__main__")
