"""A prompt with an image, and a chunk size that it does not even reach."""

import torch

from rope_patch.testing import tiny_image, tiny_model, tiny_processor

model, processor = tiny_model("qwen2_5_vl"), tiny_processor("qwen2_5_vl")
text, image = "<|vision_start|><|image_pad|><|vision_end|>?", tiny_image("qwen2_5_vl", 3, 3)
inputs = processor(text=text, images=image, return_tensors="pt")
options = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}

whole, chunked = (model.generate(**inputs, **options, prefill_chunk_size=size).logits[0] for size in (None, 4096))
assert torch.allclose(chunked, whole, atol=1e-4), "the image was dropped, or lost its positions"
