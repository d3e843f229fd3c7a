"""Twelve tokens on a dynamic NTK model with a limit of four."""

import tempfile

import torch
from unsloth import FastLanguageModel

from rope_patch.testing import tiny_model, tiny_processor

dynamic = {"rope_type": "dynamic", "factor": 4.0}
reference = tiny_model("qwen3", num_hidden_layers=1, max_position_embeddings=4, rope_parameters=dynamic)
inputs = {"input_ids": torch.arange(12)[None]}
expected = reference(**inputs).logits[0, -1]

with tempfile.TemporaryDirectory() as folder:
    reference.save_pretrained(folder)
    tiny_processor("qwen3").save_pretrained(folder)
    model, _ = FastLanguageModel.from_pretrained(folder, max_seq_length=4, dtype=torch.float16, load_in_4bit=False)
model.model.max_seq_length = 12  # or Unsloth cuts the input

actual = model(**{name: value.cuda() for name, value in inputs.items()}).logits[0, -1].float().cpu()
error = (actual - expected).norm() / expected.norm()
assert error < 0.02, f"dynamic NTK did not rescale: the logits are {error:.0%} off"
