"""Sample from a model in the middle of its training."""

import torch

from rope_patch.testing import tiny_model

model, ids = tiny_model("qwen3"), torch.arange(12)[None]
expected = model.generate(ids, max_new_tokens=4, do_sample=False)
model.train().gradient_checkpointing_enable()

assert torch.equal(model.generate(ids, max_new_tokens=4, do_sample=False), expected), "the prompt was forgotten"
