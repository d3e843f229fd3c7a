"""Each token once, in layers that are compiled one by one, as Unsloth's are."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import rope_patch
from tests.forward.samples import assert_same, model_for, together
from tests.forward.test_token_savings import group, tokens_run


@pytest.mark.parametrize("backend", ["sdpa", "varlen"])
def test_compiled_layers_do_not_compile_again_for_each_batch(backend, monkeypatch):
    model, counter = model_for("qwen3", backend, monkeypatch, num_hidden_layers=1), CompileCounter()
    batches = [group(6 + index, (3, 5 + 2 * index, 2)) for index in range(4)]
    expected = [together(model, batch) for batch in batches]
    rope_patch.apply(strict=True)
    torch.compiler.reset()
    model.model.layers[0].compile(backend=counter)
    frames = []
    for batch, unpatched_result in zip(batches, expected, strict=True):
        found, run = tokens_run(lambda: together(model, batch))  # noqa: B023
        assert_same(found, unpatched_result)
        assert run < batch["attention_mask"].sum()
        frames.append(counter.frame_count)
    assert frames[1] == frames[-1]
