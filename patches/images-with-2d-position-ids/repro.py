"""Two image samples packed into one row, with position ids that restart."""

import torch

from rope_patch.testing import tiny_image, tiny_model, tiny_processor

model, processor = tiny_model("qwen2_5_vl"), tiny_processor("qwen2_5_vl")
batch = processor(
    text="<|vision_start|><|image_pad|><|vision_end|>?", images=tiny_image("qwen2_5_vl", 2, 2), return_tensors="pt"
)
time, height, width = [0, 1, 1, 1, 1, 3, 4], [0, 1, 1, 2, 2, 3, 4], [0, 1, 2, 1, 2, 3, 4]
right = model(**batch, position_ids=torch.tensor([time, height, width])[:, None]).logits

packed = model(
    input_ids=batch["input_ids"].repeat(1, 2),
    position_ids=torch.arange(7).repeat(1, 2),
    pixel_values=batch["pixel_values"].repeat(2, 1),
    image_grid_thw=batch["image_grid_thw"].repeat(2, 1),
    use_cache=False,
).logits
assert torch.allclose(packed, right.repeat(1, 2, 1), atol=1e-3), "the packed samples score differently"
