"""Each family, on the real kernels, gives the unpatched logits, gradients and greedy tokens."""

import peft
import pytest
import torch

import rope_patch
from rope_patch._models import FAMILIES
from rope_patch.testing import tiny_model
from tests.support.kernels import count_launches
from tests.support.models import KERNEL_PATCHES, apply_only, assert_same, greedy, logits_and_gradients, padded_batch
from tests.support.stack import DEVICE, STACK, families

pytestmark = pytest.mark.stacks
MAIN_FAMILIES = families("llama", "qwen3", "qwen3_vl", "qwen2_5_vl", "qwen3_5", "deepseek_v3")


def apply():
    # Older releases get some of these inputs' positions wrong, so there the patched results are meant to differ.
    return rope_patch.apply(strict=True) if STACK == "newest" else apply_only(KERNEL_PATCHES, strict=True)


def text_kernel(family):
    return "norm_rope" if FAMILIES[family].qk_norm else "latent" if FAMILIES[family].latent_attention else "rope"


def compare(model, batch, run=None, tolerance=2e-4):
    unpatched = logits_and_gradients(model, batch, run)
    apply()
    with count_launches() as launches:
        assert_same(logits_and_gradients(model, batch, run), unpatched, tolerance)
    return launches


@pytest.mark.parametrize("family", families())
def test_full_training(family):
    row = FAMILIES[family]
    launches = compare(tiny_model(family).to(DEVICE).train(), padded_batch(family, "right"))
    layers = 1 if row.linear_attention else 2
    expected = {"norm_rope": layers, "norm_rope_backward": layers} if row.qk_norm else {text_kernel(family): 2 * layers}
    if row.multimodal_model:
        expected["rope"] = expected.get("rope", 0) + 4
    assert launches == expected


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_lora_with_checkpointing_and_eager_attention(family):
    model = tiny_model(family, attention="eager").to(DEVICE).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    targets = ["q_proj", "q_b_proj", "k_proj", "v_proj", "qkv"]
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    assert compare(model, padded_batch(family))[text_kernel(family)]


@pytest.mark.parametrize("family", families("qwen3", "qwen3_vl", "qwen3_5"))
def test_norms_in_modules_to_save_are_called_and_trained(family):
    config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["q_norm", "k_norm"])
    model = peft.get_peft_model(tiny_model(family).to(DEVICE).train(), config)
    launches = compare(model, padded_batch(family, images=False))
    assert launches["rope"] and not launches["norm_rope"]
    assert any("q_norm.modules_to_save" in name and w.grad is not None for name, w in model.named_parameters())


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_greedy_generation(family, cache):
    model, batch = tiny_model(family).to(DEVICE), padded_batch(family)
    options = {"cache_implementation": "static", "disable_compile": True} if cache == "static" else {}
    try:
        unpatched = greedy(model, batch, **options)
    except Exception as error:
        if cache == "dynamic" or STACK == "newest":
            raise
        pytest.skip(f"unpatched code has no working static cache here: {error}")
    apply()
    with count_launches() as launches:
        assert greedy(model, batch, **options) == unpatched
    assert launches[text_kernel(family)] >= 3


@pytest.mark.parametrize("family", families("qwen3_5", "qwen3_5_moe"))
def test_text_only_class(family):
    model = tiny_model(family, text_only=True).to(DEVICE).train()
    assert compare(model, padded_batch(family, images=False))["norm_rope"] == 1


@pytest.mark.parametrize("interleave", [True, False])
def test_deepseek_with_yarn(interleave):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    yarn |= {"mscale": 1.0, "mscale_all_dim": 0.5}
    model = tiny_model("deepseek_v3", rope_interleave=interleave, rope_parameters=yarn).to(DEVICE)
    batch = padded_batch("deepseek_v3")
    unpatched_tokens = greedy(model, batch)
    assert compare(model, batch) == {"latent" if interleave else "rope": 4}
    assert greedy(model, batch) == unpatched_tokens


@pytest.mark.parametrize("family", families("llama", "qwen3", "qwen3_5"))
def test_autocast_with_fp32_weights(family):
    model = tiny_model(family).to(DEVICE).train()
    run = torch.autocast(DEVICE, torch.float16)(model)
    # No padding: there, some releases' linear attention gives NaN in fp16 unpatched.
    longest_row = {name: rows[1:] for name, rows in padded_batch(family, images=False).items()}
    assert compare(model, longest_row, run, tolerance=0.03)[text_kernel(family)]


@pytest.mark.parametrize("family", families("llama", "qwen3"))
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_table_that_is_too_short_is_refused(family, backend, monkeypatch):
    monkeypatch.setenv("ROPE_PATCH_BACKEND", backend)
    layer = tiny_model(family).to(DEVICE).model.layers[0].self_attn
    table = torch.ones(1, 1, 32, device=DEVICE)
    apply()
    with pytest.raises(rope_patch.RopePatchError, match=r"1 positions.* 4 tokens"):
        layer(torch.ones(1, 4, 64, device=DEVICE), position_embeddings=(table, table), attention_mask=None)


def test_the_torch_back_end_gives_the_unpatched_bits(monkeypatch):
    monkeypatch.setenv("ROPE_PATCH_BACKEND", "torch")
    assert not compare(tiny_model("qwen3").to(DEVICE), padded_batch("qwen3"), tolerance=0)
