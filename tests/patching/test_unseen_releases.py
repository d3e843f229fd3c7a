"""When upstream changes under a patch, that patch steps aside and says so."""

import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3 as qwen3
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

import rope_patch
from rope_patch._kernels import availability
from rope_patch.testing import tiny_model
from tests.support import process
from tests.support.kernels import count_launches
from tests.support.models import KERNEL_PATCHES, assert_same, entry, logits_and_gradients, padded_batch
from tests.support.stack import DEVICE


def another_rotation(monkeypatch):
    monkeypatch.setattr(qwen3, "rotate_half", lambda x: x.flip(-1))


def another_norm(monkeypatch):
    monkeypatch.setattr(qwen3.Qwen3RMSNorm, "forward", lambda self, x: x * self.weight)


def attention_with(monkeypatch, old, new):
    """Upstream's own forward with one edit, as a later release might have it."""
    import inspect
    import textwrap

    source = textwrap.dedent(inspect.getsource(qwen3.Qwen3Attention.forward))
    assert old in source
    defined = {}
    exec(source.replace(old, new), vars(qwen3), defined)
    monkeypatch.setattr(qwen3.Qwen3Attention, "forward", defined["forward"])


def a_step_after_the_norm(monkeypatch):
    attention_with(monkeypatch, "emb(query_states,", "emb(query_states.tanh(),")


def another_use_of_cos(monkeypatch):
    attention_with(monkeypatch, "key_states, cos, sin)", "key_states, cos * 0.5, sin)")


@pytest.mark.parametrize(
    ("change", "skipped"),
    [
        (another_rotation, {"rope", "qk_norm_rope"}),
        (another_norm, {"qk_norm_rope"}),
        (a_step_after_the_norm, {"qk_norm_rope"}),
        (another_use_of_cos, {"qk_norm_rope"}),
    ],
)
def test_altered_behaviour(change, skipped, monkeypatch, triton_backend, caplog):
    change(monkeypatch)
    model, batch = tiny_model("qwen3").to(DEVICE), padded_batch("qwen3")
    unpatched = logits_and_gradients(model, batch)
    rope_patch.apply()
    report = rope_patch.apply()
    assert {patch.name for patch in report.entries if patch.state == "skipped"} & KERNEL_PATCHES == skipped
    assert [caplog.text.count(f"{name!r} is not active for qwen3") for name in skipped] == [1] * len(skipped)
    assert entry("qk_norm_rope", "qwen3_vl").state == "active"
    assert_same(logits_and_gradients(model, batch), unpatched)
    with pytest.raises(rope_patch.RopePatchError, match=r"not active for qwen3: .* Pass skip="):
        rope_patch.apply(strict=True)


def test_a_target_that_is_gone(monkeypatch):
    monkeypatch.delattr(qwen3_vl, "apply_rotary_pos_emb_vision")
    rope_patch.apply()
    assert entry("vision_rope", "qwen3_vl").state == "skipped"
    assert "has no apply_rotary_pos_emb_vision" in entry("vision_rope", "qwen3_vl").detail
    assert entry("rope", "qwen3_vl").state == "active"


@pytest.mark.parametrize("broken", ["rotary._rotate", "norm_gradient._norm_gradient"])
def test_a_kernel_that_does_not_compile(broken, monkeypatch, triton_backend, caplog):
    from rope_patch._kernels import launch

    def invalid(*arguments):
        raise TypeError("not valid Triton")

    monkeypatch.setattr(availability, "_unusable", None)
    monkeypatch.setattr(f"rope_patch._kernels.{broken}", launch.Kernel(invalid))
    model, batch = tiny_model("qwen3").to(DEVICE), padded_batch("qwen3")
    unpatched = logits_and_gradients(model, batch)
    rope_patch.apply()
    assert_same(logits_and_gradients(model, batch), unpatched)
    assert caplog.text.count("RoPE runs in plain PyTorch") == 1
    assert rope_patch.status().backend.startswith("torch, because a Triton kernel could not be built")
    with count_launches() as launches, torch.no_grad():
        model(**batch)
    assert not launches


def test_without_triton():
    done = process.script(
        """
        import sys
        sys.modules["triton"] = None
        import torch, rope_patch
        q, cos = torch.ones(1, 1, 1, 2), torch.zeros(1, 1, 2)
        assert rope_patch.ops.rope(q, q, cos, cos + 1)[0].flatten().tolist() == [-1, 1]
        print(rope_patch.apply())
        """,
        ROPE_PATCH_BACKEND="triton",
    )
    assert "torch, because Triton is not installed" in done.stdout
    assert "RoPE runs in plain PyTorch" in done.stderr
