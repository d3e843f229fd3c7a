"""The real megatron-core kernels, with the plugin around them."""

import pytest
import torch
import triton

import rope_patch
from tests.ops import truth
from tests.support import process
from tests.support.stack import DEVICE

megatron = pytest.importorskip("megatron.core.fusions.fused_mla_yarn_rope_apply")
# Bound before any apply(), as Megatron's own attention module binds them.
for_q, for_kv = megatron.fused_apply_mla_rope_for_q, megatron.fused_apply_mla_rope_for_kv
PLAIN, ROTARY, VALUE = 8, 16, 8


@pytest.fixture
def block_size(monkeypatch):
    """Fixes what the autotuner would choose: it needs a GPU to time with, and may choose any of its sizes."""

    def fix(size):
        for name in dir(megatron):
            if name.endswith("_kernel"):
                monkeypatch.setattr(getattr(megatron, name), "configs", [triton.Config({"BLOCK_H": size})])

    return fix


def inputs(layout, heads):
    tokens = (5, 2) if layout == "sbhd" else (10,)
    shapes = [(heads, PLAIN + ROTARY), (heads, PLAIN + VALUE), (1, ROTARY)]
    cu_seqlens = None if layout == "sbhd" else torch.tensor([0, 3, 8, 10], device=DEVICE, dtype=torch.int32)
    return *(torch.randn(*tokens, *shape, device=DEVICE).requires_grad_() for shape in shapes), cu_seqlens


def tables(rows, width=ROTARY):
    return [x.reshape(rows, 1, 1, width).contiguous() for x in truth.table(1, rows, width)]


@pytest.mark.parametrize("layout", ["sbhd", "thd"])
@pytest.mark.parametrize(("heads", "block"), [(6, 4), (5, 2), (3, 8)])
def test_any_head_count_gives_mla_ropes_values(layout, heads, block, block_size):
    block_size(block)
    *leaves, cu_seqlens = inputs(layout, heads)
    q, kv, shared = leaves
    cos, sin = tables(5)
    rows = [0, 0, 1, 1, 2, 2, 3, 3, 4, 4] if layout == "sbhd" else [0, 1, 2, 0, 1, 2, 3, 4, 0, 1]
    flat = [x.reshape(1, 10, *x.shape[-2:]) for x in leaves]
    expected = rope_patch.ops.mla_rope(*flat, *(x.view(1, 5, ROTARY)[:, rows] for x in (cos, sin)), interleaved=True)

    rope_patch.apply(strict=True)
    found = (
        for_q(q.clone(), cos, sin, PLAIN, ROTARY, cu_seqlens),
        *for_kv(kv, shared, cos, sin, ROTARY, PLAIN, VALUE, cu_seqlens),
    )
    torch.testing.assert_close([x.flatten() for x in found], [x.flatten() for x in expected])
    gradients = [torch.autograd.grad(sum(x.sin().sum() for x in outputs), leaves) for outputs in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", ["sbhd", "thd"])
@pytest.mark.parametrize(
    ("rows", "width", "message"),
    [(5, 4, "4 wide, but 16 .*rotary_percent"), (5, 32, "32 wide, but 16"), (4, 16, "4 positions, .* 5 tokens")],
)
def test_a_table_that_does_not_fit_is_refused_before_a_launch(layout, rows, width, message, monkeypatch):
    rope_patch.apply(strict=True)
    for name in ("rotary_fwd_q_kernel", "rotary_fwd_kv_kernel"):
        monkeypatch.setattr(megatron, name, None)
    q, kv, shared, cu_seqlens = inputs(layout, 4)
    with pytest.raises(rope_patch.RopePatchError, match=message):
        for_q(q, *tables(rows, width), PLAIN, ROTARY, cu_seqlens_q=cu_seqlens)
    with pytest.raises(rope_patch.RopePatchError, match=message):
        for_kv(kv, shared, *tables(rows, width), ROTARY, PLAIN, VALUE, cu_seqlens_kv=cu_seqlens)


def test_boundaries_are_read_again_when_they_change(block_size):
    block_size(2)
    rope_patch.apply(strict=True)
    q, _, _, cu_seqlens = inputs("thd", 2)
    for_q(q.detach(), *tables(5), PLAIN, ROTARY, cu_seqlens)
    cu_seqlens[-1] = 9
    with pytest.raises(rope_patch.RopePatchError, match="tokens 0 to 9, but there are 10"):
        for_q(q.detach(), *tables(5), PLAIN, ROTARY, cu_seqlens)


def test_apply_before_the_import():
    done = process.script(
        """
        import rope_patch, torch
        rope_patch.apply(strict=True)
        from megatron.core.transformer.multi_latent_attention import fused_apply_mla_rope_for_q
        narrow = torch.ones(5, 1, 1, 4)
        fused_apply_mla_rope_for_q(torch.ones(5, 1, 4, 24), narrow, narrow, 8, 16)
        """,
        check=False,
    )
    assert "RopePatchError: cos and sin are 4 wide" in done.stderr
