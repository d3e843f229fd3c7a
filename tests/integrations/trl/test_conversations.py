"""Multi-turn SFT: a conversation's rows share a micro-batch, and train as they do unpatched."""

from pathlib import Path

import datasets
import pytest
import torch
import trl

import rope_patch
from rope_patch._reporting import optimisations
from rope_patch.testing import tiny_image, tiny_model, tiny_processor
from tests.forward.kernels import watch_varlen
from tests.integrations.trl.test_token_savings import STEP, say

TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def chat(turns, topic="a"):
    messages = say("system", f"Talk about {topic}.")
    for turn in range(turns):
        answer = {"role": "assistant", "content": f"It is {topic * turn}.", "reasoning_content": f"hm{turn}"}
        messages += [*say("user", f"What about part {turn} of {topic}?"), answer]
    return messages


def expanded(*chats, **columns):
    return rope_patch.expand_turns(datasets.Dataset.from_dict({"messages": list(chats), **columns}))


def with_template(family, name):
    processor = tiny_processor(family)
    if not (path := TEMPLATES / f"{name}.jinja").exists():
        pytest.skip("this TRL does not ship the template")
    processor.chat_template = path.read_text()
    return processor


def build(folder, rows, batch_size, family="qwen3", processor=None, eval_dataset=None, **options):
    settings = {**STEP, "gradient_accumulation_steps": 1, "per_device_train_batch_size": batch_size, **options}
    model, processor = tiny_model(family), processor or tiny_processor(family)
    config = trl.SFTConfig(str(folder), **settings)
    return trl.SFTTrainer(model, config, train_dataset=rows, eval_dataset=eval_dataset, processing_class=processor)


def train(trainer, **options):
    """The update, the logs, and the share of the tokens that was saved."""
    start, before = (
        torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach(),
        optimisations.tokens.copy(),
    )
    trainer.train(**options)
    update = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - start
    logs = [
        {key: log[key] for key in log if "time" not in key and "second" not in key} for log in trainer.state.log_history
    ]
    return update, logs[:-1], optimisations.share_saved(before)


