"""Our kernels run where Unsloth has none as fast, and its own stay where it has."""

import pytest

import rope_patch
from tests.integrations.unsloth.models import (
    TOLERANCE,
    YARN,
    error,
    gradients,
    load,
    positions,
    save,
    tokens,
    unpatched,
)
from tests.integrations.unsloth.session import unsloth
from tests.support.kernels import count_launches


@pytest.mark.parametrize("trained", [True, False], ids=["trained-norms", "frozen-norms"])
def test_qwen3_norms_are_fused(tmp_path, triton_backend, trained):
    rope_patch.apply(strict=True)
    model, reference, ids = load(save(tmp_path, rope=YARN)), unpatched(tmp_path), tokens(6, batch=2)
    for name, weight in model.named_parameters():
        weight.requires_grad_(trained and name.endswith("_norm.weight"))
    inputs = {"position_ids": positions(20, 26)} if trained else {}
    with count_launches() as launches:
        pairs = list(zip(gradients(model, ids, **inputs), gradients(reference, ids, **inputs), strict=True))
    if trained:
        pairs.append([candidate.model.layers[0].self_attn.k_norm.weight.grad for candidate in (model, reference)])
    assert max(error(*pair) for pair in pairs) < TOLERANCE
    unsloth_fuses = hasattr(unsloth.models.qwen3, "fast_qk_norm_rope") and not trained
    assert launches["norm_rope"] == (0 if unsloth_fuses else len(model.model.layers))


@pytest.mark.skipif(hasattr(unsloth.models.qwen3, "fast_qk_norm_rope"), reason="nothing is put off on this release")
def test_an_attention_that_does_more_between_norm_and_rotation_is_left_alone(monkeypatch):
    def altered(self, hidden_states, position_embeddings):
        q = fast_rms_layernorm(self.q_norm, hidden_states) * 2  # noqa: F821
        return fast_rope_embedding(q, q, *position_embeddings)  # noqa: F821

    monkeypatch.setattr(unsloth.models.qwen3, "Qwen3Attention_fast_forward", altered)
    assert [entry.state for entry in rope_patch.apply().entries if entry.name == "unsloth_kernels"] == ["skipped"]
