"""SFT with packing, on images of different sizes."""

import tempfile

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from rope_patch.testing import tiny_image, tiny_model, tiny_processor

messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
rows = [{"messages": messages, "image": tiny_image("qwen3_vl", 1, width)} for width in (1, 2, 3)]
args = SFTConfig(
    tempfile.mkdtemp(), packing=True, max_length=128, max_steps=1, use_cpu=True, bf16=False, report_to=[],
    save_strategy="no",
)  # fmt: skip
trainer = SFTTrainer(
    model=tiny_model("qwen3_vl"),
    processing_class=tiny_processor("qwen3_vl"),
    args=args,
    train_dataset=Dataset.from_list(rows),
)
assert len(trainer.train_dataset) == 1 and trainer.train().training_loss > 0
