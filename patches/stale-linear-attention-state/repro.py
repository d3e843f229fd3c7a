"""Add a token to a cached prompt that ends in padding. The answer must be right, or refused."""

import torch

from rope_patch import RopePatchError
from rope_patch.testing import tiny_model

model, ids = tiny_model("qwen3_5", text_only=True), torch.arange(10, 17)[None]
mask = torch.tensor([[1, 1, 1, 1, 0, 0, 1]])
expected = model(ids[:, mask[0].bool()]).logits[:, -1]
cache = model(ids[:, :6], attention_mask=mask[:, :6], use_cache=True).past_key_values

try:
    found = model(ids[:, 6:], attention_mask=mask, position_ids=torch.tensor([[4]]), past_key_values=cache).logits
except RopePatchError as error:
    assert "Pad on the left" in str(error)
else:
    assert torch.allclose(found[:, -1], expected, atol=1e-4), "the state held the padding"
