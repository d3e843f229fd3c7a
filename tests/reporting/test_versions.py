"""What changes on a release or a platform outside the supported ones."""

import pytest
import torch
import transformers  # noqa: F401
import trl.trainer.sft_trainer  # noqa: F401
from torch.nn.attention import SDPBackend, sdpa_kernel

import rope_patch
from rope_patch._kernels import launch
from rope_patch._reporting import versions
from tests.forward import kernels
from tests.forward.samples import model_for, pack, random_samples


@pytest.mark.parametrize(("library", "version"), [("torch", "2.15.0"), ("transformers", "5.28.0.dev0"), ("trl", "2.0")])
def test_a_newer_release_gets_one_notice(library, version, monkeypatch, caplog):
    rope_patch.apply()
    assert "supported releases" not in caplog.text
    monkeypatch.setattr(f"{library}.__version__", version)
    rope_patch.apply()
    rope_patch.apply()
    assert caplog.text.count(f"{library} {version} is newer than the supported releases") == 1


def test_a_build_tag_does_not_make_a_release_newer():
    assert not versions.newer_than_tested({"torch": "2.14.1+cu130"})


def test_a_newer_torch_keeps_varlen_attention_off_cudnn(monkeypatch):
    model, attend, cudnn_was_on = model_for("qwen3", "varlen", monkeypatch), kernels.by_segment, []

    def watched(*arguments):
        cudnn_was_on.append(torch.backends.cuda.cudnn_sdp_enabled())
        with sdpa_kernel(SDPBackend.MATH):  # The stand-in passes a mask, which the flash kernel does not take.
            return attend(*arguments)

    monkeypatch.setattr(kernels, "by_segment", watched)
    monkeypatch.setattr("torch.__version__", "2.15.0")
    rope_patch.apply(strict=True)
    model(**pack(random_samples(3, 4)))
    assert cudnn_was_on == [False, False]


def test_kernels_are_not_relaunched_on_rocm(monkeypatch):
    assert launch.can_relaunch()
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert not launch.can_relaunch()
