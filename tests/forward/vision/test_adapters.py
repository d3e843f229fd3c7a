"""Vision models without M-RoPE, outside a trainer: what is shared, what is not, `check` and `split_batch`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rope_patch
from rope_patch._forward import context
from rope_patch._forward.vision import distinct_media
from rope_patch._models import adapters
from rope_patch._reporting import optimisations
from tests.models.vision_sweep import gradient, padded
from tests.support import vision_models
from tests.support.stack import DEVICE, STACK, has_family
from tests.support.vision_models import IMAGE, noise

pytestmark = pytest.mark.filterwarnings("ignore")
needs_recent_masks = pytest.mark.skipif(STACK in ("tf-4.57", "tf-5.5"), reason="PaliGemma is not covered there")


def encode(processor, rows):
    """Each row is its text, in which @ stands for an image, and its images."""
    texts = [text.replace("@", getattr(processor, "boi_token", processor.image_token)) for text, _ in rows]
    images = [own for _, own in rows]
    batch = processor(text=texts, images=images if any(images) else None, padding=True, return_tensors="pt")
    return {key: value.to(DEVICE) for key, value in batch.items() if key != "labels"}


def built(kind):
    model, processor = vision_models.build(kind)
    return model.to(DEVICE).eval(), processor


def saved(name="shared_prefixes"):
    return next(saving for saving in optimisations.summary() if saving.name == name)


@pytest.mark.stacks
@pytest.mark.parametrize("kind", ["gemma3", "idefics3", "internvl", "mistral3"])
def test_equal_images_go_through_the_tower_once(kind, monkeypatch):
    model, processor = built(kind)
    first, second = [noise(0, 16, 32)], [noise(1, 16, 32)]
    batch = encode(processor, [("a@bc", first), ("a@bd", first), ("a@bc", second), ("a@be", first)])
    expected, seen, convolve = model(**batch).logits, [], torch.nn.functional.conv2d
    monkeypatch.setattr(torch.nn.functional, "conv2d", lambda x, *args: seen.append(len(x)) or convolve(x, *args))
    model(**batch)
    rope_patch.apply(strict=True)
    with rope_patch.each_token_once():
        torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=0)
    assert seen[1] * 2 == seen[0] and saved().saved > 0.3


@needs_recent_masks
def test_a_shared_prefix_never_ends_inside_a_bidirectional_span():
    model, _ = built("paligemma")
    image = {"pixel_values": torch.randn(1, 3, 16, 16)}
    rope_patch.apply(strict=True)

    @settings(max_examples=8)
    @given(st.lists(st.tuples(st.lists(st.integers(5, 6), max_size=2), st.integers(5, 6)), min_size=3, max_size=4))
    def check(rows):
        samples = []
        for prompt, answer in rows:
            ids = torch.tensor([[*[IMAGE] * 16, 4, *prompt, answer, 7]])
            is_answer = torch.arange(ids.shape[1])[None] > 16 + len(prompt)
            text = {"input_ids": ids, "token_type_ids": is_answer.long(), "labels": ids.masked_fill(~is_answer, -100)}
            samples.append((text, [image]))
        batch = {key: value.to(DEVICE) for key, value in padded(samples).items()}
        expected = gradient(model, batch)
        with rope_patch.each_token_once():
            assert (gradient(model, batch) - expected).norm() < 1e-3 * expected.norm()

    check()
    assert saved().saved > 0


def test_a_mask_of_the_callers_own_and_pixels_that_need_gradients_are_not_shared():
    model, processor = built("gemma3")
    batch = encode(processor, [("a@bc", [noise(0)])] * 2)
    length = batch["input_ids"].shape[1]
    mask = torch.ones(2, 1, length, length, dtype=torch.bool, device=DEVICE)
    mask[1] = mask[1].tril()
    own = {**batch, "attention_mask": {"full_attention": mask, "sliding_attention": mask}}
    expected = model(**own).logits
    rope_patch.apply(strict=True)
    with rope_patch.each_token_once():
        torch.testing.assert_close(model(**own).logits, expected, atol=1e-4, rtol=0)
        model(**{**batch, "pixel_values": batch["pixel_values"].requires_grad_()}).logits.sum().backward()
    assert batch["pixel_values"].grad.flatten(1).any(1).all()
    assert not saved().on and "need gradients" in saved().detail


def test_token_types_that_mark_other_spans_on_purpose_are_kept():
    model, processor = built("gemma3")
    batch = encode(processor, [("a@bcd", [noise(0)])])
    batch["token_type_ids"][:, -3:] = 1
    expected = model(**batch).logits
    rope_patch.apply(strict=True)
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.stacks
@pytest.mark.skipif(not has_family("gemma4"), reason="this transformers has no Gemma 4")
def test_gemma_4_keeps_the_last_logits_of_each_row():
    model, processor = built("gemma4")
    batch = {**encode(processor, [("a<image>bc", [noise(0)]), ("a<image>bd", [noise(0)])]), "logits_to_keep": 2}
    batch["use_cache"] = False
    expected = model(**batch).logits
    rope_patch.apply(strict=True)
    with rope_patch.each_token_once():
        torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=0)
    assert "which features belong" in saved().detail if STACK == "tf-5.5" else saved().saved > 0.3


@pytest.mark.parametrize("kind", ["gemma3", pytest.param("paligemma", marks=needs_recent_masks)])
def test_check_finds_wrong_token_types_and_confirms_their_fix(kind):
    model, processor = built(kind)
    batch = encode(processor, [("@a question", [noise(0)]), ("@another question", [noise(1)])])
    if kind == "gemma3":
        batch["token_type_ids"] = batch["token_type_ids"].roll(3, 1)
    else:
        batch["labels"] = batch["input_ids"].clone()
        batch["labels"][:, :20] = -100
    assert not rope_patch.check(model, batch).ok
    rope_patch.apply(strict=True)
    result = rope_patch.check(model, batch)
    assert result.ok and not result.stock_ok, result


def test_check_takes_a_generated_placeholder_for_text():
    model, processor = built("llava")
    batch = encode(processor, [("@abc", [noise(0)]), ("@abd", [noise(1)])])
    batch["input_ids"][0, -2] = IMAGE
    rope_patch.apply(strict=True)
    with context.updated(prompt_length=batch["input_ids"].shape[1] - 2):
        result = rope_patch.check(model, batch)
    assert result.ok and not result.stock_ok, result


@pytest.mark.parametrize("kind", ["llava", "idefics3"])
def test_split_batch_gives_each_row_its_images(kind):
    model, processor = built(kind)
    rows = [("@@a", [noise(0), noise(1)]), ("text", []), ("@b", [noise(2)])]
    batch = encode(processor, rows)
    if kind == "llava":
        with pytest.raises(rope_patch.RopePatchError, match="Add num_images"):
            rope_patch.split_batch(batch, 3)
    parts = rope_patch.split_batch({**batch, "num_images": [2, 0, 1]} if kind == "llava" else batch, 3)
    assert "pixel_values" not in parts[1]
    logits = [model(**{key: part[key] for key in part if key != "num_images"}).logits for part in parts]
    torch.testing.assert_close(torch.cat(logits), model(**batch).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["mistral3", "llava_next", "llava_onevision"])
def test_check_never_guesses_which_images_are_in_a_row(kind):
    model, processor = built(kind)
    # In Mistral3, the first row has a third of the placeholders and two thirds of the images.
    batch = encode(processor, [("@@a", [noise(0), noise(1)]), ("@b", [noise(2, 32, 32)]), ("text", [])])
    rope_patch.apply(strict=True)
    if kind == "llava_onevision":  # Its processor returns the counts.
        assert rope_patch.check(model, batch).ok
    else:
        with pytest.raises(rope_patch.RopePatchError, match=r"cannot run.*Add num_images"):
            rope_patch.check(model, batch)
    assert rope_patch.check(model, {**batch, "num_images": [2, 1, 0]}).ok


def test_check_says_that_an_image_may_be_missing():
    model, processor = built("llava")
    batch = encode(processor, [("@a", [noise(0)]), ("@b", [noise(1)])])
    placeholders = int((batch["input_ids"] == IMAGE).sum())
    with pytest.raises(rope_patch.RopePatchError, match=f"too few or too many .* {placeholders} placeholders"):
        rope_patch.check(model, {**batch, "pixel_values": batch["pixel_values"][:1]})


def assert_splits_into_rows(model, batch, counts):
    parts = rope_patch.split_batch({**batch, **counts}, len(batch["input_ids"]))
    logits = [model(**{key: part[key] for key in part if key not in counts}).logits for part in parts]
    torch.testing.assert_close(torch.cat(logits), model(**batch).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_nested", [True, False])
def test_split_batch_keeps_how_onevision_tiled_each_image(is_nested):
    model, processor = built("llava_onevision")
    first, second = [noise(0), noise(1)], [noise(2, 16, 32)]
    texts, images = ["<image><image>a", "text", "<image>b"], [first, second] if is_nested else first + second
    batch = processor(text=texts, images=images, padding=True, return_tensors="pt").to(DEVICE)
    assert_splits_into_rows(model, batch, {"num_images": [2, 0, 1]})


def test_videos_without_grids_go_to_their_rows():
    model, processor = built("llava_onevision")
    videos = [[noise(seed), noise(seed + 1)] for seed in (0, 2)]
    batch = processor(text=["<video><video>a", "text"], videos=videos, padding=True, return_tensors="pt").to(DEVICE)
    with pytest.raises(rope_patch.RopePatchError, match="Add num_videos"):
        rope_patch.split_batch(batch, 2)
    assert_splits_into_rows(model, batch, {"num_videos": [2, 0]})
    assert rope_patch.check(model, batch).ok
    with pytest.raises(rope_patch.RopePatchError, match="once for each micro-batch"):
        rope_patch.split_batch({**batch, "pixel_values_videos": batch["pixel_values_videos"].flatten(3)}, 2)


def test_items_with_equal_sums_are_still_compared():
    pixels = torch.tensor([[[1.0, 2.0]], [[2.0, 1.0]], [[1.0, 2.0]]])
    assert distinct_media.first_equal_items(adapters.DEFAULT.split({"pixel_values": pixels})).tolist() == [0, 1, 0]


def test_the_report_says_what_a_model_gets_and_revert_takes_it_back():
    model, _ = built("llava")
    forward = type(model.model).forward
    assert "the placeholders and token types of images" in rope_patch.apply(model).model.covered
    assert "not packed, shared or checked" in rope_patch.apply(model, skip=["vision_adapters"]).model.not_covered[0]
    rope_patch.apply(model, skip=[])
    rope_patch.revert()
    assert type(model.model).forward is forward