def assert_as_unpatched(folder, rows, turns, **options):
    """Compares micro-batches of one conversation with unpatched ones of `turns` rows. Returns the share saved."""
    if hasattr(trl.SFTConfig, "train_sampling_strategy"):
        options["train_sampling_strategy"] = "sequential"
    else:
        rows = rows.select(range(turns))
    expected, logs, _ = train(build(folder, rows, turns, **options))
    rope_patch.apply(strict=True)
    update, our_logs, saved = train(build(folder, rows, 1, **options))
    assert expected.norm() > 0 and (update - expected).norm() < 1e-3 * expected.norm()
    for ours, theirs in zip(our_logs, logs, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    return saved


def test_qwen3s_template_trains_each_turns_reasoning_and_the_history_runs_once(tmp_path):
    tokenizer, rows = with_template("qwen3", "qwen3"), expanded(chat(4), chat(4, "bb"))
    texts = [tokenizer.decode(ids) for ids in build(tmp_path, rows, 1, processor=tokenizer).train_dataset["input_ids"]]
    assert [[turn for turn in range(4) if f"hm{turn}" in text] for text in texts[:4]] == [[0], [1], [2], [3]]

    saved = assert_as_unpatched(tmp_path, rows, 4, processor=tokenizer, pad_to_multiple_of=None)
    ids = tokenizer(texts)["input_ids"]
    prefixes = sum(len({tuple(row[: end + 1]) for row in own for end in range(len(row))}) for own in (ids[:4], ids[4:]))
    assert saved == pytest.approx(1 - prefixes / (4 * len(ids[3]) + 4 * len(ids[7]))) and saved > 0.55


@pytest.mark.stacks
def test_evaluation_counts_rows_as_unpatched(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
    rows = expanded(chat(3), chat(3, "bb"))
    assert assert_as_unpatched(tmp_path, rows, 3, eval_dataset=expanded(chat(2), chat(3, "c")), **options) > 0.4


def test_padding_free(tmp_path):
    rows = expanded(chat(3), chat(3, "bb"))
    assert assert_as_unpatched(tmp_path, rows, 3, padding_free=True, max_length=None) > 0.3


def test_an_image_in_the_first_turn_is_encoded_once(tmp_path, monkeypatch):
    rows = expanded(chat(3), chat(3, "bb"), images=[[tiny_image("qwen3_vl", 3, 4, seed)] for seed in range(2)])
    patches, convolve = [], torch.nn.functional.conv3d
    monkeypatch.setattr(torch.nn.functional, "conv3d", lambda *args: patches.append(len(args[0])) or convolve(*args))
    processor = with_template("qwen3_vl", "qwen3_5_think")
    assert assert_as_unpatched(tmp_path, rows, 3, family="qwen3_vl", processor=processor) > 0.5
    assert patches == [3 * 48, 3 * 48, 48, 48]


def test_images_of_later_turns_reach_only_the_later_rows(tmp_path):
    messages = [{**item, "content": [{"type": "text", "text": item["content"]}]} for item in chat(3)]
    for place in (3, 5):
        messages[place]["content"].insert(0, {"type": "image"})
    rope_patch.apply(strict=True)
    rows = expanded(messages, images=[[tiny_image("qwen3_vl", 2, width) for width in (2, 3)]])
    (batch,) = build(tmp_path, rows, 1, family="qwen3_vl").get_train_dataloader()
    assert len(batch["input_ids"]) == 3 and batch["image_grid_thw"][:, 2].tolist() == [4, 4, 6]


def topics_of_each_batch(trainer):
    decode = trainer.processing_class.decode
    return [
        sorted(decode(ids).split("about ")[1][0] for ids in batch["input_ids"])
        for batch in trainer.get_train_dataloader()
    ]


@pytest.mark.stacks
def test_the_batch_size_counts_conversations_however_the_rows_are_ordered(tmp_path):
    rope_patch.apply(strict=True)
    rows = datasets.concatenate_datasets([expanded(chat(3, "a"), chat(1, "b")), expanded(chat(2, "c"))]).shuffle(0)
    trainer = build(tmp_path, rows, 1)
    assert sorted(topics_of_each_batch(trainer)) == [["a"] * 3, ["b"], ["c"] * 2]
    assert len(trainer.train_dataset) == 6 and len(build(tmp_path, rows, 2).get_train_dataloader()) == 2
    rope_patch.revert()
    assert len(topics_of_each_batch(trainer)) == 6


def test_turns_beyond_max_length_are_left_out_as_trl_leaves_them(tmp_path):
    rope_patch.apply(strict=True)
    trainer = build(tmp_path, expanded(chat(4, "a"), chat(1, "b")), 1, max_length=110)
    assert sorted(topics_of_each_batch(trainer)) == [["a"] * 2, ["b"]]


def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path):
    rope_patch.apply(strict=True)
    rows, options = expanded(chat(2), chat(1, "b"), chat(3, "c")), {"max_steps": 3, "save_strategy": "steps"}
    unbroken = train(build(tmp_path, rows, 1, save_steps=1, **options))[0]
    resumed = train(build(tmp_path, rows, 1, **options), resume_from_checkpoint=str(tmp_path / "checkpoint-1"))[0]
    torch.testing.assert_close(resumed, unbroken)


@pytest.mark.parametrize("options", [{"packing": True}, {"train_sampling_strategy": "group_by_length"}], ids=str)
def test_settings_that_scatter_the_turns_still_train_and_are_named(options, tmp_path, caplog):
    rope_patch.apply(strict=True)
    assert train(build(tmp_path, expanded(chat(2), chat(2, "b")), 1, max_steps=1, **options))[0].norm() > 0
    assert "turns land in different micro-batches" in caplog.text


def test_a_stream_shares_the_prefixes_of_its_consecutive_rows(tmp_path):
    rope_patch.apply(strict=True)
    stream = rope_patch.expand_turns(datasets.Dataset.from_dict({"messages": [chat(3)]}).to_iterable_dataset())
    assert train(build(tmp_path, stream, 3, max_steps=1))[2] > 0.4


@pytest.mark.parametrize("backend", ["dense", "varlen"])
def test_memory_grows_more_slowly_with_the_turns_than_unpatched(backend, tmp_path, monkeypatch):
    """Each turn gathers the keys of its whole history, which the unpatched rows hold as well."""

    def kept_for_backward(trainer):
        (batch,), storages = trainer.get_train_dataloader(), {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            trainer.compute_loss(trainer.model.train(), batch)
        return sum(storage.nbytes() for storage in storages.values())

    unpatched = [kept_for_backward(build(tmp_path, expanded(chat(turns)), turns)) for turns in (2, 4, 8)]
    calls = watch_varlen(monkeypatch) if backend == "varlen" else None
    rope_patch.apply(strict=True)
    patched = [kept_for_backward(build(tmp_path, expanded(chat(turns)), 1)) for turns in (2, 4, 8)]
    shares = [ours / theirs for ours, theirs in zip(patched, unpatched, strict=True)]
    assert 1 > shares[0] > shares[1] > shares[2] and calls != []
