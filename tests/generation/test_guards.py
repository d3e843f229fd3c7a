"""`generate` gives the tokens of a plain call under checkpointing and chunked prefill, and names right padding."""

import copy

import pytest
import torch
from transformers import GenerationConfig

import rope_patch
from rope_patch._models.releases import cache_of
from rope_patch.testing import tiny_model
from tests.models.models import build
from tests.support.models import padded_batch
from tests.support.stack import DEVICE, STACK, families

IDS = torch.arange(5, 17, device=DEVICE)[None]
OPTIONS = {
    "max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "output_logits": True,
    "return_dict_in_generate": True, "suppress_tokens": list(range(256, 266)),
}  # fmt: skip


def logits(model, inputs, **options):
    return torch.stack(model.generate(**inputs, **OPTIONS, **options).logits)


@pytest.mark.stacks
@pytest.mark.parametrize("family", families("qwen3", "qwen3_vl"))
def test_generating_in_train_mode_with_checkpointing(family):
    model, batch = tiny_model(family).to(DEVICE), padded_batch(family)
    expected = logits(model, batch)
    model.train().gradient_checkpointing_enable()
    flags = [getattr(module, "gradient_checkpointing", None) for module in model.modules()]
    rope_patch.apply(strict=True)
    torch.testing.assert_close(logits(model, batch), expected, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="no_such_option"):
        logits(model, batch, no_such_option=1)
    assert model.training and flags == [getattr(module, "gradient_checkpointing", None) for module in model.modules()]


@pytest.mark.stacks
@pytest.mark.parametrize("family", families("qwen3", "qwen2_5_vl", "qwen3_vl"))
@torch.no_grad()
def test_a_chunked_prefill_gives_what_a_whole_one_does(family):
    model, plain = tiny_model(family).to(DEVICE), {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
    rope_patch.apply(strict=True)
    prompts = {
        "padded, with any images": dict(padded_batch(family)),
        "embeddings": {**plain, "input_ids": None, "inputs_embeds": model.get_input_embeddings()(IDS)},
        "positions": {**plain, "position_ids": 2 * IDS},
        "cached": {**plain, "past_key_values": cache_of(model(IDS[:, :4], use_cache=True))},
    }
    for name, prompt in prompts.items():
        found = logits(model, copy.deepcopy(prompt), prefill_chunk_size=3)
        torch.testing.assert_close(found, logits(model, prompt), rtol=0, atol=1e-4, msg=name)


@pytest.mark.stacks
@pytest.mark.parametrize("family", families("qwen3_5"))
def test_linear_attention_keeps_its_state_over_a_chunked_prefill(family, caplog):
    model = tiny_model(family, text_only=True).to(DEVICE)
    expected = logits(model, {"input_ids": IDS})
    unpatched_is_right = torch.allclose(logits(model, {"input_ids": IDS}, prefill_chunk_size=5), expected, atol=1e-4)
    rope_patch.apply(strict=True)
    torch.testing.assert_close(logits(model, {"input_ids": IDS}, prefill_chunk_size=5), expected, rtol=0, atol=1e-4)
    assert ("linear attention into chunks" not in caplog.text) == unpatched_is_right


@pytest.mark.stacks
@pytest.mark.skipif(STACK not in ("newest", "tf-5.17"), reason="the older ones cannot build the small models")
def test_other_recurrent_layers_generate_as_unpatched_and_their_chunks_are_named(caplog):
    mamba, options = build("mamba").to(DEVICE), {"max_new_tokens": 2, "do_sample": False}
    expected = mamba.generate(IDS, **options)
    rope_patch.apply(strict=True)
    assert torch.equal(mamba.generate(IDS, **options), expected) and "prefill_chunk_size" not in caplog.text
    build("jamba").to(DEVICE).generate(IDS, **options, prefill_chunk_size=5)
    assert "Leave out prefill_chunk_size" in caplog.text


@pytest.mark.stacks
def test_plain_text_is_still_cut_into_chunks_and_the_callers_options_stay(caplog):
    model, widths = tiny_model("qwen3").to(DEVICE), []
    model.model.norm.register_forward_hook(lambda _, inputs, output: widths.append(output.shape[1]))
    options = GenerationConfig(prefill_chunk_size=3, max_new_tokens=1)
    rope_patch.apply(strict=True)
    model.generate(IDS, options)
    assert max(widths) == 3 and "rope_patch:" not in caplog.text
    model.generate(inputs_embeds=model.get_input_embeddings()(IDS), generation_config=options)
    assert max(widths) == 12 and "inputs_embeds into chunks" in caplog.text
    assert options.prefill_chunk_size == 3


@pytest.mark.parametrize(
    ("mask", "selected", "notices"), [([1, 1, 0], "qwen3", 1), ([0, 1, 1], "qwen3", 0), ([1, 1, 0], "llama", 0)]
)
def test_a_prompt_that_ends_in_padding_is_named(mask, selected, notices, caplog):
    model = tiny_model("qwen3").to(DEVICE)
    rope_patch.apply(families=[selected])
    logits(model, {"input_ids": IDS[:, :3], "attention_mask": torch.tensor([mask], device=DEVICE)})
    assert caplog.text.count('padding_side = "left"') == notices
