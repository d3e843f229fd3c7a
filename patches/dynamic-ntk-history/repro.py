"""Score the same 16 and 64 tokens before and after a call of 256, on a model with a limit of 32."""

import torch

from rope_patch.testing import tiny_model

model = tiny_model("llama", max_position_embeddings=32, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
ids = torch.arange(256)[None]

fresh = {length: model(ids[:, :length]).logits for length in (16, 64)}
for length, first in fresh.items():
    model(ids)
    second = model(ids[:, :length]).logits
    assert torch.equal(first, second), f"an earlier call changed the logits by {(first - second).abs().max():.2f}"
