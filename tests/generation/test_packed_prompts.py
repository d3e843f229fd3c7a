"""Boundaries beside a cache: generation, prefill and prefix tuning."""

import peft
import pytest
import torch
import transformers

import rope_patch
from rope_patch.testing import tiny_image, tiny_processor
from tests.forward.samples import alone, assert_same, model_for, pack, random_samples, together, without
from tests.support.stack import DEVICE, STACK, families

pytestmark = pytest.mark.stacks


def generated_logits(model, **inputs):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**inputs, **options).logits, 1)


@pytest.mark.parametrize(("lengths", "left"), [((7,), 0), ((7,), 3), ((7, 4), 0)], ids=["one", "one-padded", "two"])
@pytest.mark.parametrize("family", families("qwen3_5"))
def test_flash_generates_and_trains_as_sdpa_does_unpadded(family, lengths, left, monkeypatch):
    reference, samples = model_for(family, text_only=True), random_samples(*lengths)
    expected = torch.cat([generated_logits(reference, input_ids=sample[None]) for sample in samples])
    trained = alone(reference, samples)
    rope_patch.apply(strict=True)

    model = model_for(family, "flash", monkeypatch, text_only=True)
    ids = torch.stack([torch.nn.functional.pad(s, (left + max(lengths) - len(s), 0), value=256) for s in samples])
    batch = {"input_ids": ids, "attention_mask": (ids != 256).long()}
    torch.testing.assert_close(generated_logits(model, **batch), expected, atol=1e-3, rtol=0)
    assert_same(together(model, batch), trained)
    assert model.config._attn_implementation == "flash_attention_2"


@pytest.mark.parametrize("family", families("qwen3_vl", "qwen3_5"))
def test_flash_generates_from_an_image(family, monkeypatch):
    text = "a<|vision_start|><|image_pad|><|vision_end|>b"
    inputs = tiny_processor(family)(text=[text], images=[tiny_image(family, 2, 3)], return_tensors="pt").to(DEVICE)
    rope_patch.apply(strict=True)
    expected = generated_logits(model_for(family), **inputs)
    actual = generated_logits(model_for(family, "flash", monkeypatch), **inputs)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@torch.no_grad()
def test_a_packed_row_fed_in_two_parts(backend, static):
    model, samples = model_for("llama", backend), random_samples(5, 3, 2)
    expected = torch.cat([model(sample[None]).logits for sample in samples], 1)
    rope_patch.apply(strict=True)
    cache = transformers.StaticCache(model.config, max_cache_len=16) if static else transformers.DynamicCache()
    ids, positions, mask = pack(samples).values()
    parts = [model(ids[:, a:b], mask[:, :b], positions[:, a:b], cache).logits for a, b in ((0, 3), (3, 10))]
    torch.testing.assert_close(torch.cat(parts, 1), expected, atol=1e-4, rtol=0)


def with_prefix(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).to(DEVICE)


@pytest.mark.skipif(not hasattr(peft.PeftType, "CARTRIDGE"), reason="this PEFT drops position ids with a prefix")
def test_every_packed_sample_sees_a_tuned_prefix():
    model, samples = with_prefix(model_for("llama")), random_samples(4, 1, 3)
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    assert_same(together(model, pack(samples)), expected)
    assert_same(together(model, without(pack(samples), "attention_mask")), expected)


def test_flash_refuses_packing_behind_a_cache(monkeypatch):
    model = model_for("llama", "flash", monkeypatch)
    rope_patch.apply(strict=True)
    cache = model(random_samples(3)[0][None]).past_key_values
    ids, positions, _ = pack(random_samples(2, 2)).values()
    with pytest.raises(rope_patch.RopePatchError, match="cache already holds 3 tokens"):
        model(ids, None, positions + 3, cache)


@pytest.mark.skipif(STACK != "newest" or DEVICE != "cpu", reason="its settings differ from release to release")
@pytest.mark.parametrize("family", families("llama", "qwen2_5_vl", "qwen3_vl", "glm4v"))
def test_continuous_batching_is_left_alone(family):
    model, prompts = model_for(family), [sample.tolist() for sample in random_samples(3, 1, 5)]
    settings = transformers.GenerationConfig(max_new_tokens=3, do_sample=False)
    blocks = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)

    def answers():
        results = model.generate_batch(prompts, settings, continuous_batching_config=blocks, progress_bar=False)
        return sorted(result.generated_tokens for result in results.values())

    expected = answers()
    rope_patch.apply(strict=True)
    assert answers() == expected
    assert list(map(len, expected)) == [3, 3, 3]
    assert rope_patch.status().repairs == {}
