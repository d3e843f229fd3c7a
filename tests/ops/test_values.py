"""The operations against float64, over shapes, strides and dtypes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rope_patch import ops
from tests.ops import truth
from tests.ops.truth import assert_matches, dtypes, layouts, table, tensor
from tests.support.kernels import count_launches
from tests.support.stack import DEVICE

# On a GPU each example compiles kernels of its own.
examples = settings(max_examples=12 if DEVICE == "cuda" else 40)
head_dims = st.sampled_from([4, 6, 20, 64, 72, 80, 96, 128, 256])


@st.composite
def rotations(draw):
    batch, seq, dim, dtype = draw(st.integers(1, 3)), draw(st.integers(1, 4)), draw(head_dims), draw(dtypes)
    rotary = draw(st.one_of(st.just(dim), st.integers(1, dim // 2).map(lambda half: 2 * half)))
    torch.manual_seed(draw(st.integers(0, 99)))
    q = tensor((batch, seq, draw(st.sampled_from([1, 2, 7, 19])), dim), dtype, draw(layouts))
    k = tensor((batch, seq, draw(st.integers(1, 3)), dim), dtype, draw(layouts))
    return q, k, *table(draw(st.sampled_from([1, batch])), seq, rotary, draw(st.sampled_from([dtype, torch.float32])))


def check_rope(q, k, cos, sin, interleaved=False, grad_layout="contiguous"):
    assert_matches(
        lambda q, k: ops.rope(q, k, cos, sin, rotary_dim=cos.shape[-1], interleaved=interleaved),
        lambda *both: [truth.rotate(x, cos, sin, interleaved, interleaved) for x in both],
        (q, k),
        grad_layout,
    )


def check_norm_rope(q, k, cos, sin, offset=0.0, trained=(True, True), grad_layout="contiguous"):
    weights = [torch.randn(q.shape[-1], device=DEVICE).to(q.dtype).requires_grad_(flag) for flag in trained]
    assert_matches(
        lambda *x: ops.qk_norm_rope(*x, cos, sin, eps=1e-2, weight_offset=offset, rotary_dim=cos.shape[-1]),
        lambda q, k, a, b: [truth.rotate(truth.norm(x, w + offset, 1e-2), cos, sin) for x, w in ((q, a), (k, b))],
        (q, k, *weights),
        grad_layout,
    )


def check_mla(tokens, heads, plain, rotary, value, interleaved, dtype=torch.float32, layout="contiguous"):
    cos, sin = table(*tokens, rotary, dtype)

    def exact(q, kv, shared):
        key = truth.rotate(shared, cos, sin, interleaved).expand(-1, -1, heads, -1)
        query = truth.rotate(q[..., plain:], cos, sin, interleaved)
        return torch.cat([q[..., :plain], query], -1), torch.cat([kv[..., :plain], key], -1), kv[..., plain:]

    shapes = [(heads, plain + rotary), (heads, plain + value), (1, rotary)]
    inputs = [tensor((*tokens, *shape), dtype, layout) for shape in shapes]
    assert_matches(lambda *x: ops.mla_rope(*x, cos, sin, interleaved=interleaved), exact, inputs, layout)


@examples
@given(rotations(), st.booleans(), layouts)
def test_rope(backend, inputs, interleaved, grad_layout):
    check_rope(*inputs, interleaved, grad_layout)


@examples
@given(rotations(), st.sampled_from([0.0, 1.0]), st.tuples(st.booleans(), st.booleans()), layouts)
def test_qk_norm_rope(backend, inputs, offset, trained, grad_layout):
    check_norm_rope(*inputs, offset, trained, grad_layout)


@examples
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 3)),
    st.sampled_from([1, 3, 6, 37]),
    st.sampled_from([0, 5, 24, 128]),
    st.sampled_from([2, 12, 64]),
    st.sampled_from([1, 24, 128]),
    st.booleans(),
    dtypes,
    layouts,
)
def test_mla_rope(backend, tokens, heads, plain, rotary, value, interleaved, dtype, layout):
    check_mla(tokens, heads, plain, rotary, value, interleaved, dtype, layout)


@pytest.mark.parametrize(
    ("q_heads", "k_heads", "dim", "rotary", "layout"),
    [(9, 3, 64, 64, "heads_first"), (16, 16, 72, 72, "packed"), (5, 1, 80, 80, "odd_start"),
     (28, 4, 96, 96, "channels_apart"), (32, 8, 128, 128, "contiguous"), (16, 4, 256, 64, "packed")],
)  # fmt: skip
def test_awkward_shapes_take_one_launch_a_pass(triton_backend, q_heads, k_heads, dim, rotary, layout):
    q, k = (tensor((3, 3, heads, dim), torch.bfloat16, layout) for heads in (q_heads, k_heads))
    tables = table(3, 3, rotary, torch.bfloat16)
    with count_launches() as launches:
        check_rope(q, k, *tables)
        check_norm_rope(q, k, *tables)
        check_mla((1, 3), q_heads, dim - 8, 24, 40, True, torch.bfloat16, layout)
    assert launches == {"rope": 2, "norm_rope": 1, "norm_rope_backward": 1, "latent": 2}


@pytest.mark.parametrize("trained", [False, True])
def test_awkward_counts_of_tokens_and_heads(triton_backend, trained):
    """More tokens than one program sums over, and more heads than one block holds."""
    q, k = (tensor((2, 35, heads, 72), torch.bfloat16, "packed") for heads in (6, 1))
    check_norm_rope(q, k, *table(2, 35, 48, torch.bfloat16), 1.0, (trained, trained))
    check_mla((1, 2), 131, 8, 16, 8, trained)


@pytest.mark.parametrize(("q_rows", "k_rows"), [(2500, 1030), (1024, 1), (3, 0)])
def test_the_weights_gradients_are_added_up_over_many_runs(triton_backend, q_rows, k_rows):
    from rope_patch._kernels.weight_sums import add_up

    sums = torch.randint(-9, 9, (q_rows + k_rows, 12), generator=torch.Generator().manual_seed(0)).float().to(DEVICE)
    weights = (sums.new_ones(12), sums.new_ones(12, dtype=torch.float16))
    q_sum, k_sum = add_up(sums, q_rows, weights)
    assert torch.equal(q_sum, sums[:q_rows].sum(0)) and torch.equal(k_sum, sums[q_rows:].sum(0).half())


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_empty_inputs(backend, shape):
    q, k, tables = tensor((*shape, 8)), tensor((*shape, 8)), table(1, shape[1], 8)
    check_rope(q, k, *tables)
    check_norm_rope(q, k, *tables)
    check_mla(shape[:2], shape[2], 4, 8, 4, True)


def test_the_two_halves_of_a_table_may_differ(triton_backend, monkeypatch):
    q, k = tensor((1, 3, 2, 8)), tensor((1, 3, 1, 8))
    cos, sin = torch.randn(1, 8, 3, device=DEVICE).mT, torch.randn(1, 3, 8, device=DEVICE)

    def run():
        outputs = (
            *ops.rope(q, k, cos, sin),
            *ops.rope(q, k, cos, sin, interleaved=True),
            *ops.qk_norm_rope(q, k, sin[0, 0], cos[0, 1], cos, sin, eps=0.0),
            *ops.mla_rope(q, q, k, cos, sin, interleaved=True),
        )
        return outputs, torch.autograd.grad(sum(y.sin().sum() for y in outputs), (q, k))

    by_kernel = run()
    monkeypatch.setenv("ROPE_PATCH_BACKEND", "torch")
    torch.testing.assert_close(by_kernel, run(), atol=1e-4, rtol=1e-4)


def test_bf16_error_is_no_larger_than_unpatched(backend):
    from transformers.models.qwen3 import modeling_qwen3 as unpatched

    if backend == "triton" and DEVICE == "cpu":
        pytest.skip("the interpreter truncates to bf16 where a GPU rounds")
    q, k = tensor((2, 16, 4, 128), torch.bfloat16), tensor((2, 16, 2, 128), torch.bfloat16)
    cos, sin = table(2, 16, 128, torch.bfloat16)
    layer = unpatched.Qwen3RMSNorm(128).to(DEVICE, torch.bfloat16)
    torch.nn.init.normal_(layer.weight, 1, 0.3)
    incoming, wide = torch.randn_like(q), q.detach().double().requires_grad_()
    cases = [
        (ops.rope(q, k, cos, sin), unpatched.apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2), wide),
        (
            ops.qk_norm_rope(q, k, layer.weight, layer.weight, cos, sin, eps=1e-6),
            unpatched.apply_rotary_pos_emb(layer(q), layer(k), cos, sin, unsqueeze_dim=2),
            truth.norm(wide, layer.weight.double(), 1e-6),
        ),
    ]
    for (ours, _), (theirs, _), unrotated in cases:
        exact = truth.rotate(unrotated, cos, sin)
        assert truth.error(ours, exact) <= truth.error(theirs, exact)
        (exact_grad,) = torch.autograd.grad(exact, wide, incoming.double())
        our_error, their_error = (truth.error(*torch.autograd.grad(y, q, incoming), exact_grad) for y in (ours, theirs))
        assert our_error <= their_error
