"""`check` is not misled by a model's own randomness or memory, and leaves no trace in it."""

import pytest
import torch

import rope_patch
from rope_patch._models.releases import has_rope_parameters
from tests.support.small_models import DYNAMIC, OPT, small_model
from tests.support.stack import DEVICE

IDS = torch.arange(5, 65, device=DEVICE).view(2, 30)
BATCH = {"input_ids": IDS, "labels": IDS}


def test_dynamic_ntk_for_one_layer_type():
    parameters = {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    options = {"head_dim": 8, "max_position_embeddings": 16, "layer_types": list(parameters)}
    model = small_model("gemma3_text", rope_parameters=parameters, **options)
    if not has_rope_parameters(type(model.config)):
        pytest.skip("needs transformers 5")
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    mask = torch.ones_like(IDS)
    mask[0, 20:] = 0
    rope_patch.apply(strict=True)
    assert rope_patch.check(model, {"input_ids": IDS, "attention_mask": mask}).ok
    torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)
    rope_patch.revert()
    model(IDS)  # The unpatched model now remembers this length.
    rope_patch.apply(strict=True)
    assert rope_patch.check(model, {"input_ids": IDS[:, :20]}).ok


def test_layerdrop_is_off_meanwhile():
    model = small_model("opt", **OPT, layerdrop=0.5, num_hidden_layers=4).train()
    rope_patch.apply(strict=True)
    result = rope_patch.check(model, BATCH)
    assert result.ok and result.stock_ok and result.gradient_error < 1e-4
    assert model.model.decoder.layerdrop == 0.5


def test_gradients_that_are_all_noise_are_not_said_to_agree():
    model = small_model("llama").train()

    def add_noise_to_the_gradient(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient + torch.randn_like(gradient))

    model.model.norm.register_forward_hook(add_noise_to_the_gradient)
    rope_patch.apply(strict=True)
    result = rope_patch.check(model, BATCH)
    assert result.gradient_error is None and "Gradients were not compared" in str(result)


def test_the_weights_hooks_fire_only_in_the_users_backward_pass():
    model, calls = small_model("llama").train(), []
    model.model.norm.weight.register_hook(calls.append)
    rope_patch.apply(strict=True)
    assert rope_patch.check(model, BATCH).gradient_error is not None
    assert not calls
    model(**BATCH).loss.backward()
    assert len(calls) == 1
