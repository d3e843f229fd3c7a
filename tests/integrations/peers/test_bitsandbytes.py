"""Real 4-bit weights."""

import peft
import pytest
import torch
import transformers

import rope_patch
from rope_patch.testing import tiny_model
from tests.forward.samples import assert_same, together
from tests.forward.test_token_savings import group, tokens_run
from tests.support.stack import DEVICE

bitsandbytes = pytest.importorskip("bitsandbytes")


def test_each_token_once_with_qlora(tmp_path):
    tiny_model("qwen3").save_pretrained(tmp_path)
    four_bit = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=four_bit, device_map={"": DEVICE}, dtype=torch.float32
    )
    assert isinstance(model.model.layers[0].self_attn.q_proj, bitsandbytes.nn.Linear4bit)
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, batch = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), adapters).train(), group()
    unpatched = together(model, batch)
    rope_patch.apply(strict=True)
    found, run = tokens_run(lambda: together(model, batch))
    assert_same(found, unpatched)
    assert run == 6 + 3 + 5 + 1
