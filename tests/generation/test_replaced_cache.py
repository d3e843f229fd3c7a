"""Phi-3 replaces its cache past its original length, whatever its rotary scaling is."""

import pytest
import torch

from tests.generation.rollouts import assert_as_unpatched, needs_recent_loop, text_batch
from tests.support.small_models import LONGROPE, small_model

pytestmark = [pytest.mark.stacks, needs_recent_loop]


@pytest.mark.parametrize("length", [10, 20])
@pytest.mark.parametrize("scaling", [{}, {"rope_parameters": LONGROPE}], ids=["default", "longrope"])
def test_a_repeated_prompt_gives_the_unpatched_tokens(length, scaling, graphs):
    model = small_model("phi3", original_max_position_embeddings=16, max_position_embeddings=64, **scaling)
    assert_as_unpatched(model, text_batch([torch.arange(5, 5 + length).tolist()] * 2))
    assert graphs["captures"] == 0
