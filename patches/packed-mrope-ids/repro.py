"""A sample with an image, twice in one row, with its time, height and width."""

import torch

from rope_patch.testing import tiny_image, tiny_model, tiny_processor

model, processor = tiny_model("qwen2_5_vl"), tiny_processor("qwen2_5_vl")
text, image = "<|vision_start|><|image_pad|><|vision_end|>?", tiny_image("qwen2_5_vl", 2, 2)
positions = torch.tensor([[0, 1, 1, 1, 1, 3, 4], [0, 1, 1, 2, 2, 3, 4], [0, 1, 2, 1, 2, 3, 4]])[:, None]


def logits(copies):
    batch = processor(text=text * copies, images=[image] * copies, return_tensors="pt")
    del batch["attention_mask"]
    return model(**batch, position_ids=positions.repeat(1, 1, copies), use_cache=False).logits


assert torch.allclose(logits(2)[:, 7:], logits(1), atol=1e-3), "the second sample saw the first"
