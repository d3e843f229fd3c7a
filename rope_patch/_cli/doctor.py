"""``rope-patch doctor``: tests the installed libraries, and lists their known faults and each patch's state."""

import contextlib
import importlib
import json
import os
import platform
import sys
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from itertools import groupby
from operator import itemgetter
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
# Unsloth would rewrite the unpatched models that are the reference, and Megatron is slow to import.
_NOT_IMPORTED = ("unsloth", "megatron")


def main(*, as_json: bool, details: bool = False) -> int:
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
    rope_patch.revert()  # Otherwise the report would hold the notes of the last comparison.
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
    more = _details(findings, report) if details else ["Add --details for the versions, faults and patches."]
    print(json.dumps(findings, indent=1) if as_json else "\n".join([*_summary(findings), *more]))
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
        "and its relatives runs in plain PyTorch. That is correct, but transformers reports it as over ten times as "
        "slow on an H100. For those models, run `pip install flash-linear-attention`."
    ]


def _import_patch_targets() -> dict[str, str]:
    """A patch has a state only once its module is imported. Returns the errors of installed modules that fail."""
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


def _summary(findings: dict[str, Any]) -> list[str]:
    """The verdict, and whatever the user may have to act on."""
    checks, known = findings["checks"], findings["faults"]
    if findings["ok"]:
        compared = sum(check["outcome"] == "ok" for check in checks)
        verdict = f"OK. Patched and unpatched results agree in {compared} comparisons on tiny models."
    elif all(check["outcome"] == "not run" for check in checks):
        verdict = "NOTHING WAS COMPARED, since the unpatched libraries cannot run the tiny models."
    else:
        verdict = "MISMATCH. Do not train with the plugin on these libraries. Report `rope-patch doctor --json`."
    unfixed = [fault for fault in known if fault["skipped_patches"]]
    points = [
        *("{family}, {name}: {outcome}. {detail}".format_map(check) for check in checks if check["outcome"] != "ok"),
        f"The plugin fixes or detects {len(known) - len(unfixed)} of the {len(known)} known faults of these libraries.",
        *(f"{fault['name']} is {_remedy(fault)}." for fault in unfixed),
        *(f"{name} is newer than any tested release, so its faults may differ." for name in findings["untested"]),
        *(f"{module} cannot be imported: {error}" for module, error in findings["failed_imports"].items()),
        *findings["advice"],
        "This does not test your own model, collator or data. For those, run `rope-patch check train.py`.",
    ]
    return [f"rope-patch doctor: {verdict}", *(f"  {point}" for point in points)]


def _details(findings: dict[str, Any], report: Report) -> list[str]:
    lines = ["", "Libraries", *(f"  {name} {version}" for name, version in findings["stack"].items())]
    lines += [f"  GPU: {', '.join(findings['gpus']) or 'none'}"]
    lines += ["", "Known faults of these libraries. Each has a page under patches/ in the repository."]
    lines += [f"  {fault['name']:<40}{_remedy(fault)}" for fault in findings["faults"]]
    lines += ["", report.details(), "", "Patched compared with unpatched, on tiny random models"]
    for family, checks in groupby(findings["checks"], itemgetter("family")):
        lines.append(f"  {family:<13}" + "  ".join(f"{check['name']}: {check['outcome']}" for check in checks))
    return lines


def _remedy(fault: dict[str, Any]) -> str:
    if skipped := ", ".join(fault["skipped_patches"]):
        return f"NOT fixed where {skipped} is skipped"
    return f"handled by {', '.join(fault['patches'])}"
