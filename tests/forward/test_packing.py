"""Each packed sample scores as it does alone unpatched, in logits and gradients."""

import functools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import rope_patch
from tests.forward.samples import (
    alone,
    assert_same,
    model_for,
    offsets_of,
    pack,
    random_samples,
    scores,
    together,
    without,
)
from tests.support.stack import DEVICE, families

BACKENDS = ["sdpa", "eager", "flash", "varlen"]
MAIN = families("llama", "qwen2_5_vl", "qwen3_vl", "qwen3_5")


@functools.cache
def scores_alone(family, *lengths):
    """Call it before `apply`."""
    return alone(model_for(family), random_samples(*lengths))


@pytest.mark.stacks
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", families())
def test_every_way_of_packing(family, backend, monkeypatch):
    model = model_for(family, backend, monkeypatch)
    samples = random_samples(5, 1, 2, 1, 7)
    expected = scores_alone(family, 5, 1, 2, 1, 7)
    rope_patch.apply(strict=True)

    row, rows = pack(samples), pack(samples[:3], samples[3:])
    assert_same(together(model, without(row, "attention_mask")), expected)
    assert_same(together(model, row, use_cache=False), expected)
    assert_same(together(model, without(rows, "attention_mask"), **offsets_of(samples), use_cache=False), expected)
    assert_same(together(model, pack(samples[:2], samples[2:], left=2)), expected)
    if backend == "varlen":
        attention_layers = 1 if family.startswith("qwen3_5") else 2
        assert model.varlen_calls == [[0, 5, 6, 8, 9, 16]] * 4 * attention_layers


