"""Score 10 tokens alone and beside a row of 40, on a model with a limit of 16."""

import torch

from rope_patch.testing import tiny_model

model = tiny_model("llama", max_position_embeddings=16, rope_parameters={"rope_type": "dynamic", "factor": 4.0})
ids = torch.arange(80).view(2, 40)
mask = (torch.arange(40) < torch.tensor([[10], [40]])).long()

alone = model(ids[:1, :10]).logits[0]
error = (model(ids, attention_mask=mask).logits[0, :10] - alone).abs().max()
assert error < 1e-4, f"the other row changed the logits by {error:.2f}"
