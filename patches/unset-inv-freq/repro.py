"""Build a model without memory, then load its weights, as sharded training does."""

import torch

from rope_patch.testing import tiny_model

loaded, ids = tiny_model("qwen3"), torch.arange(12)[None]
with torch.device("meta"):
    model = type(loaded)(loaded.config)
model.to_empty(device="cpu").load_state_dict(loaded.state_dict())

assert torch.allclose(model.eval()(ids).logits, loaded(ids).logits, atol=1e-4), "inv_freq was left unset"
