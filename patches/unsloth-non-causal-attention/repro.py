"""The first token's logits must not depend on the tokens after it."""

import tempfile

import torch
from unsloth import FastLanguageModel

from rope_patch.testing import tiny_model, tiny_processor

reference = tiny_model("qwen3", num_hidden_layers=1)
inputs = {"input_ids": torch.arange(8)[None]}
expected = reference(**inputs).logits[0, 0]

with tempfile.TemporaryDirectory() as folder:
    reference.save_pretrained(folder)
    tiny_processor("qwen3").save_pretrained(folder)
    model, _ = FastLanguageModel.from_pretrained(folder, max_seq_length=64, dtype=torch.float16, load_in_4bit=False)
model.train()

actual = model(**{name: value.cuda() for name, value in inputs.items()}).logits[0, 0].float().cpu()
error = (actual - expected).norm() / expected.norm()
assert error < 0.02, f"attention is not causal: the logits are {error:.0%} off"
