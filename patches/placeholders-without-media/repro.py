"""LLaVA is trained on image placeholders, and given no pixels."""

import torch
from transformers import LlavaConfig, LlavaForConditionalGeneration

from rope_patch import RopePatchError

sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
config = LlavaConfig(vision_config=sizes, text_config={**sizes, "vocab_size": 32}, image_token_index=9)
input_ids = torch.tensor([[1, 9, 9, 9, 9, 5, 6]])
try:
    LlavaForConditionalGeneration(config).train()(input_ids=input_ids, labels=input_ids).loss.backward()
except RopePatchError:
    pass
else:
    raise AssertionError("the model trained without its image")
