"""A registered family keeps its unpatched scores, and each patch that would change that is skipped."""

import pytest
import torch

import rope_patch
from rope_patch._models import FAMILIES
from tests.forward.samples import alone, assert_same, pack, random_samples, together
from tests.models import trial
from tests.models.models import build
from tests.support.models import entry
from tests.support.stack import DEVICE, STACK

pytestmark = pytest.mark.skipif(STACK != "newest", reason="built from the newest release's architectures")


@pytest.fixture(autouse=True)
def only_built_in_families():
    before = dict(FAMILIES)
    yield
    FAMILIES.clear()
    FAMILIES.update(before)


@pytest.mark.parametrize(
    ("name", "like", "prefix", "skipped"),
    [
        ("afmoe", "qwen3", "Afmoe", set()),
        ("olmo2", "qwen3", "Olmo2", {"qk_norm_rope"}),
        ("lfm2", "llama", "Lfm2", set()),
        ("falcon_h1", "llama", "FalconH1", {"packing"}),
        ("phi3", "llama", "Phi3", set()),
        ("gpt_oss", "llama", "GptOss", {"varlen_packing", "varlen_padding"}),
    ],
)
def test_it_does_no_harm(name, like, prefix, skipped):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}}
    model, samples = build(name, **rope if name == "phi3" else {}).to(DEVICE), random_samples(5, 1, 3)
    expected = alone(model, samples)
    rope_patch.register_family(name, like=like, prefix=prefix)
    report = rope_patch.apply()
    assert {patch.name for patch in report.entries if (patch.target, patch.state) == (name, "skipped")} == skipped
    assert all(entry(patch, name).detail for patch in skipped) and report.repairs == {}
    with trial.counted_kernels() as kernels:
        assert_same(alone(model, samples), expected)
        assert_same(together(model, pack(samples)), expected)
        logits = model.bfloat16()(**pack(samples)).logits
    assert kernels and logits.dtype == torch.bfloat16 and logits.isfinite().all()


def test_a_name_that_has_since_been_covered_can_still_be_registered():
    rope_patch.register_family(
        "my_gemma", like="llama", prefix="Gemma2", module="transformers.models.gemma2.modeling_gemma2"
    )
    report = rope_patch.apply(build("gemma2"), families=["my_gemma"])
    assert report.model.families == ("my_gemma",) and entry("packing", "my_gemma").state == "active"
