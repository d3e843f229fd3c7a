"""Vision GRPO with a tokenizer that pads on the right, and prompts of different lengths."""

import tempfile

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rope_patch.testing import tiny_image, tiny_model, tiny_processor

image = tiny_image("qwen3_vl", 4, 5)
rows = [{"prompt": [{"role": "user", "content": "?" * length}], "image": image} for length in (10, 21)]
args = GRPOConfig(
    tempfile.mkdtemp(), per_device_train_batch_size=4, num_generations=2, max_completion_length=4, max_steps=1,
    use_cpu=True, bf16=False, report_to=[], save_strategy="no", logging_steps=1,
)  # fmt: skip
trainer = GRPOTrainer(
    model=tiny_model("qwen3_vl"),
    processing_class=tiny_processor("qwen3_vl", padding_side="right"),
    args=args,
    train_dataset=Dataset.from_list(rows),
    reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
)
trainer.train()
assert trainer.state.log_history[0]["grad_norm"] > 0
