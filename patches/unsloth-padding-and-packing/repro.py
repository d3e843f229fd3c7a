"""Two samples in a row, with a mask of ones."""

import tempfile

import torch
from unsloth import FastLanguageModel

from rope_patch.testing import tiny_model, tiny_processor

reference, ids = tiny_model("qwen3", num_hidden_layers=1), torch.arange(8)[None]
inputs = {"input_ids": ids, "position_ids": ids % 4, "attention_mask": torch.ones_like(ids)}
expected = reference(ids[:, 4:]).logits[0, -1]

with tempfile.TemporaryDirectory() as folder:
    reference.save_pretrained(folder)
    tiny_processor("qwen3").save_pretrained(folder)
    model, _ = FastLanguageModel.from_pretrained(folder, max_seq_length=64, dtype=torch.float16, load_in_4bit=False)

actual = model(**{name: value.cuda() for name, value in inputs.items()}).logits[0, -1].float().cpu()
error = (actual - expected).norm() / expected.norm()
assert error < 0.02, f"the second sample saw the first: the logits are {error:.0%} off"
