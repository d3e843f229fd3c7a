"""The real kernels in bf16. Each result must be as close to the unpatched fp32 one as the unpatched bf16 result is."""

import importlib.util

import pytest
import torch

import rope_patch
from tests.forward import kernels
from tests.forward.samples import PAD, alone, errors, model_for, offsets_of, pack, random_samples, together, without
from tests.forward.test_varlen import tower_scores
from tests.generation.test_packed_prompts import generated_logits
from tests.support.stack import families

pytestmark = pytest.mark.gpu

LENGTHS = (150, 1, 2, 67, 1, 300)
# Small weights keep rounding from being amplified; a leak between samples still moves the logits by far more.
CALM = {"initializer_range": 0.05}
needs_fla = pytest.mark.skipif(importlib.util.find_spec("fla") is None, reason="needs flash-linear-attention")


@pytest.fixture
def varlen_calls(monkeypatch):
    calls = []

    def spy(query, *args, scale=None, window_size=(-1, -1), **options):
        calls.append(len(query))
        return kernels.PYTORCH_KERNEL(query, *args, scale=scale, window_size=window_size, **options)

    spy.__wrapped__ = kernels.PYTORCH_KERNEL
    monkeypatch.setattr(kernels.torch_varlen, "varlen_attn", spy)
    monkeypatch.setattr(kernels.varlen, "pays_for_padding", lambda *shape: True)
    return calls


def assert_as_close(actual, unpatched, truth):
    ours, theirs = errors(actual, truth), errors(unpatched, truth)
    print(f"logits {ours['logits']:.4f} (unpatched {theirs['logits']:.4f}), worst {max(ours.values()):.4f}")
    wrong = {name: (error, theirs[name]) for name, error in ours.items() if not error < 3 * theirs[name] + 0.01}
    assert not wrong, wrong


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}),
        ("qwen3", {"head_dim": 256}),
        ("mistral", {"sliding_window": 40}),
        ("deepseek_v3", {}),
        ("qwen2_5_vl", {}),
        ("qwen3_vl", {}),
        ("qwen3_5", {}),
    ],
)
def test_packed_and_padded_text(family, config, varlen_calls):
    model, samples = model_for(family, **CALM, **config), random_samples(*LENGTHS)
    truth, unpatched = alone(model, samples), alone(model.bfloat16(), samples)
    rope_patch.apply(strict=True)
    padded = pack(*[[sample] for sample in samples], left=3)
    for batch in (without(pack(samples), "attention_mask"), pack(samples[:4], samples[4:], left=5), padded):
        varlen_calls.clear()
        assert_as_close(together(model, batch), unpatched, truth)
        if batch is not padded:
            assert varlen_calls == [sum(LENGTHS)] * (1 if family == "qwen3_5" else 2)


def test_right_padding_scores_as_unpatched(varlen_calls):
    model, batch = model_for("qwen3", **CALM), pack(*[[sample] for sample in random_samples(*LENGTHS)])
    batch = {"input_ids": batch["input_ids"] % PAD, "attention_mask": batch["attention_mask"]}
    truth, unpatched = together(model, batch), together(model.bfloat16(), batch)
    rope_patch.apply(strict=True)
    assert_as_close(together(model, batch), unpatched, truth)
    assert varlen_calls[1::2] == [sum(LENGTHS)] * 2


def test_samples_of_one_token(varlen_calls):
    model, samples = model_for("qwen3", **CALM), random_samples(1, 1, 1)
    truth, unpatched = alone(model, samples), alone(model.bfloat16(), samples)
    rope_patch.apply(strict=True)
    assert_as_close(together(model, pack(samples), **offsets_of(samples)), unpatched, truth)
    assert varlen_calls


def test_autocast_with_fp32_weights(varlen_calls):
    model, samples = model_for("qwen3", **CALM), random_samples(*LENGTHS)
    truth = alone(model, samples)
    model.forward = torch.autocast("cuda", torch.bfloat16)(model.forward)
    unpatched = alone(model, samples)
    rope_patch.apply(strict=True)
    assert_as_close(together(model, pack(samples)), unpatched, truth)
    assert len(varlen_calls) == 2


@pytest.mark.parametrize("family", families("qwen2_vl", "qwen2_5_vl", "qwen3_vl"))
def test_towers(family, varlen_calls):
    model, sizes = model_for(family), ((9, 11), (1, 1), (4, 2))
    truth, unpatched = tower_scores(model, family, sizes), tower_scores(model.bfloat16(), family, sizes)
    rope_patch.apply(strict=True)
    assert_as_close(tower_scores(model, family, sizes), unpatched, truth)
    assert len(varlen_calls) == 2


