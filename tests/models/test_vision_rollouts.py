"""Every vision model with an adapter generates as it does unpatched, with the fast rollouts or a reason for none."""

import pytest
import torch

from rope_patch._forward.vision import distinct_media
from rope_patch._models import adapters
from rope_patch._reporting import optimisations
from tests.generation.conftest import graphs  # noqa: F401
from tests.generation.rollouts import assert_as_unpatched
from tests.models import vision_sweep
from tests.support.stack import DEVICE, STACK

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.skipif(STACK != "newest", reason="the newest sweep")]
SAMPLE = ("gemma3", "idefics3")
# Their text models are not among those tested with the fast rollouts.
LEFT_ALONE = ("lfm2_vl", "lfm3_vl", "minimax_m3_vl", "mistral_large4", "muse_glimmer", "janus")
# These drop the position ids, read the cache in their own way, or share keys and values between layers.
NOT_REPLAYED = ("exaone4_5", "hyperclovax_vision_v2", "paligemma", "gemma4")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in SAMPLE else pytest.mark.sweep) for name in adapters.ADAPTERS]
)
def test_architecture(name, graphs, monkeypatch):  # noqa: F811
    model = vision_sweep.build(name)
    adapter, repeat, encoded = adapters.find(model)[1], distinct_media.repeat_items, []
    samples = list(vision_sweep.samples_for(model, adapter))
    batch = vision_sweep.padded([samples[row] for row in (0, 2, 0, 0)])
    batch = {key: value.to(DEVICE) for key, value in batch.items() if key != "labels"}
    if adapter.bidirectional == "prefix":
        batch[adapter.token_types] = torch.zeros_like(batch["input_ids"])

    def count_distinct_images(features, order):
        encoded.append(len(set(order)))
        return repeat(features, order)

    monkeypatch.setattr(distinct_media, "repeat_items", count_distinct_images)
    assert_as_unpatched(model.to(DEVICE), batch, use_cache=True, pad_token_id=0)
    prefill = next(saving for saving in optimisations.summary() if saving.name == "shared_prefill")
    if name in LEFT_ALONE:
        assert not (encoded or graphs["replays"] or prefill.on)
    else:
        assert encoded == [2] and bool(graphs["replays"]) == (name not in NOT_REPLAYED)
        assert prefill.on == (name not in ("hyperclovax_vision_v2", "gemma4")), prefill
