"""What releases 0.1.0 and 0.2.0 made public. Later releases may add to these lists, and nothing may leave them."""

import importlib.metadata
import inspect
import json
import operator
import runpy
import sys

import pytest
import torch
import transformers

import rope_patch
from rope_patch import _cli, testing

SIGNATURES = {
    "apply": lambda model=None, *, max_seq_length=None, scaling=None, families=None, skip=None, strict=None: None,
    "revert": lambda: None,
    "status": lambda: None,
    "register_family": lambda name, *, like, prefix, module=None: None,
    "check": lambda model, batch: None,
    "RopePatchCallback": lambda *, check=False: None,
    "split_batch": lambda batch, n: None,
    "each_token_once": lambda: None,
    "expand_turns": lambda dataset, *, num_proc=None: None,
    "ops.rope": lambda q, k, cos, sin, *, rotary_dim=None, interleaved=False: None,
    "ops.qk_norm_rope": lambda q, k, q_weight, k_weight, cos, sin, *, eps, weight_offset=0.0, rotary_dim=None: None,
    "ops.mla_rope": lambda q, kv, k_rope, cos, sin, *, interleaved: None,
    "testing.tiny_model": lambda family, *, seed=0, attention="sdpa", text_only=False, **config: None,
    "testing.tiny_processor": lambda family, padding_side="right": None,
    "testing.tiny_image": lambda family, height, width, seed=0: None,
}
PATCHES = """
    rope vision_rope qk_norm_rope vision_indices multimodal_positions vision_processor trl_vision trainer_logs
    trainer_scaling packing linear_attention_packing linear_attention_padding varlen_packing varlen_padding
    varlen_vision generation_guards config_keys config_frequencies dynamic_ntk fp32_frequencies length_warning
    unsloth_rotary_table unsloth_loader unsloth_positions unsloth_rows unsloth_causal_attention unsloth_kernels
    megatron_mla_table megatron_mla_heads other_architectures shared_prefixes dropped_padding trainer_switches
    grouped_completions device_map_hooks
""".split()  # noqa: SIM905
FAMILIES = """
    llama mistral qwen2 qwen3 qwen3_moe deepseek_v3 qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe
    qwen4 qwen4_moe qwen4_exp glm4v glm4v_moe glm46v glm_ocr qwen2_5_omni qwen3_omni_moe cosmos3_omni cosmos3_edge
    cohere_compass gemma3 phi3
""".split()  # noqa: SIM905
# The keys of `status().repairs`, which the callback logs as `rope_patch/<kind>`.
REPAIR_KINDS = {
    "token_types", "flat_positions", "stray_placeholders", "image_time", "video_time", "stale_deltas", "no_images",
    "idle_tower", "text_only_rows", "images_per_row", "packed samples", "unpacked samples", "false boundary",
    "flash attention", "packed linear attention", "padded linear attention", "holes in linear attention",
    "config_keys", "dynamic_ntk", "fp32_frequencies", "unsloth_table", "unsloth_scaling", "unsloth_scaling_argument",
    "unsloth_native_scaling", "unsloth_positions", "unsloth_packing", "unsloth_padding", "unset_frequencies",
    "generate_checkpointing", "unseen_media", "videos", "reference_scaling", "vllm_scaling", "images_and_videos",
    "repeated_media", "audio_in_video", "unsloth_causal_attention",
}  # fmt: skip
PACKED = {"input_ids": torch.arange(10, 22)[None], "position_ids": torch.arange(4).repeat(1, 3)}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_keep_their_names_kinds_and_defaults(name):
    before = inspect.signature(SIGNATURES[name]).parameters
    now = inspect.signature(operator.attrgetter(name)(rope_patch)).parameters
    positional = [old.name for old in before.values() if old.kind is old.POSITIONAL_OR_KEYWORD]
    assert list(now)[: len(positional)] == positional
    for old in before.values():
        assert (now[old.name].kind, now[old.name].default) == (old.kind, old.default)
    for added in (new for new in now.values() if new.name not in before):
        assert added.default is not added.empty or added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)


def test_exported_names():
    assert issubclass(rope_patch.RopePatchError, ValueError)
    assert issubclass(rope_patch.RopePatchCallback, transformers.TrainerCallback)
    assert {"RopePatchError", *(name.partition(".")[0] for name in SIGNATURES)} - {"testing"} <= set(rope_patch.__all__)


def test_every_patch_is_reported_and_can_be_skipped():
    assert len(set(PATCHES)) == 35
    assert set(PATCHES) <= {entry.name for entry in rope_patch.apply().entries}
    report = rope_patch.apply(skip=PATCHES)
    assert {entry.state for entry in report.entries if entry.name in PATCHES} == {"skipped"}


