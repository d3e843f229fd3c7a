"""The table is long enough in training, prefill and decoding, and the plugin comes and goes cleanly."""

import copy

import pytest
import torch

import rope_patch
from tests.integrations.unsloth.models import (
    TOLERANCE,
    YARN,
    error,
    gradients,
    load,
    logits,
    positions,
    save,
    table_rows,
    tokens,
    unpatched,
)
from tests.integrations.unsloth.session import ON_GPU, unsloth


def test_table_grows_up_front(tmp_path, caplog):
    rope_patch.apply(strict=True)
    model = load(save(tmp_path, limit=100_000), 40_000)
    assert table_rows(model) >= 40_000
    rope_patch.apply(model, max_seq_length=70_000)
    assert table_rows(model) >= 70_000
    assert "Unsloth cuts inputs at 40,000 tokens" in caplog.text


def test_growth_is_geometric(tmp_path):
    rope_patch.apply(strict=True)
    model, sizes = load(save(tmp_path)), set()
    for stop in range(10_000, 130_000, 10_000):
        logits(model, tokens(2), position_ids=positions(stop - 2, stop))
        assert stop <= table_rows(model) < 2 * stop
        sizes.add(table_rows(model))
    assert len(sizes) == 4


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_training_on_a_table_grown_in_inference_mode(tmp_path, family):
    rope_patch.apply(strict=True)
    model, ids = load(save(tmp_path, family, rope=YARN)), tokens(6)
    inputs = {"position_ids": positions(60, 90, 5), "attention_mask": torch.ones_like(ids)}
    with torch.inference_mode():
        logits(model, ids, **inputs)
    assert not model.model.rotary_emb.multi_gpu_cos_cached[0].is_inference()
    pairs = zip(gradients(model, ids, **inputs), gradients(unpatched(tmp_path, family), ids, **inputs), strict=True)
    assert max(error(*pair) for pair in pairs) < TOLERANCE


def test_checkpointed_backward_after_the_table_has_changed(tmp_path):
    rope_patch.apply(strict=True)
    model, ids = load(save(tmp_path, rope={"rope_type": "dynamic", "factor": 4.0})), tokens(6)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()

    def longer_forward_in_between(*_):
        hook.remove()
        with torch.no_grad():
            model(input_ids=ids, position_ids=positions(900, 906))

    hook = model.register_forward_hook(longer_forward_in_between)
    inputs = {"position_ids": positions(100, 106)}
    assert error(gradients(model, ids, **inputs)[1], gradients(unpatched(tmp_path), ids, **inputs)[1]) < TOLERANCE


@pytest.mark.parametrize("rope", [YARN, {"rope_type": "dynamic", "factor": 4.0}], ids=["yarn", "dynamic"])
def test_decoding_across_the_edge(tmp_path, rope):
    rope_patch.apply(strict=True)
    ids = tokens(9)

    @torch.no_grad()
    def decode(model):
        output, steps = model.eval()(input_ids=ids[:, :4], position_ids=positions(58, 62), use_cache=True), []
        for index in range(4, 9):
            step = {"input_ids": ids[:, index, None], "position_ids": positions(58 + index, 59 + index)}
            output = model(**step, past_key_values=output.past_key_values, use_cache=True, return_dict=True)
            steps.append(output.logits.clone())
        return torch.cat(steps)

    assert error(decode(load(save(tmp_path, rope=rope))), decode(unpatched(tmp_path))) < TOLERANCE


@pytest.mark.parametrize("start", [-1, 2**24])
def test_positions_that_no_table_holds_are_refused(tmp_path, start):
    rope_patch.apply(strict=True)
    with pytest.raises(rope_patch.RopePatchError, match="must be from 0 to 16,777,215"):
        logits(load(save(tmp_path)), tokens(2), position_ids=positions(start, start + 2))


@pytest.mark.parametrize("length", [0, 4096.0, 10**9])
def test_the_loader_refuses_a_bad_length(tmp_path, length):
    rope_patch.apply(strict=True)
    with pytest.raises(rope_patch.RopePatchError, match="max_seq_length must be an integer"):
        load(save(tmp_path), length)


def test_revert_gives_unsloths_own_numbers_and_a_copy_works(tmp_path):
    model, ids = load(save(tmp_path, rope=YARN)), tokens(6)
    before, keys = logits(model, ids), list(model.state_dict())
    rope_patch.apply(model, strict=True)
    assert list(model.state_dict()) == keys
    assert error(logits(copy.deepcopy(model), ids), logits(unpatched(tmp_path), ids)) < TOLERANCE
    rope_patch.revert()
    assert error(logits(model, ids), before) < 2e-3


def test_report_says_who_runs_the_layers(tmp_path):
    rope_patch.apply(strict=True)
    for _ in range(2):  # each load overwrites the forwards again
        load(save(tmp_path))
        states = {entry.name: entry.state for entry in rope_patch.status().entries if entry.target.endswith("qwen3")}
        assert (states["unsloth_rotary_table"], states["rope"], states["packing"]) == ("active", "replaced", "replaced")


def test_a_release_that_keeps_its_table_otherwise_is_reported(monkeypatch):
    monkeypatch.delattr(unsloth.models.llama.LlamaRotaryEmbedding, "_set_cos_sin_cache")
    with pytest.raises(rope_patch.RopePatchError, match=r"unsloth_rotary_table.*has no _set_cos_sin_cache"):
        rope_patch.apply(strict=True)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_host_syncs_do_not_grow_with_the_layers(tmp_path):
    def added_syncs(layers):
        model, ids = load(save(tmp_path / str(layers), num_hidden_layers=layers)), tokens(8)
        counts = []
        for switch in (rope_patch.revert, lambda: rope_patch.apply(model)):
            switch()
            logits(model, ids, position_ids=positions(0, 8))
            with torch.profiler.profile() as profile:
                logits(model, ids, position_ids=positions(0, 8))
            counts.append(sum(event.name == "cudaStreamSynchronize" for event in profile.events()))
        return counts[1] - counts[0]

    assert added_syncs(6) <= added_syncs(1) <= 2
