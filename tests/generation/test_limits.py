"""On releases that misplace a LLaVA-style model's images in `generate`, a notice says so."""

import pytest
import torch
import transformers

import rope_patch
from tests.support.stack import STACK

pytestmark = pytest.mark.stacks

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.tensor([[5, 6, 7, 1, 8, 1, 9]])
OPTIONS = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}


@pytest.mark.parametrize("call", ["several answers", "cached prefix"])
def test_llava_is_right_or_gets_a_notice(call, caplog):
    torch.manual_seed(0)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SIZES, image_size=4, patch_size=4),
        text_config=transformers.LlamaConfig(**SIZES, vocab_size=32, initializer_range=0.3),
        image_token_index=1,
        vision_feature_layer=-1,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    inputs = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS), "pixel_values": torch.randn(2, 3, 4, 4)}
    expected = model(**inputs).logits[0, -1]
    rope_patch.apply(strict=True)
    if call == "several answers":
        more = {"do_sample": True, "num_return_sequences": 2}
    else:
        more = {"past_key_values": model(input_ids=IDS[:, :3], use_cache=True).past_key_values}
    found = model.generate(**inputs, **OPTIONS, **more).logits[0][0]
    is_warned = "upgrade to transformers 5.27" in caplog.text
    assert is_warned or torch.allclose(found, expected, atol=1e-5)
    assert is_warned == (STACK != "newest")
