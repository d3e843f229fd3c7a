"""Every image-text-to-text architecture is right, or is reported as not covered."""

import pytest

from rope_patch._models.adapters import ADAPTERS
from tests.models import vision_sweep
from tests.support.stack import DEVICE, STACK

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(STACK != "newest" or DEVICE != "cpu", reason="the table is that of the newest transformers"),
]
# Bidirectional images with shared keys and values, pixels in patches with a grid, and a model with no adapter.
SAMPLE = ("gemma4", "llava_onevision1_5", "mllama")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in SAMPLE else pytest.mark.sweep) for name in vision_sweep.ARCHITECTURES],
)
def test_architecture(name):
    assert vision_sweep.run(name) == vision_sweep.published()[name]


def test_the_table_is_whole_and_the_adapters_claim_no_more():
    rows = vision_sweep.published()
    assert sorted(rows) == vision_sweep.ARCHITECTURES
    assert {name for name, result in rows.items() if result.startswith("Right")} == set(ADAPTERS)
