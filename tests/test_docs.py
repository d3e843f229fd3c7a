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


def test_the_readmes_code_runs():
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(block, {})
    assert rope_patch.status().applied


@pytest.mark.parametrize(
    ("guide", "scripts"),
    [("grpo", ["grpo_vision"]), ("sft", ["sft_packing", "sft_conversations"]), ("long-context", ["long_context"])],
)
def test_a_guides_code_is_an_excerpt_of_its_script(guide, scripts):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{guide}.md").read_text(), re.DOTALL)
    for name, block in zip(scripts, blocks[: len(scripts)], strict=True):
        script = (ROOT / f"examples/{name}.py").read_text()
        # The GRPO script can also run unpatched.
        script = script.replace("[] if options.unpatched else ", "")
        assert [line for line in block.splitlines() if line.strip() not in script] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_every_public_name_patch_and_family_is_documented():
    api, families = ((ROOT / "docs" / name).read_text() for name in ("api.md", "families.md"))
    assert [name for name in (*rope_patch.__all__, *rope_patch.ops.__all__) if name not in api] == []
    assert [patch.name for patch in all_patches(FAMILIES.values()) if f"`{patch.name}`" not in api] == []
    assert [name for name in FAMILIES if f"`{name}`" not in families] == []


@pytest.mark.parametrize(("name", "row"), [("docs/benchmarks.md", "| RoPE |"), ("README.md", "A step is generation")])
def test_the_published_tables_are_those_of_the_results(name, row):
    page = (ROOT / name).read_text()
    assert row in page and publish.with_current_tables(page) == page
