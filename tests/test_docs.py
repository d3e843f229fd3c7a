"""The manual is true to the code."""

import re

import pytest

import rope_patch
from benchmarks import publish
from rope_patch._integrations import all_patches
from rope_patch._models import FAMILIES
from tests.support.process import ROOT

PAGES = [
    ROOT / "README.md",
    *(page for part in ("docs", "examples", "patches") for page in (ROOT / part).rglob("*.md")),
]


def test_the_readmes_code_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len(blocks) == 2
    for block in blocks:
        rope_patch.revert()
        exec(block, {})
        assert rope_patch.status().applied
    assert "train_loss" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_public_name_patch_and_family_is_documented():
    api, families = ((ROOT / "docs" / name).read_text() for name in ("api.md", "families.md"))
    assert [name for name in (*rope_patch.__all__, *rope_patch.ops.__all__) if name not in api] == []
    assert [patch.name for patch in all_patches(FAMILIES.values()) if f"`{patch.name}`" not in api] == []
    assert [name for name in FAMILIES if f"`{name}`" not in families] == []


@pytest.mark.parametrize(("name", "row"), [("docs/benchmarks.md", "| RoPE |"), ("README.md", "| GRPO update")])
def test_the_published_tables_are_those_of_the_results(name, row):
    page = (ROOT / name).read_text()
    assert row in page and publish.with_current_tables(page) == page
