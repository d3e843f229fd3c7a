"""Two samples in one row of Qwen3.5, in the one way that its full-attention layers understand."""

import torch

from rope_patch.testing import tiny_model

model = tiny_model("qwen3_5", text_only=True)
first, second = torch.arange(10, 16)[None], torch.arange(40, 45)[None]
positions = torch.cat([torch.arange(6), torch.arange(5)])[None]

packed = model(torch.cat([first, second], 1), position_ids=positions, use_cache=False).logits[:, 6:]
assert torch.allclose(packed, model(second).logits, atol=1e-4), "the first sample leaked into the second"
