"""Every architecture that is offered shared prefill and graph decoding generates as it does without them."""

import pytest
import torch

import rope_patch
from rope_patch._models import PACK_BY_MASKS
from rope_patch._models.builtin import VISION_FAMILIES
from tests.forward.vision.reference import model_of
from tests.generation.rollouts import assert_as_unpatched, assert_same, batch_for, generate, text_batch
from tests.models.models import ARCHITECTURES, build
from tests.support.stack import DEVICE, STACK, families

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.skipif(STACK != "newest", reason="the newest sweep")]
SAMPLE = ("gemma3_text", "phi3")
NAMES = [name for name in ARCHITECTURES if name.removesuffix("_text") in PACK_BY_MASKS and name != "gemma3n"]
# These run as unpatched. JetMoE reads its routing on the host, and the allowlist refuses the audio tower of Phi-4.
NOT_REPLAYED = ("dory", "gemma3n_text", "jetmoe", "phi4_multimodal", "qwen4", "qwen4_moe", "qwen4_exp")
# PhiMoE copies its frequencies from the host in each pass, which a real graph cannot record.
NOT_REPLAYED += ("phimoe",) if DEVICE == "cuda" else ()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in SAMPLE else pytest.mark.sweep) for name in NAMES]
)
def test_text_architecture(name, graphs, small_steps, free_second_pass):
    history = list(range(5, 17))
    model, batch = build(name).to(DEVICE), text_batch([[*history, 20], [*history, 21, 22], [*history, 20], [30, 31]])
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(3 if weight.ndim > 1 else 1)  # so that a wrong position or mask shows
    assert_as_unpatched(model, batch, use_cache=True)
    assert bool(graphs["replays"]) == (name not in NOT_REPLAYED)


@pytest.mark.sweep
@pytest.mark.parametrize("family", families(*(family.name for family in VISION_FAMILIES)))
def test_vision_family(family, graphs, small_steps, free_second_pass):
    model = model_of(family)
    batch = batch_for(model, (0, 1, 0, 1, 0), [[20], [21, 22], [23, 24, 25], [26], [20]])
    rope_patch.apply(skip=["shared_prefill", "graph_decoding"])
    expected = generate(model, batch)
    rope_patch.revert()
    rope_patch.apply()
    assert_same(generate(model, batch), expected)
    assert bool(graphs["replays"]) == (family not in NOT_REPLAYED)
