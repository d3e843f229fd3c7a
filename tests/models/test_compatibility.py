"""A registered vision model gets the patches that fit it. The others are skipped, with the reason."""

import importlib
import inspect
import re
import sys

import pytest
import torch

import rope_patch
from rope_patch._models import FAMILIES, modeling
from tests.forward import kernels
from tests.forward.vision.reference import Sample, assert_rows_match, collate, logits_alone, model_of, types_of
from tests.support.models import entry
from tests.support.stack import DEVICE, STACK

pytestmark = pytest.mark.skipif(STACK != "newest", reason="made from the newest release's source")
LIKE = "qwen3_vl"


@pytest.fixture(autouse=True)
def only_built_in_families():
    before = dict(FAMILIES)
    yield
    rope_patch.revert()
    FAMILIES.clear()
    FAMILIES.update(before)


@pytest.fixture
def copied_family(tmp_path, monkeypatch):
    """A stand-in for remote code: Qwen3-VL's source in a module of its own, with one edit."""

    def build(old="", new=""):
        like = model_of(LIKE)
        code = inspect.getsource(sys.modules[modeling(LIKE)])
        code = re.sub(r"from \.\.\.(\w?)", lambda found: "from transformers" + "." * len(found[1]) + found[1], code)
        code = code.replace("from ..", "from transformers.models.").replace(
            "from .", f"from transformers.models.{LIKE}."
        )
        code = code.replace("\n\n\n", "\nauto_docstring = lambda f=None, **_: f or (lambda g: g)\n\n", 1)
        assert old in code
        (tmp_path / "remote_vl.py").write_text(code.replace(old, new) if old else code)
        monkeypatch.syspath_prepend(tmp_path)
        model = importlib.import_module("remote_vl").Qwen3VLForConditionalGeneration(like.config)
        model.load_state_dict(like.state_dict())
        rope_patch.register_family("remote", like=LIKE, prefix="Qwen3VL", module="remote_vl")
        return model.to(DEVICE).eval()

    yield build
    sys.modules.pop("remote_vl", None)


def samples():
    return [Sample(LIKE).text(2).image(2, 3).image(1, 1).video(2, 1, 2).text(2), Sample(LIKE).text(3)]


@torch.no_grad()
def test_a_true_copy_of_a_family_is_repaired(copied_family):
    model, batch = copied_family(), collate(samples())
    expected = [logits_alone(model, sample) for sample in samples()]
    rope_patch.apply(strict=True)
    assert_rows_match(model(**batch).logits, batch["attention_mask"], expected)
    assert rope_patch.status().repairs == {"token_types": 1}


@pytest.mark.parametrize(
    ("old", "new", "patch", "reason"),
    [
        (
            "vision_position_ids.max() + 1",
            "vision_position_ids.max() + 2",
            "multimodal_positions",
            "image positions in an unknown way",
        ),
        (
            "self.rope_deltas = rope_deltas\n        # Use",
            "self.rope_deltas, position_ids = rope_deltas, 2 * position_ids\n        # Use",
            "multimodal_positions",
            "does not use the positions of get_rope_index as they are",
        ),
        ("is_causal=False,", "is_causal=False, softcap=None,", "varlen_vision", "gives its attention softcap"),
    ],
    ids=["other positions", "scaled positions", "other attention"],
)
@torch.no_grad()
def test_one_that_differs_keeps_its_own_results(copied_family, old, new, patch, reason, monkeypatch):
    model, batch = copied_family(old, new), {**collate(samples()), "mm_token_type_ids": types_of(samples())}
    expected, real = model(**batch).logits, batch["attention_mask"].bool()
    kernels.watch_varlen(monkeypatch)
    rope_patch.apply()
    assert entry(patch, "remote").state == "skipped" and reason in entry(patch, "remote").detail
    torch.testing.assert_close(model(**batch).logits[real], expected[real], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "prefix", "reason"),
    [("ernie4_5_vl_moe", "Ernie4_5_VLMoe", "temporal_merge_size"), ("paddleocr_vl", "PaddleOCRVL", "video_features")],
)
def test_a_real_model_with_another_scheme_is_left_its_positions(name, prefix, reason):
    model_class = getattr(importlib.import_module(modeling(name)), f"{prefix}Model")
    before = dict(vars(model_class))
    rope_patch.register_family(name, like=LIKE, prefix=prefix)
    rope_patch.apply()
    assert entry("multimodal_positions", name).state == "skipped"
    assert reason in entry("multimodal_positions", name).detail
    assert all(vars(model_class)[name] is value for name, value in before.items())
