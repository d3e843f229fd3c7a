"""The audio guard refuses only audio that is meant for the model, and takes no row from a stream."""

import datasets
import pytest

import rope_patch
from rope_patch.testing import tiny_model, tiny_processor
from tests.integrations.trl import runs

TEXT = [{"role": "user", "content": [{"type": "text", "text": "what?"}]}]
AUDIO = [{"role": "user", "content": [{"type": "audio", "audio": "rain.wav"}]}]
ROWS_READ = []


def trainer_for(name, dataset, folder):
    model, tokenizer = tiny_model("llama"), tiny_processor("llama", "left")
    model.config.audio_config = {}  # A stand-in for a model that takes audio.
    return runs.trainer_for(name, model, tokenizer, dataset, folder, max_steps=1)


def test_grpo_is_refused_only_for_audio_in_the_prompt(tmp_path):
    rope_patch.apply(strict=True)
    trainer_for("GRPO", datasets.Dataset.from_list([{"prompt": TEXT, "messages": AUDIO}] * 4), tmp_path)
    with pytest.raises(rope_patch.RopePatchError, match="have audio"):
        trainer_for("GRPO", datasets.Dataset.from_list([{"prompt": AUDIO}] * 4), tmp_path)


def stream():
    while True:
        ROWS_READ.append(None)
        yield {"text": "a row"}


def test_a_stream_is_read_no_more_than_it_is_unpatched(tmp_path, caplog):
    counts = []
    for prepare in (rope_patch.revert, rope_patch.apply):
        prepare()
        ROWS_READ.clear()
        trainer_for("SFT", datasets.IterableDataset.from_generator(stream), tmp_path)
        counts.append(len(ROWS_READ))
    assert counts[0] == counts[1]
    assert "a streamed dataset is not searched" in caplog.text
