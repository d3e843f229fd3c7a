"""Calls to vision models that unpatched code gets right, and absurd ones."""

import copy
import functools
import tracemalloc

import pytest
import torch
import transformers

import rope_patch
from rope_patch.testing._processors import IMAGE, TRANSFORMERS_5
from tests.forward.vision.reference import Sample, cache_of, collate, logits_alone, model_of, types_of
from tests.forward.vision.test_rope_index import rope_index
from tests.support.stack import DEVICE, STACK

pytestmark = pytest.mark.stacks
FAMILY = "qwen3_vl"


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def prompt_and_next(family=FAMILY):
    """A model, a prompt with an image, one more token, and that token's logits."""
    model, sample = model_of(family), Sample(family).text(1).image(3, 4).text(2)
    batch = {**collate([sample]), **({"mm_token_type_ids": types_of([sample])} if TRANSFORMERS_5 else {})}
    positions = sample.positions[:, None]
    return model, batch, positions, torch.tensor([[9]], device=DEVICE), logits_alone(model, sample.tokens(9))[-1]


def _where(cache):
    return {} if TRANSFORMERS_5 else {"cache_position": torch.tensor([cache.get_seq_length()], device=DEVICE)}


@pytest.mark.parametrize(
    ("family", "origin"),
    [
        ("qwen3_vl", "rebuilt"),
        ("qwen3_vl", "before apply"),
        ("qwen2_5_vl", "rebuilt"),
        ("qwen2_5_vl", "language_model"),
    ],
)
@torch.no_grad()
def test_a_cache_with_no_history_keeps_the_images_offset(family, origin, caplog):
    model, batch, positions, token, expected = prompt_and_next(family)
    if origin == "rebuilt":
        rope_patch.apply(strict=True)
    output = model(**batch, use_cache=True, output_hidden_states=True)
    cache = cache_of(output)
    if origin == "before apply":  # One release misplaces the image in the first place.
        expected = model(input_ids=token, past_key_values=copy.deepcopy(cache), **_where(cache)).logits[0, 0]
    rope_patch.apply(strict=True)
    if origin == "rebuilt":
        cache = transformers.DynamicCache([(layer.keys, layer.values) for layer in cache.layers])
    elif origin == "language_model":
        inputs = {"inputs_embeds": output.hidden_states[0], "position_ids": positions, "use_cache": True}
        cache = cache_of(model.model.language_model(**inputs, attention_mask=batch["attention_mask"]))
    assert_close(model(input_ids=token, past_key_values=cache).logits[0, 0], expected)
    assert "follow the model's rope_deltas" in caplog.text


@pytest.mark.skipif(STACK != "tf-4.57", reason="later releases have no cache_position")
@torch.no_grad()
def test_an_evicted_cache_goes_on_from_cache_position():
    model, batch, _, token, _ = prompt_and_next()

    def step():
        cache = cache_of(model(**batch, use_cache=True))
        where = torch.tensor([cache.get_seq_length()], device=DEVICE)
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[:, :, 4:], layer.values[:, :, 4:]
        return model(input_ids=token, past_key_values=cache, cache_position=where).logits

    expected = step()
    rope_patch.apply(strict=True)
    assert_close(step(), expected)


@pytest.mark.parametrize("options", [{"do_sample": True, "num_return_sequences": 2}, {"num_beams": 2}], ids=str)
@torch.no_grad()
def test_a_cached_prompt_repeated_for_several_answers(options):
    model, batch, _, token, expected = prompt_and_next()
    rope_patch.apply(strict=True)
    cache, ids = cache_of(model(**batch, use_cache=True)), torch.cat([batch["input_ids"], token], 1)
    cache.batch_repeat_interleave(2)
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), past_key_values=cache, max_new_tokens=1,
        output_logits=True, return_dict_in_generate=True, **options,
    )  # fmt: skip
    assert_close(output.logits[0], expected.expand(2, -1))


def test_an_image_that_the_mask_hides():
    model, sample = model_of(FAMILY), Sample(FAMILY).text(1).image(2, 3).text(1).image(2, 2).text(2)
    shown = Sample(FAMILY).tokens(*sample.ids[:2], *sample.ids[8:10]).image(2, 2).tokens(*sample.ids[-2:])
    batch, expected = collate([sample]), logits_alone(model, shown)
    batch["attention_mask"][0, 2:8] = 0
    rope_patch.apply(strict=True)
    assert_close(model(**batch).logits[batch["attention_mask"].bool()], expected)
    batch["attention_mask"][0, 2] = 1
    with pytest.raises(rope_patch.RopePatchError, match="image placeholders"):
        model(**batch)


