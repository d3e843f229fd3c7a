import json

import pytest
import torch

import rope_patch
from rope_patch._cli import comparison, doctor, main
from rope_patch._reporting import versions
from tests.support import process
from tests.support.stack import has_family


@pytest.fixture(autouse=True)
def leave_the_process_as_it_was(monkeypatch, caplog):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    caplog.set_level("WARNING", "rope_patch")
    monkeypatch.setattr("transformers.logging.set_verbosity_error", lambda: None)


@pytest.mark.stacks
def test_json_has_the_stack_its_faults_the_patches_and_no_mismatch():
    done = process.python("-m", "rope_patch", "doctor", "--json")
    findings = json.loads(done.stdout)
    assert "[1/" in done.stderr
    assert findings["ok"] and findings["stack"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert {check["outcome"] for check in findings["checks"]} == {"ok"}
    assert len(findings["checks"]) == (21 if has_family("qwen3_5") else 17)
    faults = {fault["name"] for fault in findings["faults"]}
    assert "packed-samples-see-each-other" in faults and "unsloth-dynamic-ntk" not in faults
    states = {(entry["name"], entry["target"]): entry["state"] for entry in findings["report"]["entries"]}
    assert states["qk_norm_rope", "qwen3_moe"] == "active"


def test_a_wrong_kernel_is_a_mismatch(monkeypatch, triton_backend, capsys):
    from rope_patch._kernels import rotary

    def backward_turns_the_wrong_way(q, k, cos, sin, heads_first, pairs=False, transpose=False):
        return rotate(q, k, cos, sin, heads_first, pairs)

    rotate = rotary.rotate
    monkeypatch.setattr(rotary, "rotate", backward_turns_the_wrong_way)
    monkeypatch.setattr(comparison, "_FAMILIES", ["llama"])
    assert main(["doctor", "--details"]) == 1
    printed = capsys.readouterr().out
    assert printed.startswith("rope-patch doctor: MISMATCH.") and "training: MISMATCH  generation: ok" in printed
    assert printed.splitlines()[1].startswith("  llama, training: MISMATCH.")


def test_the_verdict_comes_first_and_the_details_on_request(monkeypatch, capsys):
    monkeypatch.setattr(comparison, "_FAMILIES", ["llama"])
    for flags in ([], ["--details"]):
        assert main(["doctor", *flags]) == 0
        printed = capsys.readouterr().out
        assert printed.startswith("rope-patch doctor: OK. Patched and unpatched results agree in 3 comparisons")
        assert ("packed-samples-see-each-other" in printed) == (len(printed.splitlines()) > 10) == bool(flags)


def test_a_skipped_patch_leaves_its_fault_unfixed(monkeypatch, capsys):
    from transformers.models.llama import modeling_llama

    monkeypatch.setattr(modeling_llama.LlamaRotaryEmbedding, "__init__", lambda self, config: None)
    monkeypatch.setattr(comparison, "_FAMILIES", ["qwen3"])
    assert main(["doctor"]) == 0
    assert "NOT fixed where dynamic_ntk is skipped" in capsys.readouterr().out


def test_it_says_when_flash_linear_attention_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(comparison, "run", lambda device: [])
    installed = versions.installed
    for kernels in ([], ["flash-linear-attention"]):
        monkeypatch.setattr(doctor, "_PACKAGES", ["torch", *kernels])
        monkeypatch.setattr(versions, "installed", lambda names: dict.fromkeys(names, "99") | installed(names))
        main(["doctor"])
        assert ("pip install flash-linear-attention" in capsys.readouterr().out) == (not kernels)


def test_a_bad_back_end_is_one_line(monkeypatch, capsys):
    monkeypatch.setenv("ROPE_PATCH_BACKEND", "cuda")
    with pytest.raises(SystemExit, match="2"):
        main(["doctor"])
    assert capsys.readouterr().err == "rope-patch: ROPE_PATCH_BACKEND is 'cuda'. Set it to auto, triton or torch.\n"
    monkeypatch.undo()
    assert not rope_patch.status().applied


def test_it_fails_when_it_compared_nothing_and_points_to_check(monkeypatch, capsys):
    from transformers.models.llama import modeling_llama

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, states: 1 / 0)
    monkeypatch.setattr(comparison, "_FAMILIES", ["llama"])
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert "NOTHING WAS COMPARED" in printed and "rope-patch check train.py" in printed
