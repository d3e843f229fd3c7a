"""Placeholders with nothing to put in them are refused in training, and named elsewhere."""

import pytest
import torch

import rope_patch
from rope_patch.testing._processors import IMAGE, VISION_END, VISION_START
from tests.forward.samples import without
from tests.forward.vision.reference import Sample, collate, model_of
from tests.forward.vision.test_families import covered

FAMILY = "qwen3_vl"


@pytest.mark.parametrize("family", covered(FAMILY, "qwen2_5_omni"))
def test_training_is_refused(family):
    model, samples = model_of(family).train(), [Sample(family).text(2), Sample(family).image(1, 1).video(1, 1, 2)]
    cases = [
        ("image", ["pixel_values"]),
        ("image", ["pixel_values", "image_grid_thw"]),
        ("video", ["pixel_values_videos", "video_grid_thw"]),
    ]
    if family == "qwen2_5_omni":
        samples[1].audio(2)
        cases.append(("audio", ["input_features", "feature_attention_mask"]))
    rope_patch.apply(strict=True)
    for name, lost in cases:
        with pytest.raises(rope_patch.RopePatchError, match=f"Row 1 has {name} placeholders.*has no {lost[0]}"):
            model(**without(collate(samples), *lost))


@pytest.mark.stacks
def test_evaluation_gives_the_unpatched_numbers_with_a_notice(caplog):
    model = model_of(FAMILY)
    batch = without(collate([Sample(FAMILY).text(1).image(2, 2).text(1)]), "pixel_values", "image_grid_thw")
    expected = model(**batch).logits
    rope_patch.apply(strict=True)
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=0)
    assert "row 0 has image placeholders between their markers from column 2" in caplog.text
    with pytest.raises(rope_patch.RopePatchError, match="has no pixel_values"):
        model.train()(**batch)


def test_what_is_no_lost_image_trains_as_unpatched(caplog):
    model, whole = model_of(FAMILY).train(), collate([Sample(FAMILY).tokens(VISION_START, IMAGE, IMAGE, VISION_END)])
    batches = [
        collate([Sample(FAMILY).tokens(5, IMAGE, IMAGE, VISION_END, VISION_START, IMAGE, 6)]),
        {**whole, "mm_token_type_ids": torch.zeros_like(whole["input_ids"])},
        {"attention_mask": whole["attention_mask"], "inputs_embeds": model.get_input_embeddings()(whole["input_ids"])},
    ]
    expected = [model(**batch).logits for batch in batches]
    rope_patch.apply(strict=True)
    torch.testing.assert_close([model(**batch).logits for batch in batches], expected, atol=1e-4, rtol=0)
    assert "placeholders" not in caplog.text
