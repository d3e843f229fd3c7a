"""``rope-patch doctor``: the installed stack, its known faults, each patch's state, and a comparison with stock."""

import contextlib
import importlib
import json
import os
import platform
import sys
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

import torch

import rope_patch
from rope_patch._cli import faults
from rope_patch._integrations import all_patches
from rope_patch._kernels import availability
from rope_patch._models import FAMILIES
from rope_patch._reporting import versions
from rope_patch._reporting.report import Report

_PACKAGES = (
    "torch", "triton", "transformers", "trl", "peft", "accelerate", "unsloth", "liger-kernel", "flash-attn",
    "xformers", "flash-linear-attention", "fla-core", "causal-conv1d", "megatron-core", "deepspeed",
)  # fmt: skip
# Unsloth would rewrite the stock that is compared with, and Megatron is slow to import.
_NOT_IMPORTED = ("unsloth", "megatron")


def main(*, as_json: bool) -> int:
    availability.requested()
    os.environ["HF_HUB_OFFLINE"] = "1"
    packages = versions.installed(_PACKAGES)
    stack = {"rope_patch": rope_patch.__version__, "python": platform.python_version(), **packages}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())] if device == "cuda" else []
    # What the libraries print must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        print("Importing the libraries ...")
        from rope_patch._cli import comparison

        failed_imports = _import_patch_targets()
        checks = comparison.run(device)
    rope_patch.revert()  # or the report would hold the notes of the last comparison
    report = rope_patch.apply()
    findings: dict[str, Any] = {
        "ok": any(check.outcome == "ok" for check in checks) and not any(check.failed for check in checks),
        "stack": stack,
        "gpus": gpus,
        "untested": versions.newer_than_tested(packages),
        "advice": _advice(packages),
        "failed_imports": failed_imports,
        "faults": [_describe(fault, report) for fault in faults.of_stack(packages)],
        "report": report.to_dict(),
        "checks": [asdict(check) for check in checks],
    }
    print(json.dumps(findings, indent=1) if as_json else _as_text(findings, report))
    return 0 if findings["ok"] else 1


def _advice(packages: dict[str, str]) -> list[str]:
    if (
        "flash-linear-attention" in packages
        or "fla-core" in packages
        or find_spec("transformers.models.qwen3_5") is None
    ):
        return []
    return [
        "flash-linear-attention is missing. Unless transformers binds a hub kernel, the linear attention of Qwen3.5 "
        "and its relatives runs in plain PyTorch: right, but by transformers' own account over ten times as slow on an "
        "H100. For those models, run `pip install flash-linear-attention`."
    ]


def _import_patch_targets() -> dict[str, str]:
    """A patch has a state only once its module is imported. Returns the errors of modules that are there but broken."""
    errors = {}
    for module in dict.fromkeys(patch.module for patch in all_patches(FAMILIES.values())):
        try:
            if not module.startswith(_NOT_IMPORTED):
                importlib.import_module(module)
        except Exception as error:
            if not (isinstance(error, ModuleNotFoundError) and module.startswith(error.name or "?")):
                errors[module] = f"{type(error).__name__}: {error}"
    return errors


def _describe(fault: faults.Fault, report: Report) -> dict[str, Any]:
    skipped = {entry.name for entry in report.entries if entry.state == "skipped"}.intersection(fault.patches)
    return {"name": fault.name, "patches": list(fault.patches), "skipped_patches": sorted(skipped)}


def _as_text(findings: dict[str, Any], report: Report) -> str:
    lines = ["", "Stack", *(f"  {name} {version}" for name, version in findings["stack"].items())]
    lines += [f"  GPU: {', '.join(findings['gpus']) or 'none'}"]
    lines += [f"  {name} is newer than any tested release, and may lack faults below" for name in findings["untested"]]
    lines += [f"  {advice}" for advice in findings["advice"]]
    lines += [f"  {module} cannot be imported: {error}" for module, error in findings["failed_imports"].items()]

    lines += ["", "Known faults of this stack. Each has a page under patches/ in the repository."]
    for fault in findings["faults"]:
        skipped = ", ".join(fault["skipped_patches"])
        remedy = f"NOT mended where {skipped} is skipped" if skipped else f"mended by {', '.join(fault['patches'])}"
        lines.append(f"  {fault['name']:<40}{remedy}")

    lines += ["", report.details(), "", "Patched against stock, on tiny random models"]
    for family in dict.fromkeys(check["family"] for check in findings["checks"]):
        checks = [check for check in findings["checks"] if check["family"] == family]
        lines.append(f"  {family:<13}" + "  ".join(f"{check['name']}: {check['outcome']}" for check in checks))
        lines += [f"    {check['name']}: {check['detail']}" for check in checks if check["outcome"] != "ok"]
    compared = sum(check["outcome"] == "ok" for check in findings["checks"])
    verdict = f"No mismatch in {compared} comparisons."
    if all(check["outcome"] == "not run" for check in findings["checks"]):
        verdict = "NOTHING WAS COMPARED, since stock cannot run the tiny models on this stack."
    elif not findings["ok"]:
        verdict = "MISMATCH. Do not train with the plugin on this stack; report it with `rope-patch doctor --json`."
    advice = "This says nothing of your own model, collator and data. For those, run `rope-patch check train.py`."
    return "\n".join([*lines, "", verdict, advice])
