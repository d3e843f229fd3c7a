"""`check` catches what goes wrong when tokens are rearranged for code that the allowlist would have kept out."""

import peft
import pytest
import torch
import transformers
from torch import nn

import rope_patch
from rope_patch._forward import context
from tests.check.batches import words
from tests.forward.samples import PAD, pack, random_samples, without
from tests.forward.vision.reference import Sample, collate, model_of
from tests.support.stack import DEVICE

PREFIX, *ENDINGS = random_samples(9, 2, 7, 4)
QV = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}


def labelled_batch():
    batch = without(pack(*[[torch.cat([PREFIX, ending])] for ending in ENDINGS]), "position_ids")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["input_ids"] == PAD, -100)}


class Around(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *args, **kwargs):
        return self.call(self.inner, *args, **kwargs)


def replacing(path, call):
    return lambda model: model.set_submodule(path, Around(model.get_submodule(path), call))


def adding_to_the_loss(path, penalty):
    """An auxiliary loss on what a module returns."""

    def edit(model):
        seen, loss = [], model.loss_function
        model.get_submodule(path).register_forward_hook(lambda module, inputs, output: seen.append(output))
        model.loss_function = lambda **arguments: loss(**arguments) + penalty(seen.pop())

    return edit


def own_forward(model):
    def forward(*args, inner=model.forward, **kwargs):
        output = inner(*args, **kwargs, output_hidden_states=True)
        output["loss"] = output.get("loss", 0) + output.hidden_states[-1][:, -1].square().mean()
        return output

    model.forward = forward


EDITS = {
    "soft prompt": replacing(
        "model.embed_tokens", lambda inner, ids: inner(ids) * (torch.arange(ids.shape[1], device=DEVICE) > 11)[:, None]
    ),
    "convolution": replacing("model.layers.1.mlp", lambda inner, x: inner(x + nn.functional.pad(x, (0, 0, 1, -1)))),
    "rotary": replacing(
        "model.rotary_emb", lambda inner, x, position_ids: inner(x, torch.arange(x.shape[1], device=DEVICE)[None] / 2)
    ),
    "gradient only": replacing(
        "model.layers.1.mlp", lambda inner, x: inner(x + (x - x.detach()).mean(1, keepdim=True))
    ),
    "gate": adding_to_the_loss("model.layers.1.mlp.gate_proj", lambda gate: gate.square().mean()),
    "z-loss": adding_to_the_loss("lm_head", lambda logits: logits.logsumexp(-1).square().mean()),
    "own forward": own_forward,
    "aLoRA": lambda model: peft.get_peft_model(
        model, peft.LoraConfig(**QV, alora_invocation_tokens=PREFIX[3:5].tolist())
    ),
}


def forced():
    return context.updated(savings=context.BOTH_SAVINGS, approved=True, always_flatten=True)


@pytest.mark.parametrize("name", EDITS)
def test_a_forced_optimisation_is_caught(name):
    model = model_of("llama")
    model = EDITS[name](model) or model
    rope_patch.apply(strict=True)
    with rope_patch.each_token_once():
        assert rope_patch.check(model, labelled_batch()).ok
    with forced():
        result = rope_patch.check(model, labelled_batch())
    assert not result.ok and result.stock_ok
    assert bool(result.mismatches) == (name in ("gradient only", "gate", "z-loss", "own forward"))


def x_lora(folder):
    for name in "01":
        peft.get_peft_model(model_of("llama"), peft.LoraConfig(**QV)).save_pretrained(folder / name)
    adapters = {name: str(folder / name) for name in "01"}
    return peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=64, adapters=adapters, xlora_dropout_p=0.0), {}


def poly(folder):
    config = peft.PolyConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], n_tasks=2, init_weights=False)
    return config, {"task_ids": torch.tensor([0, 1, 0], device=DEVICE)}


def adapter_names(folder):
    return peft.LoraConfig(**QV), {"adapter_names": ["default", "__base__", "default"]}


@pytest.mark.parametrize("method", [x_lora, poly, adapter_names])
def test_a_forced_optimisation_is_caught_with_adapters_that_depend_on_the_row(method, tmp_path):
    config, arguments = method(tmp_path)
    model, batch = peft.get_peft_model(model_of("llama", use_cache=False), config).eval(), labelled_batch() | arguments
    rope_patch.apply(strict=True)
    with rope_patch.each_token_once():
        assert rope_patch.check(model, batch).ok
    with forced():
        result = rope_patch.check(model, batch)
    assert not result.ok and result.stock_ok


def test_a_prefix_that_is_shared_under_bidirectional_attention_is_caught():
    model, ids = model_of("llama"), torch.stack([torch.cat([PREFIX, ending[:2]]) for ending in ENDINGS])
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    rope_patch.apply(strict=True)
    with rope_patch.each_token_once():
        assert rope_patch.check(model, {"input_ids": ids}).patched.ok
    with forced(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("rope_patch._models.backbones.attends_causally", lambda *_: True)
        result = rope_patch.check(model, {"input_ids": ids})
    assert result.patched.samples_off and result.stock.ok


def test_a_penalty_on_a_tower_that_gets_each_image_once_is_caught():
    model = model_of("qwen3_vl")
    adding_to_the_loss("model.visual.merger", lambda features: features.square().sum() / 100)(model)
    batch = collate([Sample("qwen3_vl").tokens(5).image(2, 2).tokens(6, token) for token in (7, 8)])
    batch["pixel_values"] = batch["pixel_values"].chunk(2)[0].repeat(2, 1)
    rope_patch.apply(strict=True)
    with forced():
        result = rope_patch.check(model, {**batch, "labels": batch["input_ids"]})
    assert "the loss is" in words(result.mismatches[0])


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("qwen3_moe", torch.float32)])
def test_gradients_agree_and_leave_no_trace_under_reentrant_checkpointing(family, dtype):
    model = model_of(family).to(dtype).train()
    rope_patch.apply(model, strict=True)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    before = dict(vars(model.model.layers[0]))
    with rope_patch.each_token_once():
        result = rope_patch.check(model, labelled_batch())
    assert result.ok and result.gradient_error < 0.05
    assert all(weight.grad is None for weight in model.parameters()) and vars(model.model.layers[0]) == before


def test_dropout_that_is_a_function_call_is_no_fault():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Starcoder2Config(**sizes, vocab_size=320, embedding_dropout=0.5)
    dropout = nn.functional.dropout
    rope_patch.apply(strict=True)
    assert rope_patch.check(transformers.Starcoder2ForCausalLM(config).to(DEVICE).train(), labelled_batch()).ok
    assert nn.functional.dropout is dropout
