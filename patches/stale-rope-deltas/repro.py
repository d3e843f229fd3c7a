"""Two requests share a model, and the first goes on decoding after the second has begun."""

import torch

from rope_patch.testing import tiny_image, tiny_model, tiny_processor

model, processor = tiny_model("qwen3_vl"), tiny_processor("qwen3_vl")


def prefill(side):
    image = tiny_image("qwen3_vl", side, side)
    batch = processor(text="<|vision_start|><|image_pad|><|vision_end|>?", images=image, return_tensors="pt")
    return model.generate(**batch, max_new_tokens=1, return_dict_in_generate=True)


def next_logits(request):
    ids = request.sequences
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(
        ids, attention_mask=torch.ones_like(ids), past_key_values=request.past_key_values, **options
    ).logits[0]


undisturbed = next_logits(prefill(2))
first = prefill(2)
prefill(5)
assert torch.allclose(next_logits(first), undisturbed, atol=1e-3), "the other request changed this one"
