"""Boundaries that are not there are not invented, and those that are there arrive, or the call says so."""

import functools
import sys

import pytest
import torch
from accelerate.big_modeling import _attach_context_parallel_hooks
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import rope_patch
from rope_patch._models import distributed
from rope_patch.ops import _varlen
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
from tests.support.models import entry
from tests.support.stack import DEVICE, families

pytestmark = pytest.mark.stacks


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("positions", [[0, 0, 1, 1], [0, 1, 2, 1], [0, 2, 3, 1], [0, 0, 0, 0]], ids=str)
@pytest.mark.parametrize("family", families("llama", "qwen3_vl", "qwen3_5"))
def test_positions_that_are_not_packing_get_the_unpatched_reading(family, positions, masked, caplog):
    model, ids = model_for(family), random_samples(4)[0][None]
    batch = {"input_ids": ids, "position_ids": torch.tensor([positions], device=DEVICE)}
    batch["attention_mask"] = torch.ones_like(ids) if masked else None
    expected = together(model, batch, use_cache=False)
    rope_patch.apply(strict=True)
    for _ in range(2):
        assert_same(together(model, batch, use_cache=False), expected)
    assert rope_patch.status().repairs == {}
    assert caplog.text.count("pass cu_seq_lens_q") == 1


@pytest.mark.parametrize("backend", ["sdpa", "varlen", "flash"])
def test_cu_seq_lens_may_count_only_the_unmasked_tokens(backend, monkeypatch):
    model, samples = model_for("llama", backend, monkeypatch), random_samples(3, 2, 4)
    expected = alone(model_for("llama"), samples)
    rope_patch.apply(strict=True)
    batch = pack(samples[:2], samples[2:], left=1)
    assert_same(together(model, batch, **offsets_of(samples), use_cache=False), expected)


def test_cu_seq_lens_as_a_list_is_refused():
    model = model_for("llama")
    rope_patch.apply(strict=True)
    with pytest.raises(rope_patch.RopePatchError, match="cu_seq_lens_q is a list"):
        model(random_samples(6)[0][None], cu_seq_lens_q=[0, 2, 6])


def context_parallel_hooks(model, monkeypatch):
    # On the layers, since accelerate refuses a whole model that has linear attention.
    _attach_context_parallel_hooks(model.model.layers)


def a_hook_with_a_mask_of_its_own(model, monkeypatch):
    def hook(layer, args, kwargs):
        length = kwargs["hidden_states"].shape[1]
        return args, {**kwargs, "attention_mask": torch.ones(1, 1, length, length, device=DEVICE).tril().bool()}

    model.model.layers[1].self_attn.register_forward_pre_hook(hook, with_kwargs=True)


def an_sdpa_that_drops_the_mask(model, monkeypatch):
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", lambda *a, **k: sdpa(*a[:4], None, **k))


def a_layer_of_another_make(model, monkeypatch):
    layer = model.model.layers[0]
    mixer = layer.linear_attn if hasattr(layer, "linear_attn") else layer.self_attn
    mixed = lambda states: states.cumsum(1) / 4  # noqa: E731
    mixer.forward = lambda hidden_states, **_: (
        mixed(hidden_states) if hasattr(layer, "linear_attn") else (mixed(hidden_states), None)
    )


CHANGES = [context_parallel_hooks, a_hook_with_a_mask_of_its_own, an_sdpa_that_drops_the_mask, a_layer_of_another_make]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("family", families("qwen3", "qwen3_5"))
def test_a_layer_that_ignores_its_boundaries_gets_one_sample_to_a_row(family, change, monkeypatch):
    model, samples = model_for(family, "varlen", monkeypatch, text_only=family == "qwen3_5"), random_samples(5, 1, 3)
    change(model, monkeypatch)
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    for batch in (pack(samples), without(pack(samples), "attention_mask")):
        assert_same(together(model, batch), expected)
    assert rope_patch.status().repairs == {"unpacked samples": 2}
    assert "unpacked" in entry("packing", family).detail


@pytest.mark.parametrize("change", CHANGES)
def test_with_several_ranks_it_is_refused_and_no_repair_is_claimed(change, monkeypatch):
    """A stand-in for the other ranks, which would not follow a second pass."""
    model = model_for("qwen3")
    change(model, monkeypatch)
    monkeypatch.setattr(distributed, "several_ranks", lambda: True)
    rope_patch.apply(strict=True)
    with pytest.raises(rope_patch.RopePatchError, match="Turn packing and padding_free off"):
        model(**pack(random_samples(5, 3)))
    assert rope_patch.status().repairs == {}


