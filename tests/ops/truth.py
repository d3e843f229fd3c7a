"""The operations in float64, as complex multiplication, and inputs for them."""

import torch
from hypothesis import strategies as st

from tests.support.stack import DEVICE

LAYOUTS = ["contiguous", "heads_first", "packed", "channels_apart", "odd_start"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# One rounding of the result. The interpreter truncates to bf16 where a GPU rounds, which doubles that.
TOLERANCE = {torch.float32: 2e-6, torch.float16: 6e-4, torch.bfloat16: 5e-3 if DEVICE == "cuda" else 9e-3}

layouts, dtypes = st.sampled_from(LAYOUTS), st.sampled_from(DTYPES)


def tensor(shape, dtype=torch.float32, layout="contiguous"):
    """Random values in a buffer whose unused parts are NaN, so that a stray read shows."""
    batch, seq, heads, dim = shape
    new = lambda *size: torch.full(size, torch.nan, dtype=dtype, device=DEVICE)  # noqa: E731
    view = {
        "contiguous": lambda: new(batch + 2, seq, heads, dim)[1:-1],
        "heads_first": lambda: new(batch, heads + 1, seq, dim)[:, :heads].transpose(1, 2),
        "packed": lambda: new(batch, seq, heads, 3, dim)[:, :, :, 1],
        "channels_apart": lambda: new(batch, heads, dim + 1, seq)[:, :, :dim].permute(0, 3, 1, 2),
        "odd_start": lambda: new(batch, seq, heads, dim + 3)[..., 1 : dim + 1],
    }[layout]()
    return view.copy_(torch.randn(shape)).requires_grad_()


def table(batch, seq, rotary, dtype=torch.float32):
    angles = (torch.rand(batch, seq, rotary // 2) * 6.28).repeat(1, 1, 2)
    buffer = torch.full((2, batch, seq + 1, rotary + 8), torch.nan, dtype=dtype, device=DEVICE)
    return buffer[:, :, :seq, :rotary].copy_(torch.stack([angles.cos(), angles.sin()])).unbind()


def rotate(x, cos, sin, pairs_in=False, pairs_out=False):
    half = cos.shape[-1] // 2
    turn = torch.complex(cos[..., :half].double(), sin[..., :half].double())[:, :, None]
    head, rest = x[..., : 2 * half], x[..., 2 * half :]
    z = turn * (torch.complex(head[..., ::2], head[..., 1::2]) if pairs_in else torch.complex(*head.chunk(2, -1)))
    return torch.cat([torch.view_as_real(z).flatten(-2), rest] if pairs_out else [z.real, z.imag, rest], -1)


def norm(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def error(found, expected):
    assert found.shape == expected.shape
    return ((found.double() - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def assert_matches(operation, truth, inputs, grad_layout="contiguous"):
    """Outputs and gradients equal the truth's, and neither pass changes what it was given."""
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    found, expected = operation(*inputs), truth(*exact)
    incoming = [tensor(y.shape, y.dtype, grad_layout).detach() for y in found]
    wide = [grad.double() for grad in incoming]
    found_grads = torch.autograd.grad(found, [x for x in inputs if x.requires_grad], incoming)
    expected_grads = torch.autograd.grad(expected, [x for x in exact if x.requires_grad], wide)
    for ours, right in zip((*found, *found_grads), (*expected, *expected_grads), strict=True):
        assert error(ours, right) <= TOLERANCE[inputs[0].dtype]
    assert all(y.dtype == inputs[0].dtype for y in found)
    assert all(torch.equal(a.double(), b) for a, b in zip((*inputs, *incoming), (*exact, *wide), strict=True))
