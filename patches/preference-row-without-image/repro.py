"""DPO on a dataset in which one row has no image."""

import tempfile

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from rope_patch.testing import tiny_image, tiny_model, tiny_processor

pair = {
    "prompt": [{"role": "user", "content": "Why?"}],
    "chosen": [{"role": "assistant", "content": "So."}],
    "rejected": [{"role": "assistant", "content": "No."}],
}
rows = [{**pair, "image": tiny_image("qwen3_vl", 1, 2)}, {**pair, "image": None}]
args = DPOConfig(tempfile.mkdtemp(), num_train_epochs=1, use_cpu=True, bf16=False, report_to=[], save_strategy="no")
trainer = DPOTrainer(
    model=tiny_model("qwen3_vl"),
    ref_model=tiny_model("qwen3_vl"),
    processing_class=tiny_processor("qwen3_vl"),
    args=args,
    train_dataset=Dataset.from_list(rows),
)
assert trainer.train().global_step == 1
