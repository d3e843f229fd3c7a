import gc

import pytest

from tests.support.stack import let_old_trl_import


@pytest.fixture(autouse=True)
def old_trl():
    pytest.importorskip("trl")
    let_old_trl_import()


@pytest.fixture(autouse=True)
def quick_collections():
    """Every `train` runs the garbage collector, and walking the imported libraries takes longer than a tiny run."""
    gc.freeze()
    yield
    gc.unfreeze()
