"""Runs the table in docs/testing.md: each of its cells for this stack, against the samples run alone."""

import re

import pytest

import rope_patch
from rope_patch._reporting import optimisations
from tests.integrations.trl import runs
from tests.support.process import ROOT
from tests.support.stack import STACK

pytestmark = pytest.mark.stacks

LAYOUTS = {"`image`, `video`": "single", "`images`, `videos`": "lists", "In the messages": "messages"}
OPTIONS = {
    "SFT, `packing`": {"packing": True, "max_length": 128, "per_device_train_batch_size": 1},
    "SFT, `padding_free`": {"padding_free": True},
}
PASSES = {
    "SFT": {"loss"},
    "GRPO": {"generation", "policy", "loss"},
    "RLOO": {"generation", "policy", "loss"},
    "DPO": {"reference", "loss"},
    "KTO": {"policy", "reference", "loss"},
}


def cells():
    table = re.search(
        r"^\| Trainer \| Media \|.*?\n\n", (ROOT / "docs/testing.md").read_text(), re.DOTALL | re.MULTILINE
    )
    header, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table[0].strip().splitlines())
    for column in (index for index, title in enumerate(header) if f"`{STACK}`" in title):
        for line in lines:
            for outcome in re.findall(r"\w+", line[column]):
                yield pytest.param(*line[:2], outcome, id=f"{line[0]}-{LAYOUTS[line[1]]}-{outcome}".replace("`", ""))


@pytest.mark.parametrize(("title", "media", "outcome"), list(cells()))
def test_cell(title, media, outcome, tmp_path):
    name, rows = title.split(",")[0], runs.Rows("qwen3_vl" if outcome == "Refused" else outcome, LAYOUTS[media])
    rope_patch.apply(strict=True)
    if outcome == "Refused":
        with pytest.raises(rope_patch.RopePatchError, match=f"{name}Trainer would train without their pixels. Upgrade"):
            runs.vision_trainer(name, rows, tmp_path)
        return
    dataset = rows.dataset("messages") if name == "SFT" and rows.layout != "lists" else None
    trainer = runs.vision_trainer(name, rows, tmp_path, dataset, **OPTIONS.get(title, {}))
    before = optimisations.tokens.copy()
    with runs.recording(trainer) as seen:
        trainer.train()
    # Rows that are laid end to end have no padding to drop.
    assert title in OPTIONS or optimisations.share_saved(before), str(rope_patch.status())
    rope_patch.revert()
    assert trainer.state.global_step == trainer.state.max_steps
    assert {kind for kind, _, _ in seen} == PASSES[name]
    runs.assert_as_alone(rows, seen)
