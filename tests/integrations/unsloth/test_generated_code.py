"""FastModel and FastVisionModel run code that Unsloth generates. The patches to transformers reach that too."""

import importlib.util

import pytest
import torch

import rope_patch
from tests.integrations.unsloth.models import YARN, error, load_vision, logits, positions, save, tokens, unpatched
from tests.integrations.unsloth.session import DEVICE, ON_GPU
from tests.support.kernels import count_launches
from tests.support.stack import families

TOLERANCE = 0.06 if ON_GPU else 1e-4


@pytest.mark.parametrize("family", families("qwen2_5_vl", "qwen3_vl", "qwen3_5"))
def test_applied_after_loading(tmp_path, monkeypatch, triton_backend, family):
    from tests.forward.vision import reference

    if family == "qwen3_5" and not ON_GPU and importlib.util.find_spec("unsloth_zoo._vendored"):
        pytest.skip("this release brings flash-linear-attention, which Triton's interpreter cannot run")
    monkeypatch.setattr(reference, "DEVICE", DEVICE)
    monkeypatch.setenv("UNSLOTH_RETURN_LOGITS", "1")
    alone = unpatched(save(tmp_path, family, rope=YARN), family)
    model = load_vision(tmp_path)[0].eval()
    report = rope_patch.apply(strict=True)
    rope = next(entry for entry in report.entries if (entry.name, entry.target) == ("rope", family))
    assert rope.state == "active" and "Unsloth generated" in rope.detail

    samples = [reference.Sample(family).text(length).image(2, length).text(2) for length in (1, 3)]
    batch = reference.collate(samples)
    with torch.no_grad(), count_launches() as launches:
        actual = model(**batch).logits
        errors = [
            error(row[-len(sample.ids) :], reference.logits_alone(alone, sample))
            for row, sample in zip(actual, samples, strict=True)
        ]
    assert "rope" in launches and ("norm_rope" in launches) == (family != "qwen2_5_vl")

    ids = tokens(10)
    packed = logits(model, ids, position_ids=torch.cat([positions(0, 6), positions(0, 4)], 1))
    errors.append(error(packed[:, 6:], logits(alone, ids[:, 6:])))
    print(f"{family}: errors of two padded rows and of a packed sample {errors}")
    assert max(errors) < TOLERANCE
