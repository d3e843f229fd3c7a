"""Each fault that shows in a model's forward is found when its repair is skipped, and named when it is not."""

import pytest
import torch

import rope_patch
from rope_patch.testing._processors import IMAGE
from tests.check.batches import in_rows, packed, words
from tests.multimodal.reference import Sample, collate, model_of, types_of
from tests.support import catalogue
from tests.support.stack import DEVICE, STACK


def with_images(family, *samples):
    samples = samples or [Sample(family).text(2).image(4, 5).text(length) for length in (3, 5)]
    batch = collate(samples)
    return model_of(family), batch if STACK == "tf-4.57" else {**batch, "mm_token_type_ids": types_of(samples)}


def without(batch, key):
    return {name: value for name, value in batch.items() if name != key}


def drifted_token_types():
    model, batch = with_images("qwen3_vl")
    batch["mm_token_type_ids"][0] = batch["mm_token_type_ids"][0].roll(-2)
    return model, batch


def missing_token_types():
    model, batch = with_images("qwen2_5_vl")
    return model, without(batch, "mm_token_type_ids")


def embeddings_with_images():
    model, batch = with_images("qwen2_5_vl")
    return model, {**without(batch, "input_ids"), "inputs_embeds": model.get_input_embeddings()(batch["input_ids"])}


def images_with_2d_position_ids():
    model, batch = with_images("qwen2_5_vl")
    return model, {**batch, "position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def placeholder_in_completion():
    return with_images("qwen3_vl", Sample("qwen3_vl").image(2, 2).text(2).tokens(IMAGE).text(2))


def video_time_positions():
    return with_images("qwen2_5_vl", Sample("qwen2_5_vl").text(1).video(3, 2, 2, seconds=0.5).text(4))


def packed_samples_see_each_other():
    return model_of("qwen3"), packed(6, 5)


def packed_linear_attention_leaks():
    return model_of("qwen3_5", text_only=True), {**without(packed(6, 5), "attention_mask"), "use_cache": False}


def single_row_padding_in_linear_attention():
    batch = in_rows(9)
    batch["attention_mask"][:, :3] = 0
    return model_of("qwen3_5", text_only=True), batch


def positions_mistaken_for_packing():
    positions = torch.tensor([[0, 1, 2, 50, 51, 52]], device=DEVICE)
    return model_of("llama"), {"input_ids": in_rows(6)["input_ids"], "position_ids": positions, "use_cache": False}


def dynamic_ntk_history():
    model = model_of("llama", max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    model(**in_rows(64))
    return model, in_rows(8, 6)


def rounded_inv_freq():
    return model_of("llama").to(torch.bfloat16), in_rows(6, 5)


CASES = {
    each.__name__.replace("_", "-"): each
    for each in (
        drifted_token_types, missing_token_types, embeddings_with_images, images_with_2d_position_ids,
        placeholder_in_completion, video_time_positions, packed_samples_see_each_other, packed_linear_attention_leaks,
        single_row_padding_in_linear_attention, positions_mistaken_for_packing, dynamic_ntk_history, rounded_inv_freq,
    )
}  # fmt: skip
PAGES = {page.folder.name: page for page in catalogue.pages()}


@pytest.mark.stacks
@pytest.mark.parametrize("name", [name for name in CASES if STACK in PAGES[name].stacks])
def test_a_fault_is_found(name):
    skipped = PAGES[name].patches[0]
    rope_patch.apply(skip=[skipped])
    result = rope_patch.check(*CASES[name]())
    assert not result.ok and not result.stock_ok and skipped in words(result), result
    rope_patch.apply(skip=[])
    result = rope_patch.check(*CASES[name]())
    assert result.ok and not result.stock_ok and f"patches/{name}" in words(result), result


@pytest.mark.parametrize("skip", [[], ["multimodal_positions"]])
def test_a_cut_image_is_found(skip):
    rope_patch.apply(skip=skip)
    model, batch = with_images("qwen3_vl")
    cut = {key: value if "pixel" in key or "grid" in key else value[:, :10] for key, value in batch.items()}
    result = rope_patch.check(model, cut)
    assert not result.ok and "The batch is malformed" in words(result) and "max_length" in words(result)
