"""Packed image samples, from plain 2-D position ids."""

import pytest
import torch

import rope_patch
from rope_patch.testing import tiny_image, tiny_processor
from tests.forward.samples import assert_same, model_for, pack, scores, together
from tests.support.stack import DEVICE, families

pytestmark = pytest.mark.stacks

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.mark.parametrize("backend", ["sdpa", "flash", "varlen"])
@pytest.mark.parametrize("family", families("qwen2_5_vl", "qwen3_vl", "qwen3_5"))
def test_each_equals_the_sample_alone(family, backend, monkeypatch):
    processor, reference = tiny_processor(family), model_for(family)
    texts = {f"a{IMAGE}bc": [(2, 3)], "d": [], f"{IMAGE}e{IMAGE}f": [(3, 1), (2, 2)]}
    samples = [
        processor(text=[text], images=[tiny_image(family, *size) for size in sizes] or None, return_tensors="pt")
        for text, sizes in texts.items()
    ]
    # The plugin is on for the reference too, because some releases misplace even a lone image.
    rope_patch.apply(strict=True)
    expected = scores(reference, torch.cat([reference(**sample.to(DEVICE)).logits[0] for sample in samples]))

    model, ids = model_for(family, backend, monkeypatch), [sample["input_ids"][0] for sample in samples]
    images = {name: torch.cat([samples[0][name], samples[2][name]]) for name in ("pixel_values", "image_grid_thw")}
    assert_same(together(model, {**pack(ids), "attention_mask": None}, **images), expected)
    assert_same(together(model, pack(ids[:2], ids[2:], left=1), **images), expected)
