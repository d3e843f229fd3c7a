"""Build a GRPO trainer on prompts whose audio is in a column."""

import datasets
import trl

from rope_patch import RopePatchError
from rope_patch.testing import tiny_model, tiny_processor

row = {"prompt": [{"role": "user", "content": [{"type": "audio"}]}], "audio": "rain.wav"}
args = trl.GRPOConfig("out", use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False)
model, tokenizer = tiny_model("qwen2_5_omni"), tiny_processor("qwen3", "left")

try:
    trl.GRPOTrainer(model, lambda **_: [0.0], args, datasets.Dataset.from_list([row]), processing_class=tokenizer)
except RopePatchError as refusal:
    print(refusal)
else:
    raise AssertionError("the audio was accepted, though it will not be trained on")
