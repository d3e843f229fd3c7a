"""Boundaries as other frameworks mark them, and padding anywhere in a row of a hybrid model."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rope_patch
from tests.forward.samples import PAD, alone, assert_same, model_for, pack, random_samples, scores, together, without
from tests.forward.vision.reference import Sample, cache_of, logits_alone, media_of
from tests.support.stack import DEVICE, STACK, families

pytestmark = pytest.mark.stacks
RESTARTS_AFTER_A_CACHE = STACK in ("tf-5.3", "tf-5.5")


@pytest.mark.parametrize("backend", ["sdpa", "flash", "varlen"])
@pytest.mark.parametrize("family", families("llama", "qwen3_vl", "qwen3_5"))
def test_a_mask_that_numbers_its_samples(family, backend, monkeypatch):
    model, samples = model_for(family, backend, monkeypatch), random_samples(3, 1, 4, 5)
    expected = alone(model_for(family), samples)
    rope_patch.apply(strict=True)
    batch = pack(samples[:3], samples[3:])
    batch["attention_mask"] = torch.tensor([[1, 1, 1, 2, 3, 3, 3, 3], [2, 2, 2, 2, 2, 0, 0, 0]], device=DEVICE)
    for variant in (batch, without(batch, "position_ids")):
        assert_same(together(model, variant, use_cache=False), expected)
    assert rope_patch.status().repairs["packed samples"] == 2


@pytest.mark.parametrize("marking", ["numbered mask", "3-row ids"])
@pytest.mark.parametrize("family", families("qwen2_5_vl", "qwen3_vl", "qwen3_5"))
def test_packed_images(family, marking):
    samples = [
        Sample(family).text(1).image(2, 3).text(2),
        Sample(family).text(1),
        Sample(family).video(2, 2, 2).text(1),
    ]
    model = model_for(family)
    expected = torch.cat([logits_alone(model, sample) for sample in samples])
    rope_patch.apply(strict=True)
    numbers = torch.tensor([[index + 1 for index, sample in enumerate(samples) for _ in sample.ids]], device=DEVICE)
    ids, positions = (
        [token for sample in samples for token in sample.ids],
        torch.cat([sample.positions for sample in samples], 1),
    )
    marks = {"attention_mask": numbers} if marking == "numbered mask" else {"position_ids": positions[:, None]}
    logits = model(input_ids=torch.tensor([ids], device=DEVICE), **marks, **media_of(samples)).logits
    torch.testing.assert_close(logits[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", families("qwen3_5"))
def test_padding_anywhere_in_a_row_changes_nothing(family):
    model = model_for(family, text_only=True)
    rope_patch.apply(strict=True)

    @settings(max_examples=12)
    @given(st.lists(st.lists(st.booleans(), min_size=9, max_size=9).filter(any), min_size=1, max_size=2), st.booleans())
    def check(mask, use_cache):
        mask = torch.tensor(mask, device=DEVICE)
        ids = torch.stack(random_samples(*[9] * len(mask))).masked_fill(~mask, PAD)
        batch = {"input_ids": ids, "attention_mask": mask.long(), "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        assert_same(together(model, batch, use_cache=use_cache), alone(model, [row[row != PAD] for row in ids]))

    check()
    assert rope_patch.status().repairs["holes in linear attention"]


def turn(model, cache, mask, tokens):
    """Adds left-padded tokens to the rows, and returns the logits, the cache and the whole mask."""
    ids = torch.stack(
        [torch.nn.functional.pad(row, (max(map(len, tokens)) - len(row), 0), value=PAD) for row in tokens]
    )
    mask = torch.cat([mask, (ids != PAD).long()], 1)
    output = model(ids, mask, (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :], cache, use_cache=True)
    return output.logits[:, -1], cache_of(output), mask


@pytest.mark.parametrize("family", families("qwen3_5"))
@torch.no_grad()
def test_a_batched_second_turn_is_right_or_refused(family):
    model, (a, b, c, d, e) = model_for(family, text_only=True), random_samples(5, 3, 4, 7, 1)
    expected = [
        torch.stack([model(torch.cat(row)[None]).logits[0, -1] for row in rows])
        for rows in (((a, c), (b, d)), ((a, c, e), (b, d, e)))
    ]
    rope_patch.apply(strict=True)
    _, *state = turn(model, None, torch.ones(2, 0, dtype=torch.long, device=DEVICE), [a, b])
    if RESTARTS_AFTER_A_CACHE:
        with pytest.raises(rope_patch.RopePatchError, match=r"transformers 5\.7 or later"):
            turn(model, *state, [c, d])
        return
    for tokens, logits in zip(([c, d], [e, e]), expected, strict=True):
        found, *state = turn(model, *state, tokens)
        torch.testing.assert_close(found, logits, atol=1e-3, rtol=0)
    # One token after padding leaves that padding in the convolution's state.
    _, *state = turn(model, *state, [e, c])
    with pytest.raises(rope_patch.RopePatchError, match="a row ended in padding"):
        turn(model, *state, [e, e])


@pytest.mark.parametrize("family", families("qwen3_5"))
def test_a_right_padded_batch_trains_but_is_not_continued(family):
    model, samples = model_for(family, text_only=True), random_samples(6, 3)
    expected, batch = alone(model, samples), pack(samples[:1], samples[1:])
    rope_patch.apply(strict=True)
    output = model(**batch, use_cache=True)
    assert_same(scores(model, output.logits[batch["input_ids"] != PAD]), expected)
    with pytest.raises(rope_patch.RopePatchError, match="Pad on the left"):
        model(batch["input_ids"][:, :1], past_key_values=cache_of(output))


@pytest.mark.skipif(STACK not in ("tf-5.5", "tf-5.17"), reason="the others crop the state too, or have no crop")
@torch.no_grad()
def test_a_cropped_cache_is_refused():
    import transformers

    model, ids = model_for("qwen3_5", text_only=True), random_samples(8)[0][None]
    rope_patch.apply(strict=True)
    cache = transformers.DynamicCache(config=model.config)
    getattr(cache, "activate_past_recording", int)()
    model(ids, past_key_values=cache)
    cache.crop(-2)
    with pytest.raises(rope_patch.RopePatchError, match="it was cropped"):
        model(ids[:, -1:], past_key_values=cache)
