"""Real lengths, real head size and bf16, which only a GPU can do."""

import pytest
import torch

import rope_patch
from tests.integrations.unsloth.models import (
    TOLERANCE,
    error,
    gradients,
    load,
    logits,
    positions,
    save,
    tokens,
    unpatched,
)
from tests.integrations.unsloth.session import ON_GPU

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")

LIMIT = 131_072
QWEN3_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768, "rope_theta": 1e6}
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_key_value_heads": 2}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save(tmp_path_factory.mktemp("yarn"), limit=LIMIT, rope=QWEN3_YARN, initializer_range=0.05, **SHAPE)


@pytest.mark.parametrize(("length", "start"), [(1024, None), (40_960, None), (LIMIT, None), (1024, 200_000)])
def test_forward_and_backward(checkpoint, length, start):
    rope_patch.apply(strict=True)
    ids, inputs = tokens(length), {} if start is None else {"position_ids": positions(start, start + length)}
    ours = gradients(load(checkpoint, LIMIT, dtype=torch.bfloat16), ids, **inputs)
    inputs["attention_mask"] = torch.ones_like(ids)  # or transformers 4 builds a dense mask, of 16 GiB
    theirs, exact = (
        gradients(unpatched(checkpoint, dtype=dtype), ids, **inputs) for dtype in (torch.bfloat16, torch.float32)
    )
    logit_error, gradient_error = map(error, ours, theirs)
    our_rounding, their_rounding = error(ours[1], exact[1]), error(theirs[1], exact[1])
    print(f"{length} tokens from {start}: errors of logits {logit_error} and gradients {gradient_error}")
    print(f"gradients against fp32: {our_rounding}, and the unpatched {their_rounding}")
    assert logit_error < TOLERANCE
    # Where unpatched bf16 is itself over 2% from fp32 it is no yardstick, and ours must be the closer of the two.
    assert gradient_error < TOLERANCE or our_rounding <= their_rounding > TOLERANCE


@pytest.mark.parametrize("graphs", ["0", "1"], ids=["eager", "cuda-graphs-where-unsloth-has-them"])
def test_generation_across_the_edge(checkpoint, monkeypatch, graphs):
    monkeypatch.setenv("UNSLOTH_DECODE_CUDA_GRAPHS", graphs)
    rope_patch.apply(strict=True)
    model, prompt = load(checkpoint, 32_768, dtype=torch.bfloat16), tokens(32_760)
    output = model.generate(
        input_ids=prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=16, max_new_tokens=16,
        do_sample=False, output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    expected = logits(unpatched(checkpoint, dtype=torch.bfloat16), output.sequences[:, :-1].clone())[0, -16:]
    worst = max(error(*pair) for pair in zip(torch.cat(output.logits), expected, strict=True))
    print(f"generation across 32,768: worst error of a step {worst}")
    assert worst < TOLERANCE
