"""Gemma 3 is given left-padded ids with the token types of a right-padded row, as GRPO does."""

import torch
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
config = Gemma3Config(
    vision_config={**sizes, "image_size": 8, "patch_size": 4},
    text_config={**sizes, "num_key_value_heads": 2, "vocab_size": 32, "head_dim": 8},
    mm_tokens_per_image=4,
    image_token_index=9,
)
torch.manual_seed(0)
model = Gemma3ForConditionalGeneration(config).eval()
input_ids = torch.tensor([[0, 0, 2, 9, 9, 9, 9, 5, 6]])
batch = {"input_ids": input_ids, "attention_mask": (input_ids != 0).long(), "pixel_values": torch.randn(1, 3, 8, 8)}
types = (input_ids == 9).long()
right, drifted = (model(**batch, token_type_ids=own).logits[0, 2:] for own in (types, types.roll(-2)))
assert torch.allclose(right, drifted, atol=1e-5), "the wrong tokens attend in both directions"
