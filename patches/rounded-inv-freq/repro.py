"""Cast a loaded model to bf16, then look at its angles at position 32,000."""

import torch

from rope_patch.testing import tiny_model

model = tiny_model("llama", rope_parameters={"rope_theta": 500_000.0})
hidden, positions = torch.zeros(1, 1, 64), torch.tensor([[32_000]])
cos_before, _ = model.model.rotary_emb(hidden, positions)

model.to(torch.bfloat16)
cos_after, _ = model.model.rotary_emb(hidden, positions)

assert torch.equal(cos_after, cos_before), (
    f"the cast moved the angles: cos is off by {(cos_after - cos_before).max():.2f}"
)
