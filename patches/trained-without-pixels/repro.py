"""GRPO on a video, with a look at whether the vision tower runs in the pass that is trained."""

import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rope_patch.testing import tiny_image, tiny_model, tiny_processor

folder = tempfile.mkdtemp()
frames = [f"{folder}/{index}.png" for index in range(4)]
for index, path in enumerate(frames):
    tiny_image("qwen3_vl", 1, 2, index).save(path)
question = [{"role": "user", "content": [{"type": "video", "video": frames}, {"type": "text", "text": "What moves?"}]}]

model, processor, passes = tiny_model("qwen3_vl"), tiny_processor("qwen3_vl", padding_side="left"), []
processor.video_processor.do_sample_frames = False
model.model.visual.register_forward_pre_hook(lambda *_: passes.append(torch.is_grad_enabled()))
args = GRPOConfig(
    folder, per_device_train_batch_size=2, num_generations=2, max_completion_length=2, max_steps=1,
    use_cpu=True, bf16=False, report_to=[], save_strategy="no",
)  # fmt: skip
GRPOTrainer(
    model=model,
    processing_class=processor,
    args=args,
    train_dataset=Dataset.from_list([{"prompt": question}]),
    reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
).train()
assert any(passes), "the loss never saw the video"
