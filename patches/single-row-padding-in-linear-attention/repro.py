"""One left-padded prompt through Qwen3.5."""

import torch

from rope_patch.testing import tiny_model

model = tiny_model("qwen3_5", text_only=True)
ids = torch.arange(10, 16)[None]
# The padding token's embedding is zero only until the model is trained.
padded = torch.cat([torch.full((1, 3), 99), ids], 1)
mask = (padded != 99).long()

logits = model(padded, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, 3:]
assert torch.allclose(logits, model(ids).logits, atol=1e-4), "the padding changed the logits"
