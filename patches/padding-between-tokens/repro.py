"""Two turns of a conversation, with padding between them."""

import torch

from rope_patch.testing import tiny_model

model, ids = tiny_model("qwen3_5", text_only=True), torch.arange(10, 18)[None]
mask = torch.tensor([[1, 1, 1, 0, 0, 1, 1, 1], [1] * 8])
real = mask[0].bool()

padded = model(ids.repeat(2, 1), attention_mask=mask, position_ids=mask.cumsum(1) - 1, use_cache=False).logits
assert torch.allclose(padded[0, real], model(ids[:, real]).logits[0], atol=1e-4), "the padding changed the logits"