@pytest.mark.skipif(STACK != "newest", reason="older releases do not repeat position ids for beams")
@torch.no_grad()
def test_beams_from_merged_embeddings_and_their_positions():
    model, batch, positions, _, _ = prompt_and_next("qwen2_5_vl")
    merged = model(**batch, output_hidden_states=True).hidden_states[0]
    inputs = {"inputs_embeds": merged, "position_ids": positions, "image_grid_thw": batch["image_grid_thw"]}
    generate = functools.partial(
        model.generate, **inputs, attention_mask=batch["attention_mask"], num_beams=2, max_new_tokens=3
    )
    expected = generate()
    rope_patch.apply(strict=True)
    assert torch.equal(generate(), expected)


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("name", ["get_rope_index", "compute_3d_position_ids", "get_vision_position_ids"])
def test_a_users_wrapper_is_called(name, order, monkeypatch):
    model, batch, *_ = prompt_and_next()
    owner, calls = type(model.model), []
    if not hasattr(owner, name):
        pytest.skip(f"this release has no {name}")
    expected = model(**batch).logits
    if order == "after":
        rope_patch.apply(strict=True)
    inner = getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, functools.wraps(inner)(lambda *a, **k: calls.append(1) or inner(*a, **k)))
        rope_patch.apply(strict=True)
        calls.clear()
        assert_close(model(**batch).logits, expected)
        assert calls
        if order == "before":
            rope_patch.revert()


@pytest.mark.skipif(not TRANSFORMERS_5, reason="this release has no compute_3d_position_ids")
def test_a_subclasss_positions_are_used():
    model, batch, positions, *_ = prompt_and_next()
    expected = model(**batch, position_ids=2 * positions).logits
    model.model.__class__ = type(
        "Own", (type(model.model),), {"compute_3d_position_ids": lambda *_, **__: 2 * positions}
    )
    rope_patch.apply(strict=True)
    assert_close(model(**batch).logits, expected)


def test_two_answers_that_share_an_image_under_a_4d_mask(caplog):
    model, prefix = model_of(FAMILY), lambda: Sample(FAMILY).text(1).image(3, 4)
    expected = [logits_alone(model, prefix().tokens(*answer))[-2:] for answer in ((1, 2), (3, 4))]
    batch, shared = collate([prefix().tokens(1, 2, 3, 4)]), len(prefix().ids)
    mask = torch.ones(shared + 4, shared + 4, device=DEVICE).tril().bool()
    mask[-2:, -4:-2] = False
    batch.update(
        attention_mask=mask[None, None],
        position_ids=torch.tensor([[*range(shared + 2), shared, shared + 1]], device=DEVICE),
    )
    rope_patch.apply(strict=True)
    assert_close(model(**batch).logits[0, -4:], torch.cat(expected))
    assert "separate branches" in caplog.text


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_vl", {"video_grid_thw": torch.tensor([[10**9, 4, 4]])}, "4,000,000,000 tokens"),
        ("qwen3_vl", {"video_grid_thw": torch.tensor([[2**32, 2**17, 2**17]])}, "far more than the batch has"),
        ("qwen2_5_vl", {"second_per_grid_ts": [1e30]}, "check the video's fps"),
    ],
)
def test_absurd_sizes_are_refused_at_once(family, changes, message):
    sample = Sample(family).video(2, 2, 2)
    rope_patch.apply(strict=True)
    rope_index(family, [sample])
    tracemalloc.start()
    try:
        with pytest.raises(rope_patch.RopePatchError, match=message):
            rope_index(family, [sample], **changes)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_split_batch_cuts_the_pixels_once_however_many_parts_it_makes():
    batch = collate([Sample(FAMILY).image(1, 2).text(1)] * 50)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        parts = rope_patch.split_batch(batch, 50)
    assert sum(event.name == "aten::as_strided" for event in profile.events()) < 20 * 50
    assert all((part["input_ids"] == IMAGE).sum() == len(part["pixel_values"]) // 4 for part in parts)


def test_a_sharded_embedding_is_called_by_ranks_without_media_too(monkeypatch):
    model, calls = model_of("qwen3_vl"), []
    embeddings = model.get_input_embeddings()(torch.arange(10, 16, device=DEVICE)[None])
    # A stand-in for ZeRO-3, under which each call of the embedding is an all-gather.
    monkeypatch.setattr("rope_patch._models.distributed.is_sharded", lambda _: True)
    model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    rope_patch.apply(strict=True)
    model(inputs_embeds=embeddings)
    assert len(calls) == 1
