"""Two samples in one row, told apart by restarting position ids."""

import torch

from rope_patch.testing import tiny_model

model = tiny_model("qwen3")
first, second = torch.arange(10, 16)[None], torch.arange(40, 45)[None]
ids = torch.cat([first, second], 1)
positions = torch.cat([torch.arange(6), torch.arange(5)])[None]

alone = model(second).logits
for options in ({}, {"use_cache": False, "attention_mask": torch.ones_like(ids)}):
    packed = model(ids, position_ids=positions, **options).logits[:, 6:]
    assert torch.allclose(packed, alone, atol=1e-4), "the second sample saw the first"
