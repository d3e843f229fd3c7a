"""Ask for twice the length that a YaRN model covers."""

import tempfile

import torch
from unsloth import FastLanguageModel

from rope_patch.testing import tiny_model, tiny_processor

yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
reference = tiny_model("qwen3", num_hidden_layers=1, max_position_embeddings=64, rope_parameters=yarn)
inputs = {"input_ids": torch.arange(8)[None]}
expected = reference(**inputs).logits[0, -1]

with tempfile.TemporaryDirectory() as folder:
    reference.save_pretrained(folder)
    tiny_processor("qwen3").save_pretrained(folder)
    model, _ = FastLanguageModel.from_pretrained(folder, max_seq_length=128, dtype=torch.float16, load_in_4bit=False)

actual = model(**{name: value.cuda() for name, value in inputs.items()}).logits[0, -1].float().cpu()
error = (actual - expected).norm() / expected.norm()
assert error < 0.02, f"YaRN was replaced: the logits are {error:.0%} off"
