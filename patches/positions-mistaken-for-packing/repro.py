"""One sample with no attention mask and no cache, as in a training step that has nothing to pad."""

import torch

from rope_patch.testing import tiny_image, tiny_model, tiny_processor

model = tiny_model("qwen3_vl")
text = "Look: <|vision_start|><|image_pad|><|vision_end|> What is it?"
inputs = tiny_processor("qwen3_vl")(text=[text], images=[tiny_image("qwen3_vl", 2, 3)], return_tensors="pt")
with_mask = model(**inputs).logits
del inputs["attention_mask"]
without_mask = model(**inputs, use_cache=False).logits
assert torch.allclose(without_mask, with_mask, atol=1e-4), "the sample was cut apart at its image"

model = tiny_model("llama")
ids, positions = torch.arange(10, 16)[None], torch.tensor([[0, 1, 2, 50, 51, 52]])
with_mask = model(ids, torch.ones_like(ids), positions).logits
without_mask = model(ids, None, positions, use_cache=False).logits
assert torch.allclose(without_mask, with_mask, atol=1e-4), "the sample was cut apart at a gap in its positions"
