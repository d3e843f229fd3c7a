"""Packing inside one compiled graph."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import rope_patch
from tests.forward import kernels
from tests.forward.samples import alone, assert_same, model_for, offsets_of, pack, random_samples, together, without
from tests.support.stack import DEVICE, STACK, families


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.stacks
def test_one_graph_serves_every_length_and_packing():
    model, counter = model_for("llama", num_hidden_layers=1), CompileCounter()
    batches = [random_samples(*lengths) for lengths in ((3, 1, 5), (4, 7), (13,))]
    expected = [alone(model, samples) for samples in batches]
    rope_patch.apply(strict=True)
    model.compile(backend=counter, fullgraph=True, dynamic=True)
    for samples, scores in zip(batches, expected, strict=True):
        assert_same(together(model, pack(samples)), scores)
    assert counter.frame_count == 1


@pytest.mark.parametrize("family", families("qwen3_5"))
def test_linear_attention_restarts_in_a_graph(family):
    model, samples = model_for(family, text_only=True), random_samples(3, 1, 5)
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    model.compile(backend="eager", fullgraph=True)
    assert_same(together(model, pack(samples), **offsets_of(samples), use_cache=False), expected)


def test_layers_compiled_one_by_one_take_the_varlen_kernel(monkeypatch):
    model, samples = model_for("llama", "varlen", monkeypatch, num_hidden_layers=1), random_samples(3, 1, 5)
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    model.model.layers[0].compile(backend="eager")
    assert_same(together(model, pack(samples), use_cache=False), expected)
    assert model.varlen_calls == [[0, 3, 4, 9]]


def test_a_collators_offsets_bring_the_varlen_kernel_into_one_graph(monkeypatch):
    model, graphs = model_for("llama", "varlen", monkeypatch, num_hidden_layers=1), []
    # The real operator, which has no CPU kernel: the graph is traced and looked at, and never run.
    monkeypatch.setattr(kernels.torch_varlen, "varlen_attn", kernels.PYTORCH_KERNEL)
    rope_patch.apply(strict=True)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return lambda *inputs: (torch.zeros(1),)

    compiled = torch.compile(
        lambda batch: model(**batch, use_cache=False).logits, backend=backend, fullgraph=True, dynamic=True
    )
    for samples in (random_samples(3, 1, 5), random_samples(4, 7, 2, 8, 1)):
        compiled({**without(pack(samples), "attention_mask"), **offsets_of(samples)})
    assert len(graphs) == 1
    assert "_varlen_attn" in graphs[0]
    assert "scaled_dot_product_attention" not in graphs[0]


@pytest.mark.skipif(DEVICE != "cpu", reason="test_gpu.py has this with the real kernels")
@pytest.mark.parametrize("whole", [True, False], ids=["model", "layers"])
def test_the_real_operator_compiles_forward_and_backward(whole, monkeypatch):
    model, samples = model_for("qwen3", "varlen", monkeypatch, num_hidden_layers=1), random_samples(6, 1, 2, 5)
    monkeypatch.setattr(kernels.torch_varlen, "varlen_attn", kernels.PYTORCH_KERNEL)
    kernels.give_the_operator_cpu_kernels()
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    # Inductor takes a minute on a CPU, so only one stack pays for it.
    backend = "inductor" if STACK == "torch-2.11" else "aot_eager"
    (model if whole else model.model.layers[0]).compile(backend=backend, fullgraph=True)
    with torch.profiler.profile() as profile:
        row = without(pack(samples), "attention_mask")
        assert_same(together(model, row, **offsets_of(samples), use_cache=False), expected)
    assert "torch_attn::_varlen_attn_backward" in {event.name for event in profile.events()}
    assert_same(together(model, pack(samples[:2], samples[2:], left=1), use_cache=False), expected)
