"""Tracers and models without values get the unpatched results."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import rope_patch
from tests.forward.vision.reference import model_of
from tests.support.models import padded_batch
from tests.support.stack import DEVICE, families

pytestmark = [pytest.mark.stacks, pytest.mark.filterwarnings("ignore")]


def jit_trace(score, x):
    return torch.jit.trace(score, x, check_trace=False)(x + 1)


TRACERS = {
    "jit.trace": jit_trace,
    "grad": lambda score, x: torch.func.grad(lambda x: score(x).sum())(x),
    "jvp": lambda score, x: torch.func.jvp(score, (x,), (torch.ones_like(x),))[1],
    "vmap": lambda score, x: torch.func.vmap(score)(torch.stack([x, -x])),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("family", families("qwen3", "qwen3_vl"))
def test_a_tracer_in_the_first_forward(family, tracer, triton_backend):
    model, batch = model_of(family, attention="eager").requires_grad_(False), dict(padded_batch(family, "right"))
    if family == "qwen3":
        ids = batch.pop("input_ids")
        batch.update(inputs_embeds=model.get_input_embeddings()(ids), position_ids=torch.arange(5, device=DEVICE)[None])
    name = "inputs_embeds" if family == "qwen3" else "pixel_values"

    def traced():
        return TRACERS[tracer](lambda x: model(**{**batch, name: x}, use_cache=False).logits[0], batch[name])

    try:
        expected = traced()
    except Exception as error:
        pytest.skip(f"unpatched code cannot do this here: {type(error).__name__}")
    rope_patch.apply(strict=True)
    torch.testing.assert_close(traced(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("real_weights", [True, False])
@pytest.mark.parametrize("family", families("qwen3"))
def test_fake_tensors_in_the_first_forward(family, real_weights):
    model, mode = model_of(family), FakeTensorMode(allow_non_fake_inputs=True)
    rope_patch.apply(strict=True)
    with mode, torch.device(DEVICE):
        model = model if real_weights else type(model)(model.config)
        ids = torch.ones(2, 5, dtype=torch.long, device=DEVICE)
        causal = torch.ones(2, 1, 5, 5, dtype=torch.bool, device=DEVICE)
        assert model(ids, causal, torch.arange(5, device=DEVICE)[None]).logits.shape[:2] == (2, 5)


def test_a_model_built_on_the_meta_device_and_refilled_by_hand():
    good, batch = model_of("qwen3"), padded_batch("qwen3", "right")
    expected = good(**batch).logits
    rope_patch.apply(strict=True)
    with torch.device("meta"):
        model = type(good)(good.config)
    model.to_empty(device=DEVICE).load_state_dict(good.state_dict())
    model.model.rotary_emb.inv_freq.copy_(good.model.rotary_emb.inv_freq)
    torch.testing.assert_close(model.eval()(**batch).logits, expected, atol=1e-4, rtol=0)