def test_family_names():
    assert rope_patch.apply(families=FAMILIES).applied


def test_the_report():
    model = testing.tiny_model("qwen3")
    rope_patch.apply(model)
    model(**PACKED)
    report = rope_patch.status()
    data = json.loads(json.dumps(report.to_dict()))
    for found, as_data, fields in (
        (report, data, "applied backend entries model repairs"),
        (report.entries[0], data["entries"][0], "name target family state detail"),
        (report.model, data["model"], "name families packing not_covered"),
    ):
        assert all(hasattr(found, field) and field in as_data for field in fields.split())
    assert {entry.state for entry in report.entries} <= {"active", "waiting", "not needed", "skipped", "replaced"}
    assert (report.model.name, tuple(report.model.families)) == ("Qwen3ForCausalLM", ("qwen3",))
    assert report.repairs == {"packed samples": 1}
    assert "unsloth" in report.details()


def test_repair_kinds():
    from rope_patch._reporting.repairs import REPAIRS

    assert REPAIRS.keys() >= REPAIR_KINDS


def test_the_result_of_check():
    rope_patch.apply()
    result = rope_patch.check(testing.tiny_model("qwen3"), PACKED)
    data = json.loads(json.dumps(result.to_dict()))
    assert (result.ok, result.stock_ok) == (data["ok"], data["stock_ok"]) == (True, False)
    fields = (
        "model dtype patched stock batches samples tokens token_bound mean_bound faults causes mended_earlier notes"
    )
    assert all(hasattr(result, field) and field in data for field in fields.split())
    assert {"samples_off", "largest", "worst", "share_of_bound", "failure"} <= data["stock"].keys()
    assert {"batch", "sample", "row", "column", "token"} <= data["stock"]["worst"].keys()
    assert {"text", "pages"} <= data["causes"][0].keys()


def test_logged_keys_and_the_logger(tmp_path, caplog):
    class Trainer(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            with rope_patch.each_token_once():
                return super().training_step(*args, **kwargs)

    ids = torch.arange(10, 74).repeat(4, 1)
    packed = {**PACKED, "attention_mask": torch.ones(1, 12, dtype=torch.long), "labels": PACKED["input_ids"]}
    batches = iter([packed, {"input_ids": ids, "labels": ids}] * 2)
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=2, logging_steps=1, save_strategy="no", report_to="none", use_cpu=True
    )
    trainer = Trainer(
        testing.tiny_model("qwen3"),
        settings,
        train_dataset=[{}] * 16,
        data_collator=lambda _: next(batches),
        callbacks=[rope_patch.RopePatchCallback()],
    )
    trainer.train()
    last = trainer.state.log_history[1]
    assert last["rope_patch/packed samples"] == 1
    assert 0 < last["rope_patch/tokens_saved"] < 1
    assert ("rope_patch", "WARNING") in {(record.name, record.levelname) for record in caplog.records}


def test_command_line_flags():
    parse = _cli._parser().parse_args
    assert parse(["doctor", "--json"]).json
    check = parse(["check", "--skip", "rope", "--skip", "packing", "--json", "train.py", "--own"])
    assert (check.skip, check.json, check.script) == (["rope", "packing"], True, ["train.py", "--own"])
    run = parse(["run", "--skip", "rope", "--strict", "--max-seq-length", "9", "train.py", "--own"])
    assert (run.skip, run.strict, run.max_seq_length, run.script) == (["rope"], True, 9, ["train.py", "--own"])


def test_both_spellings_of_the_command(monkeypatch, capsys):
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="rope-patch")
    monkeypatch.setattr(sys, "argv", ["rope-patch", "--version"])
    for command in (script.load(), lambda: runpy.run_module("rope_patch", run_name="__main__")):
        with pytest.raises(SystemExit, match="0"):
            command()
        assert rope_patch.__version__ in capsys.readouterr().out


def test_the_keys_of_the_doctors_json(monkeypatch, capsys):
    # Stand-ins for its two slow steps, which tests/cli runs in full.
    monkeypatch.setattr("rope_patch._cli.comparison.run", lambda device: [])
    monkeypatch.setattr("rope_patch._cli.doctor._import_patch_targets", dict)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert _cli.main(["doctor", "--json"]) == 1  # nothing was compared
    keys = {"ok", "stack", "gpus", "untested", "advice", "failed_imports", "faults", "report", "checks"}
    assert keys <= json.loads(capsys.readouterr().out).keys()


@pytest.mark.parametrize("backend", ["auto", "triton", "torch"])
def test_the_backend_variable(backend, monkeypatch):
    monkeypatch.setenv("ROPE_PATCH_BACKEND", backend)
    assert rope_patch.status().backend.startswith(backend)
