"""Under dynamic NTK and LongRoPE, a sample scores in a batch as it does alone on an unpatched model."""

import copy

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import rope_patch
from rope_patch._reporting import optimisations
from rope_patch.testing import tiny_model
from rope_patch.testing._processors import TRANSFORMERS_5
from tests.forward.samples import PAD, pack, random_samples, without
from tests.support.stack import DEVICE, STACK

FACTORS = {"short_factor": [1.0] * 8, "long_factor": [1.0 + index for index in range(8)]}
PHI3 = {
    "vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2,
    "initializer_range": 0.2, "pad_token_id": PAD, "eos_token_id": None, "max_position_embeddings": 128,
    "original_max_position_embeddings": 16,
}  # fmt: skip
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def model_with(kind):
    if kind == "longrope":
        torch.manual_seed(0)
        config = transformers.Phi3Config(**PHI3, rope_scaling={"type": "longrope", **FACTORS})
        return transformers.Phi3ForCausalLM(config).eval().to(DEVICE)
    dynamic = {"rope_type": "dynamic", "factor": 4.0}
    if kind == "unpacked":
        config = transformers.StableLmConfig(
            **{**PHI3, "max_position_embeddings": 16}, num_key_value_heads=2, rope_scaling=dynamic
        )
        return transformers.StableLmForCausalLM(config).eval().to(DEVICE)
    return tiny_model("llama", max_position_embeddings=16, rope_parameters=dynamic).to(DEVICE)


def alone(model, samples):
    return torch.cat([copy.deepcopy(model)(sample[None].to(DEVICE)).logits[0] for sample in samples])


def left_padded(samples):
    ids = torch.nn.utils.rnn.pad_sequence(samples, True, PAD, "left").to(DEVICE)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


@pytest.mark.stacks
@pytest.mark.parametrize("kind", ["dynamic", "longrope", "unpacked"])
@settings(max_examples=5)
@given(lengths=st.lists(st.sampled_from([3, 16, 17, 40]), min_size=2, max_size=3, unique=True))
def test_padded_on_either_side_or_packed(kind, lengths):
    rope_patch.revert()
    model, samples = model_with(kind), random_samples(*lengths)
    expected = alone(model, samples)
    rope_patch.apply(strict=True)
    for batch in (
        without(pack(*[[sample] for sample in samples]), "position_ids"),
        left_padded(samples),
        pack(samples),
    ):
        found = model(**batch).logits[batch["input_ids"] != PAD]
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("lengths", "is_shared"), [((12, 14), True), ((12, 30), False), ((25, 30), True)])
def test_a_prefix_is_shared_only_between_equal_frequencies(lengths, is_shared):
    model, (longest,) = model_with("longrope"), random_samples(30)
    samples = [longest[:length] for length in lengths]
    expected, batch = alone(model, samples), without(pack(*[[sample] for sample in samples]), "position_ids")
    rope_patch.apply(strict=True)
    before = optimisations.tokens.copy()
    with rope_patch.each_token_once():
        found = model(**batch).logits[batch["input_ids"] != PAD]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert bool(optimisations.share_saved(before)) == is_shared


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_generation_beside_a_long_prompt(kind, caplog):
    model, samples = model_with(kind), random_samples(5, 30)
    expected = copy.deepcopy(model).generate(**left_padded(samples[:1]), max_new_tokens=3, **GREEDY).logits
    rope_patch.apply(strict=True)
    found = model.generate(**left_padded(samples), max_new_tokens=3, **GREEDY).logits
    torch.testing.assert_close(torch.stack(found)[:, :1], torch.stack(expected), atol=1e-3, rtol=0)
    assert "LongRoPE changes" not in caplog.text


@pytest.mark.stacks
@pytest.mark.parametrize("lengths", [(13,), (13, 19)])
def test_generation_past_the_longrope_switch_is_right_or_unpatched_with_a_notice(lengths, caplog):
    model, batch = model_with("longrope"), left_padded(random_samples(*lengths))
    unpatched = model.generate(**batch, max_new_tokens=7, **GREEDY)
    right = model(unpatched.sequences[:1, -20:-1]).logits[0, -1]
    rope_patch.apply(strict=True)
    found = model.generate(**batch, max_new_tokens=7, **GREEDY)
    torch.testing.assert_close(found.logits, unpatched.logits, atol=1e-3, rtol=0)
    is_warned = "LongRoPE changes its frequencies" in caplog.text
    assert is_warned or torch.allclose(found.logits[-1][0], right, atol=1e-3)
    assert is_warned == (len(lengths) > 1 or STACK != "newest")


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_check_sees_the_frequencies_of_another_row(kind):
    model, batch = model_with(kind), left_padded(random_samples(10, 40))
    rope_patch.apply(skip=["dynamic_ntk"])
    assert not rope_patch.check(model, batch).ok
    rope_patch.apply(skip=[])
    result = rope_patch.check(model, batch)
    assert result.ok and not result.stock_ok and "frequencies-of-the-longest-row" in str(result)


@pytest.mark.stacks
@pytest.mark.skipif(TRANSFORMERS_5, reason="transformers 5 reads its own format")
def test_phi3_saved_by_transformers_5_loads_on_4():
    expected = model_with("longrope")
    parameters = {"rope_type": "longrope", "rope_theta": 10000.0, "original_max_position_embeddings": 16, **FACTORS}
    rope_patch.apply(strict=True)
    config = transformers.Phi3Config.from_dict({**PHI3, "model_type": "phi3", "rope_parameters": parameters})
    model = transformers.Phi3ForCausalLM(config).eval().to(DEVICE)
    model.load_state_dict(expected.state_dict())
    torch.testing.assert_close(alone(model, random_samples(9, 24)), alone(expected, random_samples(9, 24)))
