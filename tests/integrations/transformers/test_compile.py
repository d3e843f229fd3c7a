"""torch.compile works wherever it does unpatched."""

import pytest
import torch

import rope_patch
from rope_patch.testing import tiny_model
from tests.support.models import assert_same, greedy, logits_and_gradients, padded_batch
from tests.support.stack import DEVICE, families


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def batch_of(length):
    mask = torch.ones(2, length, dtype=torch.long, device=DEVICE)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(200, (2, length), device=DEVICE), "attention_mask": mask}


@pytest.mark.parametrize("family", families("llama", "qwen3", "qwen3_vl", "deepseek_v3"))
def test_one_whole_graph_serves_every_length(family):
    model = tiny_model(family, num_hidden_layers=1).to(DEVICE).train()
    batches = [batch_of(length) for length in (5, 9, 14)]
    unpatched = [logits_and_gradients(model, batch) for batch in batches]
    rope_patch.apply(strict=True)
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, expected in zip(batches, unpatched, strict=True):
            assert_same(logits_and_gradients(model, batch, compiled), expected)


@pytest.mark.gpu
def test_generation_with_a_static_cache_runs_as_cuda_graphs():
    from transformers import CompileConfig

    model, batch = tiny_model("qwen3").to(DEVICE), padded_batch("qwen3")
    unpatched = greedy(model, batch)
    rope_patch.apply(strict=True)
    counters = torch._dynamo.utils.counters
    counters.clear()
    config = CompileConfig(fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        assert greedy(model, batch, cache_implementation="static", compile_config=config) == unpatched
    assert counters["stats"]["unique_graphs"] > 0
    assert not counters["inductor"]["cudagraph_skips"]
