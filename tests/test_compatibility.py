"""What release 0.1.0 made public. These lists may grow, and nothing may leave them."""

import dataclasses
import inspect

import pytest
import transformers

import rope_patch
from rope_patch import _cli, testing

SIGNATURES = {
    "apply": "model=, *, max_seq_length=, scaling=, families=, skip=, strict=",
    "revert": "",
    "status": "",
    "register_family": "name, *, like, prefix, module=",
    "split_batch": "batch, n",
    "RopePatchCallback": "",
    "ops.rope": "q, k, cos, sin, *, rotary_dim=, interleaved=",
    "ops.qk_norm_rope": "q, k, q_weight, k_weight, cos, sin, *, eps, weight_offset=, rotary_dim=",
    "ops.mla_rope": "q, kv, k_rope, cos, sin, *, interleaved",
    "testing.tiny_model": "family, *, seed=, attention=, text_only=, config",
    "testing.tiny_processor": "family, padding_side=",
    "testing.tiny_image": "family, height, width, seed=",
}
PATCHES = """
    rope vision_rope qk_norm_rope multimodal_positions vision_processor trl_vision trainer_logs packing
    linear_attention_packing linear_attention_padding varlen_packing varlen_padding varlen_vision
    config_keys dynamic_ntk fp32_frequencies length_warning unsloth_rotary_table unsloth_loader unsloth_positions
    unsloth_causal_attention unsloth_kernels megatron_mla_table megatron_mla_heads device_map_hooks
"""
FAMILIES = (
    "llama mistral qwen2 qwen3 qwen3_moe qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe deepseek_v3"
)


@pytest.mark.parametrize("name", SIGNATURES)
def test_old_calls_still_bind(name):
    owner, _, own_name = name.rpartition(".")
    function = getattr({"": rope_patch, "ops": rope_patch.ops, "testing": testing}[owner], own_name)
    now, (by_position, _, by_name) = inspect.signature(function).parameters, SIGNATURES[name].partition("*")
    positional, named = ([each.strip() for each in part.split(",") if each.strip()] for part in (by_position, by_name))
    assert [each.rstrip("=") for each in positional] == list(now)[: len(positional)]
    assert all(now[each.rstrip("=")].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD for each in positional)
    assert {each.rstrip("=") for each in named} <= now.keys()
    required = {each.name for each in now.values() if each.default is each.empty}
    assert required == {each for each in positional + named if not each.endswith("=")}


def test_patch_and_family_names():
    assert rope_patch.apply(skip=PATCHES.split(), families=FAMILIES.split()).applied
    assert issubclass(rope_patch.RopePatchError, ValueError)
    assert issubclass(rope_patch.RopePatchCallback, transformers.TrainerCallback)
    assert {"RopePatchError", *(name.partition(".")[0] for name in SIGNATURES)} - {"testing"} <= set(rope_patch.__all__)


def test_the_report():
    report = rope_patch.apply()
    assert {"applied", "backend", "entries", "repairs"} <= report.to_dict().keys() & vars(report).keys()
    assert {"name", "target", "state", "detail"} <= dataclasses.asdict(report.entries[0]).keys()
    assert {each.state for each in report.entries} <= {"active", "waiting", "not needed", "skipped", "replaced"}


def test_the_command_line():
    parse = _cli._parser().parse_args
    assert parse(["doctor", "--json"]).json
    run = parse(["run", "--skip", "rope", "--strict", "--max-seq-length", "9", "train.py", "--own"])
    assert (run.skip, run.strict, run.max_seq_length, run.script) == (["rope"], True, 9, ["train.py", "--own"])


@pytest.mark.parametrize("backend", ["auto", "triton", "torch"])
def test_the_back_ends(backend, monkeypatch):
    monkeypatch.setenv("ROPE_PATCH_BACKEND", backend)
    assert rope_patch.status().backend.startswith(backend)
