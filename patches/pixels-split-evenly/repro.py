"""A loop of one's own that cuts every tensor of a batch into equal parts."""

from rope_patch import RopePatchError, split_batch
from rope_patch.testing import tiny_image, tiny_model, tiny_processor

model, processor = tiny_model("qwen2_5_vl"), tiny_processor("qwen2_5_vl")
images = [tiny_image("qwen2_5_vl", 2, 3), tiny_image("qwen2_5_vl", 1, 2)]
batch = processor(
    text=["<|vision_start|><|image_pad|><|vision_end|>?"] * 2, images=images, padding=True, return_tensors="pt"
)

try:
    model(**{key: value.chunk(2)[0] for key, value in batch.items()})
except RopePatchError as error:
    assert "has 16 rows" in str(error) and "24 patches" in str(error) and "split_batch" in str(error)
else:
    raise AssertionError("the pixels and the grid were not compared")

for part in split_batch(batch, 2):
    assert model(**part).logits.isfinite().all()
