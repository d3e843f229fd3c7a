"""A released checkpoint of a vision model without M-RoPE."""

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from PIL import Image

import rope_patch
from rope_patch._reporting import optimisations
from tests.forward.vision.training import QUIET, sum_of_ids
from tests.integrations.trl.runs import say
from tests.support.stack import DEVICE, STACK

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.sweep
@pytest.mark.skipif(STACK != "newest" or DEVICE != "cpu", reason="downloads a checkpoint")
def test_a_lora_step_of_smolvlm_on_a_packed_row_equals_unpatched_on_padded_ones():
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


@pytest.mark.sweep
@pytest.mark.skipif(STACK != "newest" or DEVICE != "cpu", reason="downloads a checkpoint")
@pytest.mark.parametrize("name", ["DPO", "GRPO"])
def test_smolvlm_has_the_unpatched_losses_from_at_most_60_percent_of_the_tokens(name, tmp_path):
    """Unpatched, DPO needs the images in a column. With the plugin they are inside the messages."""

    def train(in_messages):
        processor = transformers.AutoProcessor.from_pretrained(NAME, do_image_splitting=False)
        model = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
        rows = []
        for colour, word in (((250, 0, 0), "Red."), ((0, 0, 250), "Blue.")):
            image = Image.fromarray(np.full((64, 64, 3), colour, np.uint8))
            part, column = ({"image": image}, {}) if in_messages else ({}, {"images": [image]})
            answers = {"chosen": say("assistant", word), "rejected": say("assistant", "It is green.")}
            prompt = say("user", {"type": "image", **part}, "What colour is it?")
            rows.append({"prompt": prompt, **column, **(answers if name == "DPO" else {})})
        options = {**QUIET, "max_steps": 2, "optim": "sgd", "learning_rate": 0.02, "gradient_checkpointing": False}
        if name == "DPO":
            settings, more = trl.DPOConfig(tmp_path, **options, per_device_train_batch_size=1), {}
        else:
            sampling = {"num_generations": 3, "max_completion_length": 6, "temperature": 1.5}
            settings = trl.GRPOConfig(tmp_path, **options, **sampling, per_device_train_batch_size=3)
            more = {"reward_funcs": sum_of_ids}
        transformers.set_seed(0)
        adapters = peft.LoraConfig(target_modules=r".*text_model.*(q|v)_proj")
        trainer = getattr(trl, f"{name}Trainer")(
            model=peft.get_peft_model(model, adapters), args=settings, processing_class=processor,
            train_dataset=datasets.Dataset.from_list(rows), **more,
        )  # fmt: skip
        trainer.train()
        return torch.tensor([[log["loss"], log["grad_norm"]] for log in trainer.state.log_history if "loss" in log])

    expected = train(in_messages=False)
    rope_patch.apply(strict=True)
    before = optimisations.tokens.copy()
    found, computed = train(in_messages=True), 1 - optimisations.share_saved(before)
    print(f"{name}: {computed:.0%} of the tokens; losses and norms {found.tolist()}, unpatched {expected.tolist()}")
    assert expected[:, 1].all() and computed <= 0.6
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=2e-3)
