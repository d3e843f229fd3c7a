"""Two samples in one row, told apart only by their numbers in the mask."""

import torch

from rope_patch.testing import tiny_model

model, ids = tiny_model("qwen3"), torch.arange(10, 18)[None]
mask = torch.tensor([[1, 1, 1, 2, 2, 2, 2, 0]])

packed = model(ids, attention_mask=mask, use_cache=False).logits[:, 3:7]
assert torch.allclose(packed, model(ids[:, 3:7]).logits, atol=1e-4), "the second sample saw the first"
