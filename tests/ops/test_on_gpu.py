"""What the interpreter cannot show."""

import pytest
import torch

from rope_patch import ops
from tests.ops import truth
from tests.ops.truth import table, tensor

pytestmark = pytest.mark.gpu


def every_op(q, k, weight, cos, sin):
    outputs = [
        *ops.rope(q, k, cos, sin),
        *ops.qk_norm_rope(q, k, weight, weight, cos, sin, eps=1e-6),
        *ops.mla_rope(q, q, k[:, :, :1], cos, sin, interleaved=True)[:2],
    ]
    return *outputs, *torch.autograd.grad(outputs, (q, k, weight), [y.detach() for y in outputs])


def inputs(batch, seq, layout="contiguous"):
    q, k = (tensor((batch, seq, heads, 64), torch.bfloat16, layout) for heads in (4, 2))
    return q, k, torch.randn(64, device="cuda").requires_grad_(), *table(batch, seq, 64, torch.bfloat16)


def test_lengths_and_batches_compile_nothing_new(monkeypatch):
    import triton

    every_op(*inputs(2, 5))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"]))
    for batch, seq in [(1, 1), (1, 16), (3, 17), (16, 1), (2, 4096)]:
        every_op(*inputs(batch, seq))
        every_op(*inputs(batch, seq, "heads_first"))
    assert compiled == []


def test_every_run_gives_the_same_bits():
    arguments = inputs(4, 3001)
    first = every_op(*arguments)
    for _ in range(5):
        assert all(torch.equal(a, b) for a, b in zip(first, every_op(*arguments), strict=True))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_waits_for_the_gpu_and_a_graph_can_be_captured():
    q, k, weight, cos, sin = arguments = inputs(2, 33)
    every_op(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        every_op(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            captured = ops.qk_norm_rope(q, k, weight, weight, cos, sin, eps=1e-6)
        q.normal_()
        graph.replay()
        torch.testing.assert_close(captured, ops.qk_norm_rope(q, k, weight, weight, cos, sin, eps=1e-6))


@pytest.mark.parametrize("name", ops.__all__)
def test_offsets_past_two_to_the_31(name):
    seq, heads, dim = 2**19 + 64, 32, 128
    q = torch.randn(1, seq, heads, dim, device="cuda", dtype=torch.bfloat16).requires_grad_()
    k = torch.randn(1, seq, 1, dim, device="cuda", dtype=torch.bfloat16)
    cos, sin, weight = k[:, :, 0].cos(), k[:, :, 0].sin(), k[0, 0, 0]
    assert q.numel() > 2**31

    def run(q, k, cos, sin):
        if name == "rope":
            out = ops.rope(q, k, cos, sin)[0]
        elif name == "qk_norm_rope":
            out = ops.qk_norm_rope(q, k, weight, weight, cos, sin, eps=1e-6)[0]
        else:
            out = ops.mla_rope(q, k, k, cos, sin, interleaved=True)[0]
        return out[:, -8:].clone(), torch.autograd.grad(out, q, q.detach())[0][:, -8:].clone()

    whole = run(q, k, cos, sin)
    tail = run(*[x[:, -8:].clone() for x in (q, k, cos, sin)])
    assert all(torch.equal(a, b) for a, b in zip(whole, tail, strict=True))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_launch_goes_to_the_tensors_own_device():
    q, k, _, cos, sin = (x.detach().to("cuda:1") for x in inputs(2, 5))
    for _ in range(2):
        assert truth.error(ops.rope(q, k, cos, sin)[0], truth.rotate(q.double(), cos, sin)) < 5e-3
    assert torch.cuda.current_device() == 0
