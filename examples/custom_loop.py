"""Gradient accumulation in a loop of your own, with images of mixed sizes.

An even split of the batch crashes. `rope_patch.split_batch` gives the gradient of the whole batch.
"""

import torch

import rope_patch
from rope_patch.testing import tiny_image, tiny_model, tiny_processor

FAMILY = "qwen2_5_vl"
ACCUMULATION = 4
# The height and width, in tokens, of each row's images.
ROWS = [[(4, 6)], [(2, 2)], [(3, 3), (1, 2)], [(2, 5)], [], [], [(1, 1)], [(2, 3), (2, 1)]]


def make_batch():
    images = [tiny_image(FAMILY, *shape, seed) for seed, row in enumerate(ROWS) for shape in row]
    texts = ["<|vision_start|><|image_pad|><|vision_end|>" * len(row) + "What is this? Noise." for row in ROWS]
    batch = dict(tiny_processor(FAMILY)(text=texts, images=images, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


def gradient(model, micro_batches):
    targets = [(part["labels"][:, 1:] != -100).sum() for part in micro_batches]
    model.zero_grad()
    for part, count in zip(micro_batches, targets, strict=True):
        (model(**part).loss * count / sum(targets)).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def error_of_an_even_split(model, batch):
    parts = [{key: value.tensor_split(ACCUMULATION)[i] for key, value in batch.items()} for i in range(ACCUMULATION)]
    try:
        gradient(model, parts)
    except (IndexError, RuntimeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def main():
    model, batch = tiny_model(FAMILY), make_batch()
    print(f"Even split, unpatched:\n  {error_of_an_even_split(model, batch)}")
    rope_patch.apply()
    print(f"Even split, patched:\n  {error_of_an_even_split(model, batch)}")

    whole, accumulated = gradient(model, [batch]), gradient(model, rope_patch.split_batch(batch, ACCUMULATION))
    difference = float((accumulated - whole).norm() / whole.norm())
    print(f"split_batch:\n  the gradient differs from the whole batch's by {difference:.1e} of its norm")
    return difference


if __name__ == "__main__":
    main()
