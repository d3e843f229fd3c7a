"""The catalogue's Unsloth scripts fail on unpatched code and pass with the plugin."""

import pytest

from tests.integrations.unsloth import scripts
from tests.integrations.unsloth.session import ON_GPU
from tests.support import catalogue
from tests.support.stack import STACK

HERE = [page for page in catalogue.pages() if STACK in page.stacks]


@pytest.mark.parametrize("page", HERE, ids=lambda page: page.folder.name)
def test_script_fails_unpatched_and_passes_with_the_plugin(page, tmp_path):
    # Unpatched, that script reads out of bounds, which is left to Triton's interpreter.
    if not (ON_GPU and page.folder.name == "unsloth-positions-past-table"):
        # CUDA does not survive a fork.
        unpatched_failure = scripts.run(page.script, tmp_path, plugin=False, fresh=ON_GPU)
        assert page.failure in (unpatched_failure or ""), unpatched_failure
    # In a fresh process the plugin comes before `import unsloth`; in a forked one, after it.
    failure = scripts.run(page.script, tmp_path, plugin=True, fresh=ON_GPU or page is HERE[-1])
    assert failure is None, failure
