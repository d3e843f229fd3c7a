"""Run a sequence that is longer than the table Unsloth starts with."""

import tempfile

import torch
from unsloth import FastLanguageModel

from rope_patch.testing import tiny_model, tiny_processor

reference = tiny_model("qwen3", num_hidden_layers=1, max_position_embeddings=8)
inputs = {"input_ids": torch.arange(12)[None]}
expected = reference(**inputs).logits[0, -1]

with tempfile.TemporaryDirectory() as folder:
    reference.save_pretrained(folder)
    tiny_processor("qwen3").save_pretrained(folder)
    model, _ = FastLanguageModel.from_pretrained(folder, max_seq_length=8, dtype=torch.float16, load_in_4bit=False)
model.model.max_seq_length = 12  # or Unsloth cuts the input

actual = model(**{name: value.cuda() for name, value in inputs.items()}).logits[0, -1].float().cpu()
error = (actual - expected).norm() / expected.norm()
assert error < 0.02, f"the table is wrong: the logits are {error:.0%} off"
