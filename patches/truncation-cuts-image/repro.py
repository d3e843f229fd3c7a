"""Ids cut to a maximum length, as SFTTrainer does with prompts and completions."""

from rope_patch import RopePatchError
from rope_patch.testing import tiny_image, tiny_model, tiny_processor

model, processor = tiny_model("qwen3_vl"), tiny_processor("qwen3_vl")
batch = processor(
    text="<|vision_start|><|image_pad|><|vision_end|>?", images=tiny_image("qwen3_vl", 3, 3), return_tensors="pt"
)
for key in batch.keys() - {"pixel_values", "image_grid_thw"}:
    batch[key] = batch[key][:, :8]

try:
    model(**batch)
except RopePatchError as error:
    assert "Row 0 has 7 image placeholders" in str(error) and "needs 9" in str(error) and "max_length" in str(error)
else:
    raise AssertionError("a cut image was accepted")
