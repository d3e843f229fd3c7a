"""One GRPO step on Qwen3-VL: 512 x 512 images, prompts of different lengths, batch 4 and 4 generations."""

import tempfile

from unsloth import FastVisionModel

# isort: split
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rope_patch.testing import tiny_image, tiny_model, tiny_processor

folder = tempfile.mkdtemp()
tiny_model("qwen3_vl").save_pretrained(folder)
tiny_processor("qwen3_vl").save_pretrained(folder)
model, processor = FastVisionModel.from_pretrained(folder, load_in_4bit=False, use_gradient_checkpointing=False)
model = FastVisionModel.get_peft_model(model, r=4, use_gradient_checkpointing=False)
processor.tokenizer.padding_side = "right"

rows = [
    {"prompt": [{"role": "user", "content": question}], "image": tiny_image("qwen3_vl", 16, 16)}
    for question in ("What is it?", "What is it, and where?")
]
settings = GRPOConfig(
    folder, per_device_train_batch_size=4, num_generations=4, gradient_accumulation_steps=2, max_completion_length=4,
    max_steps=1, optim="sgd", report_to="none", save_strategy="no",
)  # fmt: skip


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


GRPOTrainer(model, reward, settings, Dataset.from_list(rows), processing_class=processor).train()