def test_a_hook_that_only_adds_to_the_mask_keeps_the_packed_row():
    model, samples = model_for("qwen3", "eager"), random_samples(5, 3)
    expected = alone(model, samples)
    add = lambda _, args, kwargs: (args, {**kwargs, "attention_mask": kwargs["attention_mask"] + 1})  # noqa: E731
    model.model.layers[0].self_attn.register_forward_pre_hook(add, with_kwargs=True)
    rope_patch.apply(strict=True)
    assert_same(together(model, pack(samples)), expected)
    assert rope_patch.status().repairs == {"packed samples": 1}


@pytest.mark.parametrize("family", families("qwen3_5"))
def test_an_imported_kernel_package_is_not_taken_for_the_bound_one(family, monkeypatch):
    model, samples = model_for(family, text_only=True), random_samples(5, 3)
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    for package in ("fla", "causal_conv1d"):
        monkeypatch.setitem(sys.modules, package, functools)
    row = without(pack(samples), "attention_mask")
    assert_same(together(model, row, **offsets_of(samples), use_cache=False), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "undo", [rope_patch.revert, lambda: rope_patch.apply(skip=["packing"])], ids=["revert", "skip"]
)
@pytest.mark.parametrize("family", families("qwen3_5"))
def test_patches_taken_out_before_a_checkpointed_backward_pass(family, undo, reentrant):
    model, samples = model_for(family, text_only=True).train(), random_samples(5, 3)
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    plain = model(**pack(samples), use_cache=False).logits[0]
    undo()
    assert_same(scores(model, plain), expected)

    rope_patch.apply(skip=[])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    checkpointed = model(**pack(samples), use_cache=False).logits[0]
    undo()
    with pytest.raises(rope_patch.RopePatchError, match=r"Call backward\(\) before revert"):
        scores(model, checkpointed)


@pytest.mark.parametrize("family", families("qwen3", "qwen3_5"))
def test_patches_put_in_before_a_checkpointed_backward_pass_wait_for_the_next_forward(family, triton_backend):
    model, batch = model_for(family).train(), without(pack(random_samples(5), left=2), "position_ids")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected, logits = together(model, batch, use_cache=False), model(**batch, use_cache=False).logits[0, 2:]
    rope_patch.apply(strict=True)
    assert_same(scores(model, logits), expected, tolerance=1e-5)


@pytest.mark.parametrize(
    ("elements", "calls"), [((9 + 256) * 64, [[0, 5, 9], [0, 3, 9]]), (133 * 64, [])], ids=["split", "sdpa"]
)
def test_no_varlen_call_outgrows_its_32_bit_indices(elements, calls, monkeypatch):
    """With the limit lowered to this model's size: 2 heads of 32, and 128 spare rows for each sample."""
    model, samples = model_for("llama", "varlen", monkeypatch, num_hidden_layers=1), random_samples(5, 4, 3, 6)
    monkeypatch.setattr(_varlen, "_MOST_ELEMENTS", elements)
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    assert_same(together(model, pack(samples), use_cache=False), expected)
    assert model.varlen_calls == calls


def test_the_limit_is_that_of_a_32_bit_index():
    tokens = 2**31 // (32 * 128) - 128 * 100
    assert _varlen.one_call_takes(tokens - 1, 100, 32, 128) and not _varlen.one_call_takes(tokens, 100, 32, 128)


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_layer_that_does_not_rotate_keeps_its_norms(use_cache, triton_backend, monkeypatch):
    from tests.forward.test_upstream_changes import rewrite

    rotation = "query_states, key_states = apply_rotary_pos_emb("
    rewrite(monkeypatch, "qwen3", "Qwen3Attention", rotation, f"if self.layer_idx == 0: {rotation}")
    model, batch = model_for("qwen3"), pack(random_samples(5))
    expected = together(model, batch)
    rope_patch.apply(strict=True)
    for _ in range(2):
        assert_same(together(model, batch, use_cache=use_cache), expected)
    assert "does not apply RoPE" in entry("qk_norm_rope", "qwen3").detail


def test_a_pipeline_stage_does_not_wait_for_the_layers_of_other_ranks():
    model = model_for("qwen3")
    placeholder = pytest.importorskip("transformers.distributed.pipeline_parallel").PipelineIdentityLayer
    model.model.layers[1] = placeholder()
    rope_patch.apply(strict=True)
    model(**pack(random_samples(3, 4)))
    assert rope_patch.status().repairs == {"packed samples": 1}
