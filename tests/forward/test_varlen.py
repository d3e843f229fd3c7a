"""When the varlen kernel takes over from sdpa, and what the report says when it does not."""

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import rope_patch
from rope_patch.testing import tiny_image, tiny_processor
from tests.forward.kernels import watch_varlen
from tests.forward.samples import alone, assert_same, model_for, pack, random_samples, scores, together, without
from tests.support.stack import DEVICE, families

pytestmark = pytest.mark.stacks


def detail(patch, family):
    return next(e.detail for e in rope_patch.status().entries if (e.name, e.target) == (patch, family))


def tower_scores(model, family, sizes=((3, 5), (1, 1), (4, 2))):
    images = tiny_processor(family).image_processor([tiny_image(family, *size) for size in sizes], return_tensors="pt")
    output = model.model.visual(images["pixel_values"].to(DEVICE, model.dtype), images["image_grid_thw"].to(DEVICE))
    features = getattr(output, "pooler_output", output)
    return scores(model, features[0] if isinstance(features, tuple) else features)


@pytest.mark.parametrize("family", families("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"))
def test_a_tower_makes_one_call_a_layer(family, monkeypatch):
    model = model_for(family, "varlen", monkeypatch)
    expected = tower_scores(model, family)
    rope_patch.apply(strict=True)
    assert_same(tower_scores(model, family), expected)
    assert len(model.varlen_calls) == 2
    assert model.varlen_calls[1] == [0, 60, 64, 96]
    assert model.config.vision_config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("family", "config", "mask", "calls"),
    [
        ("llama", {}, ["00111", "11111"], [[0, 3, 8]]),
        ("qwen3_vl", {}, ["01100", "00000", "11111"], [[0, 3, 4], [0, 2, 7]]),
        ("deepseek_v3", {}, ["11110", "10000"], [[0, 2, 7], [0, 4, 5]]),
        ("mistral", {"sliding_window": 2}, ["01111", "11111"], [[0, 4, 9]]),
        ("mistral", {"sliding_window": 2}, ["11100", "11111"], []),
        ("llama", {}, ["11011", "11111"], []),
    ],
)
def test_padded_rows_equal_unpatched_at_the_padding_too(family, config, mask, calls, monkeypatch):
    model = model_for(family, "varlen", monkeypatch, **config)
    mask = torch.tensor([list(map(int, row)) for row in mask], device=DEVICE)
    batch = {"input_ids": torch.stack(random_samples(*[5] * len(mask))), "attention_mask": mask}
    batch["position_ids"] = torch.arange(5, device=DEVICE).expand_as(mask)
    expected = scores(model, model(**batch).logits)
    rope_patch.apply(strict=True)
    assert_same(scores(model, model(**batch).logits), expected)
    assert model.varlen_calls == calls * 2
    assert rope_patch.status().repairs == {}


@pytest.mark.parametrize(
    ("rows", "length", "side", "calls"),
    [(8, 64, "left", 0), (1, 2048, "left", 0), (8, 2048, "left", 1), (8, 2048, "right", 0), (4, 4096, "right", 2)],
)
def test_only_large_padded_batches_take_the_kernel(rows, length, side, calls, monkeypatch):
    model, seen = model_for("llama", num_hidden_layers=1), watch_varlen(monkeypatch, at_any_size=False)
    mask = (torch.arange(length, device=DEVICE) >= length - 5).long().expand(rows, -1)
    mask = mask.flip(1) if side == "right" else mask
    rope_patch.apply(strict=True)
    with torch.no_grad():
        model(mask, attention_mask=mask, position_ids=mask.cumsum(1))
    assert len(seen) == calls


def test_plain_rows_and_generation_keep_sdpa(monkeypatch):
    model = model_for("llama", "varlen", monkeypatch)
    rope_patch.apply(strict=True)
    model(**pack(random_samples(4), random_samples(4)))
    model.generate(**without(pack(random_samples(4), left=2), "position_ids"), max_new_tokens=2)
    assert model.varlen_calls == []


def with_a_mask_hook(model, monkeypatch):
    def hook(layer, args, kwargs):
        assert kwargs["attention_mask"].ndim == 4

    model.model.layers[1].self_attn.register_forward_pre_hook(hook, with_kwargs=True)


def with_another_sdpa(model, monkeypatch):
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", lambda *args, **kwargs: sdpa(*args, **kwargs))


@pytest.mark.parametrize(
    ("config", "prepare", "options", "reason"),
    [
        ({"attention_dropout": 1e-9}, lambda model, _: model.train(), {}, "with attention dropout"),
        ({"head_dim": 20}, None, {}, "for heads of 20 channels"),
        ({}, None, {"output_attentions": True}, "with output_attentions"),
        ({}, with_a_mask_hook, {}, "where other code sees the attention mask"),
        ({}, with_another_sdpa, {}, "where another library has replaced it"),
    ],
)
def test_sdpa_is_kept_and_the_report_says_why(config, prepare, options, reason, monkeypatch):
    model, samples = model_for("llama", "varlen", monkeypatch, **config), random_samples(3, 4)
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    if prepare:
        prepare(model, monkeypatch)
    assert_same(together(model, pack(samples), **options), expected)
    assert model.varlen_calls == []
    assert detail("varlen_packing", "llama") == f"sdpa is kept {reason}"


def test_fp32_or_a_cpu_keeps_sdpa():
    model = model_for("qwen2_5_vl")
    rope_patch.apply(strict=True)
    model(**pack(random_samples(3, 4)))
    tower_scores(model, "qwen2_5_vl")
    reason = "sdpa is kept " + ("in torch.float32" if DEVICE == "cuda" else "off NVIDIA GPUs")
    assert detail("varlen_packing", "qwen2_5_vl") == detail("varlen_vision", "qwen2_5_vl") == reason


def test_an_older_torch_keeps_sdpa(monkeypatch):
    model, samples = model_for("llama"), random_samples(3, 4)
    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", lambda q, k, v, is_causal=False: None)
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    assert_same(together(model, pack(samples)), expected)
    assert "has no usable varlen attention" in detail("varlen_packing", "llama")


@pytest.mark.parametrize("skipped", ["varlen_packing", "packing"])
def test_skipping(skipped, monkeypatch):
    model = model_for("llama", "varlen", monkeypatch)
    rope_patch.apply(strict=True, skip=[skipped])
    model(**pack(random_samples(3, 4)))
    assert model.varlen_calls == []
    assert not any(e.name == "varlen_packing" and e.state == "active" for e in rope_patch.status().entries)
