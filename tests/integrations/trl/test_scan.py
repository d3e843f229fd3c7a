"""Searching a stream for media neither loses nor repeats any of its rows."""

import datasets
import pytest
import torch
import transformers

import rope_patch
from rope_patch._integrations.trl import scan
from rope_patch.testing import tiny_image, tiny_model, tiny_processor
from tests.integrations.trl import runs


def stream_of(rows, restarts):
    queue = iter(rows)

    def generate():
        yield from rows if restarts else queue

    return datasets.IterableDataset.from_generator(generate)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("count", [3, 64, 200])
def test_a_search_finds_an_image_and_leaves_every_row(count, restarts):
    # Only their pixels tell these rows apart.
    rows = [{"image": tiny_image("qwen3_vl", 1, 1, seed) if seed else None} for seed in range(count)]
    stream = stream_of(rows, restarts)
    assert scan.first_row(stream) == rows[0]
    assert scan.holds([stream], ["image"]) and not scan.holds([{"split": stream}], ["video"])
    assert list(stream) == rows
    assert list(stream) == (rows if restarts else [])


@pytest.mark.parametrize("name", ["SFT", "Reward"])
def test_a_trainer_gets_the_same_rows_as_unpatched(name, tmp_path):
    if name == "SFT":
        model, processor = tiny_model("qwen3_vl"), tiny_processor("qwen3_vl")
        rows = [{"text": f"row {index}"} for index in range(200)]
    else:
        config, processor = tiny_model("qwen3", num_labels=1).config, tiny_processor("qwen3")
        model = transformers.AutoModelForSequenceClassification.from_config(config)
        rows = [{"chosen": f"row {index}", "rejected": "no"} for index in range(200)]
    seen = []
    for prepare in (rope_patch.revert, rope_patch.apply):
        prepare()
        trainer = runs.trainer_for(name, model, processor, stream_of(rows, restarts=False), tmp_path, max_steps=1)
        seen.append(list(trainer.train_dataset))
    assert len(seen[0]) > 190 and seen[1] == seen[0]


def test_expand_turns_keeps_the_first_conversation_of_a_stream():
    rows = [{"messages": runs.say("user", "?") + runs.say("assistant", str(index))} for index in range(3)]
    turns = rope_patch.expand_turns(stream_of(rows, restarts=False))
    assert [turn["completion"] for turn in turns] == [row["messages"][1:] for row in rows]


def test_a_torch_stream_is_not_read(caplog):
    queue = iter([{"image": "cat.png"}])

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return queue

    assert not scan.holds([Stream()])
    assert len(list(queue)) == 1 and "Stream was not searched" in caplog.text
