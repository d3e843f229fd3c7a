"""Each script in patches/ is a regression test: it fails unpatched and passes with the plugin."""

import re
import runpy

import pytest

import rope_patch
from rope_patch._cli import faults
from rope_patch._integrations import all_patches
from rope_patch._models import FAMILIES
from rope_patch._reporting import versions
from tests.support import catalogue
from tests.support.stack import STACK, let_old_trl_import

# Unsloth cannot be unloaded, so tests/integrations/unsloth runs its scripts in processes of their own.
HERE = [page for page in catalogue.pages() if STACK in page.stacks and not STACK.startswith("unsloth")]


@pytest.mark.stacks
@pytest.mark.parametrize("page", HERE, ids=lambda page: page.folder.name)
def test_script_fails_unpatched_and_passes_with_the_plugin(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    let_old_trl_import()
    with pytest.raises(Exception, match=re.escape(page.failure)):
        runpy.run_path(str(page.script), run_name="__main__")
    rope_patch.apply(strict=True)
    runpy.run_path(str(page.script), run_name="__main__")


# These make a run faster, warn, or carry other patches. They fix no fault, and so need no page.
NO_FAULT = {
    "rope", "qk_norm_rope", "vision_rope", "varlen_packing", "varlen_padding", "varlen_vision", "vision_indices",
    "unsloth_kernels",
    "length_warning", "trainer_logs", "unsloth_loader", "device_map_hooks", "other_architectures", "shared_prefixes",
    "dropped_padding", "grouped_turns", "trainer_switches", "grouped_completions", "merged_micro_batches",
    "shared_prefill", "graph_decoding", "logprob_gap",
}  # fmt: skip


def test_the_pages_name_real_patches_and_every_patch_that_fixes_a_fault():
    registered = {patch.name for patch in all_patches(FAMILIES.values())}
    assert {name for page in catalogue.pages() for name in page.patches} | NO_FAULT == registered


def test_the_index_and_the_doctors_data_are_those_of_the_pages():
    for path, text in catalogue.generated().items():
        assert path.read_text(encoding="utf-8") == text, "run `python -m tests.support.catalogue`"


def pins(stack):
    found = {}
    for line in (catalogue.ROOT / "tests/stacks" / stack).read_text().splitlines():
        found.update(pins(line[3:]) if line.startswith("-r ") else [line.split("==")] if "==" in line else [])
    return found


@pytest.mark.parametrize("page", catalogue.pages(), ids=lambda page: page.folder.name)
def test_the_doctor_names_a_fault_on_each_stack_that_shows_it(page):
    assert page.stacks and page.script.exists()
    for stack in page.stacks:
        installed = pins("newest.txt") | pins(f"{stack}.txt")
        assert page.folder.name in [fault.name for fault in faults.of_stack(installed)]
        assert not versions.newer_than_tested(installed)


def test_the_doctor_does_not_name_a_fault_that_upstream_has_fixed():
    names = {fault.name for fault in faults.of_stack({"transformers": "5.28.0.dev0", "unsloth": "2026.10.9"})}
    assert not names & {"qwen3-5-flash-attention-nan", "video-time-positions", "unsloth-dropped-scaling"}
    assert versions.newer_than_tested({"transformers": "5.28.0.dev0"}) == ["transformers"]