@pytest.mark.parametrize("whole", [True, False], ids=["model", "layers"])
def test_inductor(whole):
    model, samples = model_for("qwen3", **CALM, num_hidden_layers=1), random_samples(*LENGTHS)
    truth, unpatched = alone(model, samples), alone(model.bfloat16(), samples)
    rope_patch.apply(strict=True)
    torch.compiler.reset()
    row = without(pack(samples), "attention_mask")
    (model if whole else model.model.layers[0]).compile(fullgraph=True)
    assert_as_close(together(model, row, **offsets_of(samples), use_cache=False), unpatched, truth)
    assert_as_close(together(model, pack(samples[:4], samples[4:]), use_cache=False), unpatched, truth)


def test_memory_grows_with_the_tokens_and_not_their_square():
    model = model_for("llama").bfloat16()
    rope_patch.apply(strict=True)
    batch = pack(random_samples(*[512] * 128))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(**batch, use_cache=False, logits_to_keep=1).logits.sum().backward()
    assert torch.cuda.max_memory_allocated() - before < (512 * 128) ** 2 / 4


@pytest.mark.parametrize("left", [0, 3])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("family", families("qwen3_5"))
def test_flash_code_on_pytorchs_flash_kernels(family, rows, left, monkeypatch):
    model, samples = model_for(family, **CALM, text_only=True), random_samples(70, 33)[:rows]
    truth, unpatched = alone(model, samples), alone(model.bfloat16(), samples)
    rope_patch.apply(strict=True)
    ids = torch.stack([torch.nn.functional.pad(sample, (left + 70 - len(sample), 0), value=PAD) for sample in samples])
    batch = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
    kernels.use_flash(model, monkeypatch)
    assert_as_close(together(model, batch), unpatched, truth)
    assert_as_close(together(model, pack(samples, left=left)), unpatched, truth)

    logits = generated_logits(model, **batch)
    assert model.generate(**batch, max_new_tokens=4, min_new_tokens=4, do_sample=True).shape[1] == ids.shape[1] + 4
    rope_patch.revert()
    reference = model_for(family, **CALM, text_only=True)
    for sample, actual in zip(samples, logits, strict=True):
        chosen = actual.index_fill(1, torch.tensor([model.config.eos_token_id], device="cuda"), -torch.inf).argmax(1)
        expected = reference(torch.cat([sample, chosen[:-1]])[None]).logits[0, -3:]
        assert (actual - expected).norm() / expected.norm() < 0.04


def linear_model():
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    return model_for("qwen3_5", **CALM, **sizes, text_only=True).bfloat16()


@needs_fla
@torch.no_grad()
def test_fla_restarts(monkeypatch):
    from fla.ops.gated_delta_rule import chunk

    calls, run = [], chunk.chunk_gated_delta_rule_fwd
    monkeypatch.setattr(chunk, "chunk_gated_delta_rule_fwd", lambda **inputs: calls.append(1) or run(**inputs))
    model, samples = linear_model(), random_samples(*LENGTHS)
    expected = torch.cat([model(sample[None], use_cache=False).logits[0] for sample in samples]).float()

    def error(batch, **options):
        logits = model(**batch, **options, use_cache=False).logits[batch["input_ids"] != PAD]
        return float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).max())

    row = without(pack(samples), "attention_mask")
    unpatched = error(row)
    rope_patch.apply(strict=True)
    calls.clear()
    ours = [error(row), error(pack(samples[:4], samples[4:], left=2)), error(row, **offsets_of(samples))]
    print(f"worst token: unpatched {unpatched:.4f}, patched {ours}")
    assert len(calls) == 3
    assert max(ours) < 0.05 < unpatched


@needs_fla
def test_fla_gradients():
    from fla import utils

    if utils.IS_NVIDIA_HOPPER and not getattr(utils, "TRITON_ABOVE_3_7_1", True):
        pytest.skip("flash-linear-attention refuses its backward pass on Hopper before Triton 3.7.1")
    model, samples = linear_model(), random_samples(*LENGTHS)
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    assert max(errors(together(model, pack(samples), use_cache=False), expected).values()) < 0.1


@pytest.mark.parametrize("use_cache", [False, True])
def test_causal_conv1d_restarts(use_cache, monkeypatch):
    interface = pytest.importorskip("causal_conv1d.causal_conv1d_interface")
    told, apply = [], interface.CausalConv1dFn.apply
    monkeypatch.setattr(
        interface.CausalConv1dFn, "apply", lambda *args: told.append(args[3] is not None) or apply(*args)
    )
    model, samples = model_for("qwen3_5", **CALM), random_samples(*LENGTHS)
    truth, unpatched = alone(model, samples), alone(model.bfloat16(), samples)
    rope_patch.apply(strict=True)
    for batch in (pack(samples), pack(samples[:4], samples[4:], left=2)):
        told.clear()
        assert_as_close(together(model, batch, use_cache=use_cache), unpatched, truth)
        assert told == [True]
