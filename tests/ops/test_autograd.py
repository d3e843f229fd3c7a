"""Whatever works on the unpatched plain tensor maths works on the kernels."""

import pytest
import torch

from rope_patch import ops
from tests.ops.truth import table, tensor
from tests.support.stack import DEVICE

WEIGHT = torch.linspace(0.5, 1.5, 8, device=DEVICE)
OPERATIONS = {
    "rope": ops.rope,
    "qk_norm_rope": lambda q, k, cos, sin: ops.qk_norm_rope(q, k, WEIGHT, WEIGHT, cos, sin, eps=1e-6),
    "mla_rope": lambda q, k, cos, sin: ops.mla_rope(q, q, k, cos, sin, interleaved=True),
}


def after_an_op_that_saves_its_output(loss, q, k, cos, sin):
    return torch.autograd.grad(loss(q.tanh(), k.tanh(), cos, sin), (q, k))


def second_derivative(loss, q, k, cos, sin):
    first = torch.autograd.grad(loss(q, k, cos, sin), (q, k), create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in first), (q, k))


def trained_table(loss, q, k, cos, sin):
    tables = [x.clone().requires_grad_() for x in (cos, sin)]
    return torch.autograd.grad(loss(q, k, *tables), tables)


def per_sample_gradients(loss, q, k, cos, sin):
    return torch.vmap(torch.func.grad(lambda q, k: loss(q[None], k[None], cos, sin)))(q.detach(), k.detach())


def checkpointed(loss, q, k, cos, sin):
    return torch.autograd.grad(torch.utils.checkpoint.checkpoint(loss, q, k, cos, sin, use_reentrant=False), (q, k))


def compiled_whole(loss, q, k, cos, sin):
    torch._dynamo.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    return torch.autograd.grad(compiled(q.clone(), k.clone(), cos.clone(), sin.clone()), (q, k))


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(
    "use",
    [after_an_op_that_saves_its_output, second_derivative, trained_table, per_sample_gradients, checkpointed,
     compiled_whole],
)  # fmt: skip
def test_kernels_agree_with_pytorch(name, use, monkeypatch):
    inputs = (tensor((2, 3, 2, 8)), tensor((2, 3, 1, 8)), *table(1, 3, 8))

    def loss(*arguments):
        return sum(y.sin().sum() for y in OPERATIONS[name](*arguments))

    results = []
    for backend in ("triton", "torch"):
        monkeypatch.setenv("ROPE_PATCH_BACKEND", backend)
        results.append(use(loss, *inputs))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
