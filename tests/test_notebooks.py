"""Each notebook runs in its tiny form, draws its picture, and shows what its text says."""

import pytest

from tests.support import notebooks

SHOWN = {
    "quick_start.ipynb": ["this run is right", "3 conversations became 12 rows", "rope_patch: not applied"],
    "qwen3_vl_grpo_charts.ipynb": [
        "rope_patch/token_types",
        "rope_patch/logprob_gap",
        "merged_micro_batches is on, and saved",
    ],
    "qwen2_5_vl_mixed_sizes.ipynb": ["rope_patch.split_batch(batch, n)", "'text_only_rows'", "9 samples in 3 packs"],
    "qwen3_vl_grpo_videos.ipynb": ["shared_prefixes is on, and saved", "videos x"],
    "qwen3_5_packing.ipynb": ["'packed linear attention'"],
}


@pytest.mark.parametrize("name", SHOWN)
def test_notebook(name, tmp_path, monkeypatch):
    outputs = notebooks.execute(name, tmp_path, monkeypatch)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    text = "".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)
    assert [words for words in SHOWN[name] if words not in text] == []


def test_no_notebook_is_left_out():
    found = {path.name for path in (notebooks.ROOT / "examples").glob("*.ipynb")}
    assert found == {*SHOWN, "unsloth_long_context.ipynb"}
