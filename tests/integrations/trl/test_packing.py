"""SFT's `packing` and `padding_free` on vision data. tests/forward/vision/test_ranks.py has it on two ranks."""

import datasets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

import rope_patch
from rope_patch._integrations.trl import lengths, packing
from tests.integrations.trl import runs

PACKED = {"packing": True, "max_length": 128, "per_device_train_batch_size": 1}


@pytest.mark.parametrize(
    ("form", "mask"), [("messages", {}), ("completion", {}), ("messages", {"assistant_only_loss": True})]
)
def test_loss_and_gradients_equal_those_of_the_samples_unpacked(form, mask, tmp_path):
    rows, results = runs.Rows("qwen3_vl", "lists"), []
    rope_patch.apply(strict=True)
    for options in ({}, PACKED, {"padding_free": True, "pad_to_multiple_of": 64}):
        options = {**options, **mask, "per_device_train_batch_size": 4, "learning_rate": 1.0, "max_grad_norm": 0.0}
        trainer = runs.vision_trainer("SFT", rows, tmp_path, rows.dataset(form), **options)
        results.append((trainer.train().training_loss, trainer.model.state_dict()))
        assert trainer.state.global_step == 1
        assert (len(trainer.train_dataset) < 4) == trainer.args.packing == ("packing" in options)
    torch.testing.assert_close(results[1:], [results[0]] * 2, atol=2e-5, rtol=1e-4)


def test_evaluation_is_packed_too(tmp_path):
    rows, losses = runs.Rows("qwen3_vl", "lists"), []
    rope_patch.apply(strict=True)
    for options in ({}, PACKED):
        held_out = {"eval_dataset": {"held_out": rows.dataset("completion")}}
        trainer = runs.vision_trainer("SFT", rows, tmp_path, arguments=held_out, **options)
        losses += [trainer.evaluate()["eval_held_out_loss"], trainer.evaluate(rows.dataset("completion"))["eval_loss"]]
    assert len(trainer.eval_dataset["held_out"]) < 4
    assert losses == pytest.approx([losses[0]] * 4, abs=1e-5)


@pytest.mark.stacks
@pytest.mark.parametrize(("family", "form"), [("qwen2_5_vl", "messages"), ("qwen3_vl", "completion")])
def test_lengths_are_exact_and_no_pixel_is_decoded(family, form, tmp_path, monkeypatch):
    rows = runs.Rows(family, "lists", [([], [])] * 8)
    sizes = torch.randint(5, 300, (8, 2, 2), generator=torch.Generator().manual_seed(0)).tolist()
    rows.images = [[Image.new("RGB", size) for size in own[: (row + 1) % 3]] for row, own in enumerate(sizes)]
    rope_patch.apply(strict=True)
    dataset = rows.dataset(form)
    collator = runs.vision_trainer("SFT", rows, tmp_path, dataset, pad_to_multiple_of=None).data_collator
    expected = [collator([row])["input_ids"].shape[1] for row in dataset]
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert lengths.measure(dataset, collator, "train", None) == expected


@given(st.lists(st.integers(1, 50), max_size=60), st.integers(50, 120))
def test_each_row_is_in_one_pack_that_fits_and_no_two_packs_would_fit_in_one(sizes, capacity):
    packs = packing.best_fit(sizes, range(len(sizes)), capacity)
    totals = sorted(sum(sizes[row] for row in pack) for pack in packs)
    assert sorted(row for pack in packs for row in pack) == list(range(len(sizes)))
    assert all(total <= capacity for total in totals) and (len(totals) < 2 or totals[0] + totals[1] > capacity)


def test_no_row_is_lost_between_windows():
    packs = packing.best_fit([3, 7] * 5000, range(10_000), 10)
    assert len(packs) == 5000 and sorted(row for pack in packs for row in pack) == list(range(10_000))


@pytest.mark.parametrize(
    ("options", "stream", "message"),
    [
        ({**PACKED, "max_length": 60}, False, r"Row 2 of the train dataset has \d+ tokens, and max_length is 60"),
        ({"padding_free": True, "max_length": 60}, False, "Row 2 of the train dataset"),
        ({"padding_free": True, "max_length": 60}, True, "Row 0 of a batch .* max_length is 60"),
        (PACKED, True, "IterableDataset.*padding_free=True"),
        ({**PACKED, "max_length": None}, False, "Set SFTConfig's max_length"),
        ({**PACKED, "packing_strategy": "wrapped"}, False, "would cut samples inside their images"),
    ],
)
def test_refusals(options, stream, message, tmp_path):
    rows = runs.Rows("qwen3_vl", "lists")
    dataset = rows.dataset("messages").to_iterable_dataset() if stream else None
    rope_patch.apply(strict=True)
    with pytest.raises(rope_patch.RopePatchError, match=message):
        runs.vision_trainer("SFT", rows, tmp_path, dataset, max_steps=2, **options).train()


def test_a_row_that_cannot_be_read_is_named_before_training(tmp_path):
    rows = runs.Rows("qwen3_vl", "lists")
    lines = [{**rows.row(0, "messages"), "images": own} for own in ([], [{"bytes": b"<html>", "path": None}])]
    rope_patch.apply(strict=True)
    with pytest.raises(rope_patch.RopePatchError, match="Row 1 of the train dataset: cannot identify image"):
        runs.vision_trainer("SFT", rows, tmp_path, datasets.Dataset.from_list(lines), **PACKED)


@pytest.mark.parametrize("skipped", ["packing", "multimodal_positions", None])
def test_samples_are_never_packed_for_a_model_that_would_let_them_see_each_other(skipped, tmp_path):
    rope_patch.apply(skip=[skipped] if skipped else [])
    with pytest.raises(rope_patch.RopePatchError, match="Packing images needs the patches"):
        trainer = runs.vision_trainer("SFT", runs.Rows("qwen3_vl", "lists"), tmp_path, **PACKED)
        if not skipped:
            rope_patch.revert()
            trainer.train()
