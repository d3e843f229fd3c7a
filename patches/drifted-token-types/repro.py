"""Ids padded on the left and token types padded on the right, as GRPOTrainer makes them."""

import torch

from rope_patch.testing import tiny_image, tiny_model, tiny_processor

model, processor = tiny_model("qwen3_vl"), tiny_processor("qwen3_vl")
image = tiny_image("qwen3_vl", 4, 5)
texts = [f"Look: <|vision_start|><|image_pad|><|vision_end|>{question}" for question in ("Why?", "Where?")]

batch = processor(text=texts, images=[image, image], padding=True, padding_side="left", return_tensors="pt")
other = processor(text=texts, images=[image, image], padding=True, padding_side="right", return_tensors="pt")
batch["mm_token_type_ids"] = other["mm_token_type_ids"]

alone = model(**processor(text=texts[0], images=image, return_tensors="pt")).logits[0, -1]
assert torch.allclose(model(**batch).logits[0, -1], alone, atol=1e-3), "the padded row scores differently"
