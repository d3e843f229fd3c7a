"""A released checkpoint of an architecture that has no row in the registry."""

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image

import rope_patch
from tests.support.stack import DEVICE, STACK

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.sweep
@pytest.mark.skipif(STACK != "newest" or DEVICE != "cpu", reason="downloads a checkpoint")
def test_a_lora_step_of_smolvlm_on_a_packed_row_equals_stocks_on_padded_ones():
    processor = transformers.AutoProcessor.from_pretrained(NAME, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=r".*text_model.*(q|v)_proj", init_lora_weights="gaussian")
    )
    images = [[Image.fromarray(np.full((64, 64, 3), colour, np.uint8))] for colour in ((250, 0, 0), (0, 0, 250))]
    texts = ["<image>What colour is it? It is red.", "<image>Name the colour of this picture, in a word. Blue."]
    batch = dict(processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt"))
    real = batch["attention_mask"].bool()
    batch["labels"] = batch["input_ids"].masked_fill(~real | (real.cumsum(1) < real.sum(1, keepdim=True) - 5), -100)

    def step(inputs):
        model.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        return loss.detach(), torch.cat(
            [weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]
        )

    row = {
        name: value[real][None] if value.shape == real.shape else value.flatten(0, 1)[None]
        for name, value in batch.items()
    }
    row["position_ids"] = (real.cumsum(1) - 1)[real][None]
    expected, leaking = step(batch), step(row)
    assert abs(leaking[0] - expected[0]) > 0.01
    assert not rope_patch.apply(model, strict=True).model.not_covered
    for inputs in (batch, row):
        torch.testing.assert_close(step(inputs), expected, atol=1e-4, rtol=1e-3)
