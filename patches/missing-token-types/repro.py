"""A collator that does not know about mm_token_type_ids."""

import torch

from rope_patch.testing import tiny_image, tiny_model, tiny_processor

model, processor = tiny_model("qwen2_5_vl"), tiny_processor("qwen2_5_vl")
batch = processor(
    text="<|vision_start|><|image_pad|><|vision_end|>?", images=tiny_image("qwen2_5_vl", 2, 2), return_tensors="pt"
)
time, height, width = [0, 1, 1, 1, 1, 3, 4], [0, 1, 1, 2, 2, 3, 4], [0, 1, 2, 1, 2, 3, 4]
right = model(**batch, position_ids=torch.tensor([time, height, width])[:, None]).logits

del batch["mm_token_type_ids"]
assert torch.allclose(model(**batch).logits, right, atol=1e-3), "the image got the positions of text"