@pytest.mark.parametrize("backend", ["sdpa", "varlen"])
@pytest.mark.parametrize("family", families("qwen3", "qwen3_5"))
def test_random_lengths(family, backend, monkeypatch):
    model = model_for(family, backend, monkeypatch)
    rope_patch.apply(strict=True)

    @settings(max_examples=6)
    @given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=1, max_size=2), st.integers(0, 2))
    @example([[1, 1, 1]], 0)
    @example([[63, 1, 70]], 0)  # across the chunks of linear attention
    def check(lengths, left):
        rows = [random_samples(*row) for row in lengths]
        samples = [sample for row in rows for sample in row]
        # Position ids that are all zero do not say that a row is packed.
        told = offsets_of(samples) if any(max(row) == 1 for row in lengths) else {}
        assert_same(together(model, pack(*rows, left=left), **told), alone(model, samples))

    check()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "config"),
    [("mistral", {}), ("qwen3", {"use_sliding_window": True, "max_window_layers": 1})],
    ids=["all-layers", "one-layer"],
)
@pytest.mark.stacks
def test_sliding_windows(family, config, backend, monkeypatch):
    model = model_for(family, backend, monkeypatch, sliding_window=3, **config)
    samples = random_samples(7, 2, 6)
    expected = alone(model_for(family, sliding_window=3, **config), samples)
    rope_patch.apply(strict=True)
    assert_same(together(model, pack(samples)), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backend", ["varlen", "flash"])
@pytest.mark.parametrize("family", families("qwen3", "qwen3_5"))
@pytest.mark.stacks
def test_checkpointed_layers_keep_their_own_batch(family, backend, reentrant, monkeypatch):
    model = model_for(family, backend, monkeypatch).train()
    first, second = random_samples(3, 6), random_samples(7, 2)
    expected = alone(model_for(family), first + second)
    rope_patch.apply(strict=True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    logits = [model(**pack(samples), use_cache=False).logits[0] for samples in (first, second)]
    assert_same(scores(model, torch.cat(logits)), expected)


@pytest.mark.parametrize("backend", ["sdpa", "flash"])
@pytest.mark.parametrize("family", MAIN)
@pytest.mark.stacks
def test_an_offset_or_a_gap_is_no_boundary(family, backend, monkeypatch):
    ids = random_samples(6)[0][None]
    batch = {"input_ids": ids, "position_ids": torch.tensor([[3, 4, 9, 10, 10, 20]], device=DEVICE)}
    expected = together(model_for(family), batch, attention_mask=torch.ones_like(ids))
    rope_patch.apply(strict=True)
    assert_same(together(model_for(family, backend, monkeypatch), batch, use_cache=False), expected)


@pytest.mark.parametrize("backend", ["sdpa", "flash"])
@pytest.mark.parametrize("family", families("qwen2_5_vl", "qwen3_vl", "qwen3_5"))
@pytest.mark.stacks
def test_multimodal_rows_are_no_boundary(family, backend, monkeypatch):
    ids = random_samples(7)[0][None]
    rows = torch.tensor([[0, 1, 1, 1, 1, 3, 4], [0, 1, 1, 2, 2, 3, 4], [0, 1, 2, 1, 2, 3, 4]], device=DEVICE)
    batch = {"input_ids": ids, "position_ids": rows[:, None]}
    expected = together(model_for(family), batch, attention_mask=torch.ones_like(ids))
    rope_patch.apply(strict=True)
    assert_same(together(model_for(family, backend, monkeypatch), batch, use_cache=False), expected)


@pytest.mark.parametrize("family", MAIN)
def test_boundaries_from_offsets_alone(family):
    model, samples = model_for(family), random_samples(4, 1, 6)
    expected = alone(model_for(family), samples)
    rope_patch.apply(strict=True)
    assert_same(together(model, {"input_ids": torch.cat(samples)[None]}, **offsets_of(samples)), expected)


def test_a_users_own_mask_is_left_alone():
    model, batch = model_for("llama"), pack(random_samples(3, 4))
    batch["attention_mask"] = torch.ones(1, 1, 7, 7, dtype=torch.bool, device=DEVICE).tril()
    expected = together(model, batch)
    rope_patch.apply(strict=True)
    assert_same(together(model, batch), expected)
    assert rope_patch.status().repairs == {}


@pytest.mark.parametrize("family", families("qwen3_5"))
@pytest.mark.stacks
def test_linear_attention_restarts_under_a_users_own_mask(family):
    model, samples = model_for(family), random_samples(3, 4)
    expected = alone(model_for(family), samples)
    rope_patch.apply(strict=True)
    mask = torch.block_diag(torch.ones(3, 3), torch.ones(4, 4)).tril().bool().to(DEVICE)
    assert_same(together(model, {**pack(samples), "attention_mask": mask[None, None]}), expected)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 3, 6, 11], r"runs from 0 to 11, but the batch has 2 x 6 = 12 tokens"),
        ([0, 6, 14], "runs from 0 to 14"),
        ([2, 6, 12], "runs from 2 to 12"),
        ([0, 6, 4, 12], "falls from 6 to 4"),
        ([0, 4, 12], "no boundary at 6, where row 1 begins"),
        ([[0, 6, 12]], "one row of integers"),
    ],
)
def test_offsets_that_do_not_add_up(offsets, message):
    model = model_for("llama")
    rope_patch.apply(strict=True)
    with pytest.raises(rope_patch.RopePatchError, match=message):
        model(torch.stack(random_samples(6, 6)), cu_seq_lens_q=torch.tensor(offsets, device=DEVICE))


def test_key_offsets_must_match():
    model, samples = model_for("llama"), random_samples(2, 4)
    rope_patch.apply(strict=True)
    offsets = {**offsets_of(samples), "cu_seq_lens_k": offsets_of(samples[::-1])["cu_seq_lens_k"]}
    with pytest.raises(rope_patch.RopePatchError, match="cu_seq_lens_k differs"):
        model(**pack(samples), **offsets)


@pytest.mark.stacks
def test_a_repair_is_counted_only_where_unpatched_code_is_wrong():
    model, samples = (
        model_for("qwen3", sliding_window=3, use_sliding_window=True, max_window_layers=1),
        random_samples(3, 4),
    )
    rope_patch.apply(strict=True)
    model(**without(pack(samples), "attention_mask"), use_cache=False)
    model(**pack(samples[:1], samples[1:], left=2))
    assert rope_patch.status().repairs == {}
    model(**pack(samples))
    assert rope_patch.status().repairs == {"packed samples": 1}
