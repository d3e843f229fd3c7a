"""How packed samples reach the gated delta rule: side by side, or by the boundaries that a kernel takes."""

import inspect
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rope_patch
from rope_patch._batch import record
from rope_patch._forward.backends import linear_attention
from rope_patch._forward.backends.linear_attention import into_shorter_rows
from tests.forward.samples import alone, assert_same, model_for, offsets_of, pack, random_samples, together, without
from tests.forward.vision.reference import cache_of
from tests.support.stack import DEVICE, families

pytestmark = pytest.mark.stacks
hybrid = pytest.mark.parametrize("family", families("qwen3_5"))


def spread(lengths, rows=1):
    ids, offsets = (
        torch.zeros(rows, sum(lengths) // rows, dtype=torch.long),
        torch.tensor([0, *lengths]).cumsum(0).int(),
    )
    return into_shorter_rows(record.read({"input_ids": ids, "cu_seq_lens_q": offsets}))


@given(st.lists(st.integers(1, 40) | st.integers(1, 2000), min_size=1, max_size=60))
def test_samples_are_spread_whole_and_in_order_with_little_padding(lengths):
    if (rows := spread(lengths)) is None:
        return
    assert len(rows.attention_mask) > 1 and rows.attention_mask.numel() <= 1.25 * sum(lengths)
    assert sorted(rows.gather_indices[rows.attention_mask].tolist()) == list(range(sum(lengths)))
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    held = [sources[real] for sources, real in zip(rows.gather_indices, rows.attention_mask, strict=True)]
    assert all((tokens.diff() > 0).all() for tokens in held)
    assert sum(len(sample[tokens].unique()) for tokens in held) == len(lengths)


@pytest.mark.parametrize(
    ("lengths", "rows", "shape"),
    [([512] * 16, 1, (16, 512)), ([4] * 512, 1, (8, 256)), ([512] * 2, 2, None), ([4000, 10, 10], 1, None)],
)
def test_the_rows_are_as_short_as_pays(lengths, rows, shape):
    found = spread(lengths, rows)
    assert (found and found.attention_mask.shape) == shape


def shapes_of_the_recurrence(monkeypatch):
    """Its first step is to normalise the queries and the keys."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    seen, normalise = [], modeling.l2norm
    monkeypatch.setattr(modeling, "l2norm", lambda x, **options: seen.append(x.shape) or normalise(x, **options))
    return seen


@hybrid
def test_pytorchs_version_gets_the_samples_side_by_side(family, monkeypatch):
    model, samples = model_for(family, text_only=True), random_samples(70, 30, 41, 66, 3)
    expected, seen = alone(model, samples), shapes_of_the_recurrence(monkeypatch)
    monkeypatch.setattr(linear_attention, "_MIN_WIDTH", 1)
    rope_patch.apply(strict=True)
    for batch, rows in ((pack(samples), 3), (pack(samples[:2], samples[2:], left=2), 3)):
        assert_same(together(model, batch, use_cache=False), expected)
        assert seen[-1][0] == rows


@hybrid
def test_padding_and_the_state_that_is_cached_are_as_in_one_long_row(family, monkeypatch):
    model, samples = model_for(family, text_only=True), random_samples(30, 20, 9, 21, 8)
    rope_patch.apply(strict=True)

    def outputs():
        cache = cache_of(model(**pack(samples), use_cache=True))
        step = {"input_ids": samples[0][None, :1], "position_ids": torch.tensor([[8]], device=DEVICE)}
        padded = pack(samples[:1], samples[1:], left=3)
        return model(**step, past_key_values=cache).logits, model(**padded, use_cache=False).logits

    expected = outputs()
    monkeypatch.setattr(linear_attention, "_MIN_WIDTH", 1)
    torch.testing.assert_close(outputs(), expected, atol=1e-4, rtol=1e-4)


def with_hub_kernels(model, listens=True):
    """The real `kernelize`, with stand-ins for the hub's kernels that run transformers' code on each segment."""
    kernels = pytest.importorskip("kernels", exc_type=ImportError)
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    if not hasattr(modeling.torch_chunk_gated_delta_rule, "kernel_layer_name"):
        pytest.skip("this transformers binds no hub kernel to linear attention")
    plain_conv, plain_rule = (
        inspect.unwrap(inspect.getclosurevars(type(kernel_module).forward).nonlocals["func"])
        for kernel_module in (modeling.causal_conv1d_fn, modeling.torch_chunk_gated_delta_rule)
    )
    calls = []

    def convolve(self, hidden_states, weight, bias=None, activation=None, dilation=1, **kwargs):
        calls.append(hidden_states)
        if (samples := kwargs.get("seq_idx")) is None:
            return plain_conv(hidden_states, weight, bias, activation)
        parts = (row.split(sample_ids.unique_consecutive(return_counts=True)[1].tolist(), 1)
                 for row, sample_ids in zip(hidden_states, samples, strict=True))  # fmt: skip
        return torch.cat([torch.cat([plain_conv(x[None], weight, bias, activation) for x in row], 2) for row in parts])

    def deaf(self, query, key, value, g, beta, chunk_size=64, initial_state=None, output_final_state=False,
             use_qk_l2norm_in_kernel=False, **kwargs):  # fmt: skip
        return plain_rule(query, key, value, g, beta, 64, initial_state, output_final_state, use_qk_l2norm_in_kernel)

    def recur(self, query, key, value, g, beta, chunk_size=64, initial_state=None, output_final_state=False,
              use_qk_l2norm_in_kernel=False, **kwargs):  # fmt: skip
        calls.append(edges := kwargs["cu_seqlens"].tolist())
        assert len(query) == 1
        options = 64, None, True, use_qk_l2norm_in_kernel
        parts = [plain_rule(*(x[:, a:b] for x in (query, key, value, g, beta)), *options) for a, b in pairwise(edges)]
        outputs, states = zip(*parts, strict=True)
        return torch.cat(outputs, 1), torch.cat(states) if output_final_state else None

    class Repository:
        def __init__(self, forward):
            self.load = lambda: type("Layer", (torch.nn.Module,), {"forward": forward})

    layers = {"causal_conv1d_fn": convolve, "chunk_gated_delta_rule": recur if listens else deaf}
    mapping = {name: {"xpu": Repository(forward)} for name, forward in layers.items()}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="xpu")
    return calls


@hybrid
@pytest.mark.parametrize("use_cache", [False, True])
def test_hub_kernels_get_their_own_boundaries_and_no_copy(family, use_cache):
    model, samples = model_for(family, text_only=True), random_samples(5, 1, 7)
    expected, calls, projected = alone(model, samples), with_hub_kernels(model), []
    model.model.layers[0].linear_attn.in_proj_qkv.register_forward_hook(lambda *call: projected.append(call[2]))
    row = {**without(pack(samples), "attention_mask"), "use_cache": False}
    told = {**offsets_of(samples), "seq_idx": (row["position_ids"] == 0).cumsum(1).int()}
    assert_same(together(model, row, **told), expected)
    rope_patch.apply(strict=True)
    assert_same(together(model, row, **told), expected)
    assert calls[-2].data_ptr() == projected[-1].data_ptr() and calls[-1] == [0, 5, 6, 13]
    assert rope_patch.status().repairs == {}

    assert_same(together(model, {**row, "use_cache": use_cache}), expected)
    assert calls[-1] == [0, 5, 6, 13]
    assert rope_patch.status().repairs["packed linear attention"] == 1
    assert_same(together(model, pack(samples[:2], samples[2:], left=2), use_cache=False), expected)
    assert calls[-2].data_ptr() == projected[-1].data_ptr() and calls[-1] == [0, 7, 9, 18]


@hybrid
def test_a_hub_kernel_that_knows_no_boundaries_is_restarted_by_its_gates(family):
    model, samples = model_for(family, text_only=True), random_samples(5, 1, 7)
    expected = alone(model, samples)
    with_hub_kernels(model, listens=False)
    rope_patch.apply(strict=True)
    assert_same(together(model, pack(samples), **offsets_of(samples), use_cache=False), expected)
