"""Wherever unpatched code equals each sample run alone, the plugin does too, and refuses nothing.

ROPE_PATCH_CASES=10000 makes it a long hunt.
"""

import os

import pytest
import torch

import rope_patch
from tests.forward.calls import draw_call
from tests.forward.kernels import watch_varlen

pytestmark = pytest.mark.stacks

CASES = int(os.environ.get("ROPE_PATCH_CASES", "400"))


def close(found, expected):
    return found.shape == expected.shape and bool((found - expected).abs().max() < 2e-3)


def where_unpatched_is_right(seeds):
    for call in map(draw_call, seeds):
        try:
            logits, tokens = call.run()
        except Exception:
            continue
        with torch.no_grad():
            if close(logits, call.reference(tokens)):
                yield call, logits, tokens


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("varlen", [False, True], ids=["sdpa", "varlen"])
def test_right_wherever_unpatched_code_is(varlen, monkeypatch):
    if varlen:
        watch_varlen(monkeypatch)
    seeds, wrong = range(varlen, CASES, 2), []
    right_unpatched = list(where_unpatched_is_right(seeds))
    rope_patch.apply(strict=True)
    for call, logits, tokens in right_unpatched:
        try:
            found = call.run()
            if not close(found[0], logits) or found[1] != tokens:
                wrong.append(f"differs: {call.said}")
        except Exception as error:
            wrong.append(f"{type(error).__name__}: {str(error)[:150]}: {call.said}")
    print(f"unpatched code is right in {len(right_unpatched)} of {len(seeds)} calls")
    assert len(right_unpatched) > len(seeds) / 3
    assert not wrong, f"{len(wrong)} calls, such as:\n" + "\n".join(wrong[:12])
