"""Each fault that shows in a model's forward is found when its repair is skipped, and named when it is not."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

import rope_patch
from rope_patch._forward import context
from rope_patch.testing._processors import IMAGE
from tests.check.batches import in_rows, packed, words
from tests.check.pages import IN_UNSLOTH, NOT_IN_THE_FORWARD, WITH_ADAPTERS
from tests.forward.kernels import use_flash
from tests.forward.vision.reference import Sample, collate, model_of, types_of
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


def frequencies_of_the_longest_row():
    dynamic = {"rope_type": "dynamic", "factor": 4.0}
    return model_of("llama", max_position_embeddings=16, rope_parameters=dynamic), in_rows(10, 40)


def left_padding_as_positions():
    config = transformers.GPT2Config(vocab_size=266, n_embd=32, n_layer=1, n_head=2, initializer_range=0.2)
    return transformers.GPT2LMHeadModel(config).to(DEVICE).eval(), in_rows(4, 9, side="left")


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


def grpo_right_padding():
    samples = [Sample("qwen3_vl").text(2).image(2, 2).text(length) for length in (1, 9)]
    model, batch = with_images("qwen3_vl", *samples)
    return model, {**batch, "mm_token_type_ids": types_of(samples, "right")}


def rows_without_images():
    model, batch = with_images("qwen3_vl")
    return model, in_rows(5, 3) | {key: batch[key][:0] for key in ("pixel_values", "image_grid_thw")}


def stale_rope_deltas():
    model, batch = with_images("qwen3_vl")
    model(**batch)
    text = in_rows(5, 4, 3)
    return model, {**without(text, "input_ids"), "inputs_embeds": model.get_input_embeddings()(text["input_ids"])}


def numbered_mask():
    mask = torch.tensor([[1, 1, 1, 2, 2, 2, 2, 0]], device=DEVICE)
    return model_of("qwen3"), {**in_rows(8), "attention_mask": mask}


def packed_mrope_ids():
    sample = Sample("qwen2_5_vl").image(2, 2).text(2)
    model, batch = with_images("qwen2_5_vl", sample, sample)
    own = torch.tensor([[0, 1, 1, 1, 1, 3, 4, 5], [0, 1, 1, 2, 2, 3, 4, 5], [0, 1, 2, 1, 2, 3, 4, 5]], device=DEVICE)
    row = {key: value if "pixel" in key or "grid" in key else value.view(1, -1) for key, value in batch.items()}
    return model, {**without(row, "attention_mask"), "position_ids": own.repeat(1, 2)[:, None], "use_cache": False}


def padding_between_tokens():
    batch = in_rows(8, 8)
    batch["attention_mask"][0, 3:5] = 0
    return model_of("qwen3_5", text_only=True), {**batch, "position_ids": batch["attention_mask"].cumsum(1) - 1}


def unset_inv_freq():
    loaded = model_of("qwen3")
    with torch.device("meta"):
        model = type(loaded)(loaded.config)
    model.load_state_dict(loaded.state_dict(), assign=True)
    return model.eval(), in_rows(6, 5)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded_with(model, typed):
    """From a checkpoint whose config.json has had these keys typed in."""
    file = Path(tempfile.mkdtemp(dir="."), "config.json")
    model.save_pretrained(file.parent)
    saved = json.loads(file.read_text())
    file.write_text(json.dumps((without(saved, "rope_theta") if "rope_parameters" in typed else saved) | typed))
    return type(model).from_pretrained(file.parent).to(DEVICE)


def mixed_rope_config_keys():
    typed = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6}, "rope_scaling": YARN}
    return loaded_with(model_of("qwen3"), typed), in_rows(6, 5)


def hand_typed_rope_config():
    return loaded_with(model_of("qwen3_vl"), {"rope_scaling": {"type": "YaRN", "factor": "4.0"}}), in_rows(6, 5)


def rope_arguments_lose_theta():
    model = model_of("qwen3")
    model.config.rope_theta = 5e6
    return type(model)(model.config).to(DEVICE), in_rows(6, 5)


def qwen3_5_flash_attention_nan():
    return model_of("qwen3_5", text_only=True), in_rows(7)


def truncation_cuts_image():
    model, batch = with_images("qwen3_vl")
    return model, {key: value if "pixel" in key or "grid" in key else value[:, :10] for key, value in batch.items()}


def pixels_split_evenly():
    model, batch = with_images("qwen2_5_vl", *(Sample("qwen2_5_vl").image(rows, 2).text(2) for rows in (3, 1)))
    return model, {key: value.chunk(2)[0] for key, value in batch.items()}


def trained_without_pixels():
    model, batch = with_images("qwen3_vl", Sample("qwen3_vl").text(1).video(2, 2, 2).text(3))
    return model.train(), {key: value for key, value in batch.items() if "video" not in key}


def placeholders_without_media():
    model, batch = with_images("qwen3_vl")
    return model.train(), without(without(batch, "pixel_values"), "image_grid_thw")


def page_of(case):
    return case.__name__.replace("_", "-")


CASES = {
    page_of(case): case
    for case in (
        drifted_token_types, missing_token_types, embeddings_with_images, images_with_2d_position_ids,
        placeholder_in_completion, video_time_positions, packed_samples_see_each_other, packed_linear_attention_leaks,
        single_row_padding_in_linear_attention, positions_mistaken_for_packing, dynamic_ntk_history, rounded_inv_freq,
        grpo_right_padding, rows_without_images, stale_rope_deltas, numbered_mask, packed_mrope_ids,
        padding_between_tokens, unset_inv_freq, mixed_rope_config_keys, hand_typed_rope_config,
        rope_arguments_lose_theta, qwen3_5_flash_attention_nan, frequencies_of_the_longest_row,
        left_padding_as_positions,
    )
}  # fmt: skip
# A repair that fixes the faults of several pages names only one of them.
NAMED_AS = {
    "grpo-right-padding": "drifted-token-types",
    "numbered-mask": "packed-samples-see-each-other",
    "packed-mrope-ids": "packed-samples-see-each-other",
    "hand-typed-rope-config": "mixed-rope-config-keys",
    "rope-arguments-lose-theta": "mixed-rope-config-keys",
}
NEWEST_IS_ENOUGH = (
    "grpo-right-padding", "rows-without-images", "stale-rope-deltas", "numbered-mask", "packed-mrope-ids",
    "padding-between-tokens", "unset-inv-freq", "hand-typed-rope-config", "rope-arguments-lose-theta",
    "frequencies-of-the-longest-row", "left-padding-as-positions",
)  # fmt: skip
# Batches that no patch of the model can fix, and what is said of each.
BEYOND_REPAIR = {
    truncation_cuts_image: ("The batch is malformed", "max_length"),
    pixels_split_evenly: ("The batch is malformed", "split_batch"),
    trained_without_pixels: ("has video placeholders, but the batch has no video data",),
    placeholders_without_media: ("has image placeholders, but the batch has no image data",),
}
PAGES = {page.folder.name: page for page in catalogue.pages()}
# Transformers 4 reads its rope_deltas only in calls that continue a cache.
HERE = [name for name in CASES if STACK in PAGES[name].stacks and (STACK, name) != ("tf-4.57", "stale-rope-deltas")]


def test_every_page_has_a_case_or_a_reason_for_none():
    elsewhere = [*IN_UNSLOTH, *WITH_ADAPTERS, *NOT_IN_THE_FORWARD]
    assert sorted([*CASES, *map(page_of, BEYOND_REPAIR), *elsewhere]) == sorted(PAGES)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in NEWEST_IS_ENOUGH else pytest.mark.stacks) for name in HERE]
)
def test_a_fault_is_found(name, monkeypatch):
    def check():
        model, batch = CASES[name]()
        # Left padding is fixed only while a trainer scores rows.
        with context.updated(trainer_model=model if name == "left-padding-as-positions" else None):
            return rope_patch.check(use_flash(model, monkeypatch) if "flash" in name else model, batch)

    skipped = PAGES[name].patches[0]
    rope_patch.apply(skip=[skipped])
    result = check()
    assert not result.ok and not result.stock_ok and skipped in words(result), result
    rope_patch.apply(skip=[])
    result = check()
    assert result.ok and not result.stock_ok, result
    assert f"patches/{NAMED_AS.get(name, name)}" in words(result), result


@pytest.mark.parametrize(
    ("case", "skip"), [(truncation_cuts_image, []), *((case, ["multimodal_positions"]) for case in BEYOND_REPAIR)]
)
def test_a_batch_beyond_repair_is_found(case, skip):
    rope_patch.apply(skip=skip)
    result = rope_patch.check(*case())
    assert not result.ok and all(phrase in words(result) for phrase in BEYOND_REPAIR[case]), result


def test_settings_that_differ_from_the_checkpoints_on_purpose_are_no_fault():
    model = loaded_with(model_of("qwen3"), {})
    assert rope_patch.check(model, in_rows(6, 5)).ok
    rope_patch.apply(model, max_seq_length=8192, scaling="yarn")
    assert rope_patch.check(model, in_rows(6, 5)).ok


@pytest.mark.stacks
@pytest.mark.skipif("qwen3-5-flash-attention-nan" not in HERE, reason="this transformers does not have that fault")
def test_the_flash_fault_is_found_in_a_call_with_nothing_but_ids(monkeypatch):
    model, batch = qwen3_5_flash_attention_nan()
    rope_patch.apply()
    result = rope_patch.check(use_flash(model, monkeypatch), without(batch, "attention_mask"))
    assert result.ok and not result.stock_ok, result
