"""A cache is refused only if one of its rows has a recurrent state that ran through padding."""

import pytest
import torch

import rope_patch
from tests.forward.vision.reference import cache_of
from tests.generation.rollouts import build, needs_recent_loop
from tests.support.small_models import small_model
from tests.support.stack import DEVICE

pytestmark = [pytest.mark.stacks, needs_recent_loop]
IDS = torch.arange(5, 21, device=DEVICE).view(2, 8)
MASK = torch.tensor([[1] * 5 + [0] * 3, [1] * 8], device=DEVICE)


def test_a_hybrid_with_only_attention_layers_is_not_recurrent():
    sizes = {"num_local_experts": 0, "shared_intermediate_size": 32, "mamba_n_heads": 4, "mamba_d_head": 16}
    model = small_model("granitemoehybrid", layer_types=["attention"] * 2, **sizes)
    options = {"attention_mask": MASK.roll(-1, 1), "max_new_tokens": 3, "do_sample": False}
    expected = model.generate(IDS, **options)
    rope_patch.apply(strict=True)
    assert torch.equal(model.generate(IDS, **options), expected)


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5"])
@torch.no_grad()
def test_the_refusal_follows_the_rows_that_are_kept(name):
    model = small_model(name, layer_types=["conv", "full_attention"]) if name == "lfm2" else build(name)
    rope_patch.apply(strict=True)

    def continued(row):
        cache = cache_of(model(input_ids=IDS, attention_mask=MASK, use_cache=True))
        cache.reorder_cache(torch.tensor([1, 0]))
        cache.reorder_cache(torch.tensor([1 - row]))
        return model(input_ids=IDS[1:, :1], past_key_values=cache).logits[0, -1]

    expected = model(input_ids=torch.cat([IDS[1:], IDS[1:, :1]], 1)).logits[0, -1]
    torch.testing.assert_close(continued(1), expected, atol=1e-3, rtol=0)
    with pytest.raises(rope_patch.RopePatchError, match="does not match its tokens"):
        continued(0)
