"""What the table leaves out: video files, other kinds of dataset, rows as people type them, and refusals."""

import copy
import importlib
import logging
import math
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl
from hypothesis import given
from hypothesis import strategies as st

import rope_patch
from rope_patch._integrations.trl.rows import gather_media
from rope_patch._reporting import optimisations
from rope_patch.testing import tiny_image, tiny_model, tiny_processor
from rope_patch.testing._processors import EOS, IMAGE, VISION_END, VISION_START
from tests.forward.vision.training import QUIET, complete_with, sum_of_ids
from tests.integrations.trl import runs
from tests.integrations.trl.runs import say
from tests.support.stack import DEVICE


def trained(trainer):
    with runs.recording(trainer) as seen:
        trainer.train()
    rope_patch.revert()
    return seen


def with_files(family, folder):
    """Clips of one length at two frame rates, so that a mix-up of their timing shows."""
    codec = pytest.importorskip("torchcodec")
    if codec.ffmpeg_major_version is None:
        pytest.skip("needs FFmpeg's libraries")
    rows = runs.Rows(family, "lists", [([], []), ([(1, 2)], [(2, 1)]), ([], [(1, 2), (1, 1)]), ([(2, 2)], [])])
    rows.processor.video_processor.do_sample_frames, rows.processor.video_processor.fps = True, 2
    generator = torch.Generator().manual_seed(0)
    for row, own in enumerate(rows.videos):
        for index, (first, *_) in enumerate(own):
            own[index] = str(folder / f"{row}{index}.mp4")
            frames = torch.randint(256, (12, 3, first.height, first.width), dtype=torch.uint8, generator=generator)
            codec.encoders.VideoEncoder(frames, frame_rate=(4, 12)[(row + index) % 2]).to_file(own[index])
    return rows


@pytest.mark.stacks
@pytest.mark.parametrize(("name", "family"), [("GRPO", "qwen2_5_vl"), ("SFT", "qwen3_vl")])
def test_video_files(name, family, tmp_path):
    rows = with_files(family, tmp_path)
    dataset = rows.dataset(runs.FORMS[name])
    if name == "SFT":  # as a dataset from the Hub has them
        encoded = [[{"bytes": Path(path).read_bytes(), "path": None} for path in own] for own in rows.videos]
        dataset = dataset.remove_columns("videos").add_column("videos", encoded)
        dataset = dataset.cast_column("videos", datasets.List(datasets.Video()))
    rope_patch.apply(strict=True)
    options = {"packing": True, "max_length": 256} if name == "SFT" else {}
    runs.assert_as_alone(rows, trained(runs.vision_trainer(name, rows, tmp_path, dataset, **options)))


def test_every_pass_has_the_frames_that_generation_had_when_they_are_drawn_at_random(tmp_path):
    rows, pixels = runs.Rows("qwen3_vl", "lists", [([], [(1, 1)])] * 2), []
    rows.processor.video_processor.sample_frames = lambda **_: torch.randperm(4)[:2].sort().values.numpy()
    rows.videos[0][0] = rows.videos[1][0] = [tiny_image("qwen3_vl", 1, 1, frame) for frame in range(4)]
    rope_patch.apply(strict=True)
    trainer = runs.vision_trainer("GRPO", rows, tmp_path, steps_per_generation=2, num_iterations=2)
    trainer.model.model.visual.register_forward_pre_hook(lambda _, args: pixels.extend(args[0].split(4)))
    trainer.train()
    assert len(pixels) > 8 and all(torch.equal(tensor, pixels[0]) for tensor in pixels)


@pytest.mark.parametrize(
    ("name", "family"), [pytest.param("GRPO", "qwen2_5_vl", marks=pytest.mark.stacks), ("RLOO", "qwen3_vl")]
)
def test_a_groups_completions_share_their_video_and_no_other(name, family, tmp_path):
    """The questions are the same, so only the frames tell the groups apart. TRL would scatter each group."""
    rows, results = runs.Rows(family, "single", [([], [(2, 2)])] * 2), []
    dataset = datasets.Dataset.from_list([{"prompt": QUESTION, "video": video} for (video,) in rows.videos])
    options = {"num_generations": 4, "per_device_train_batch_size": 4, "steps_per_generation": 2, "max_steps": 1}
    options.update(learning_rate=1.0, max_grad_norm=0.0, gradient_checkpointing=True)
    for skip in (["shared_prefixes", "dropped_padding", "grouped_completions"], ["grouped_completions"], []):
        rope_patch.apply(strict=True, skip=skip)
        trainer, before = runs.vision_trainer(name, rows, tmp_path, dataset, **options), optimisations.tokens.copy()
        trainer.train()
        results.append((trainer.model.state_dict(), optimisations.share_saved(before)))
        rope_patch.revert()
    (expected, none), (scattered, less), (grouped, more) = results
    assert not none and 0 < less < more
    assert not torch.allclose(expected["lm_head.weight"], runs.unpatched_model(family).lm_head.weight, atol=1e-2)
    torch.testing.assert_close([scattered, grouped], [expected] * 2, atol=1e-4, rtol=1e-3)


def test_the_reference_model_evaluation_and_reward_functions_get_the_videos(tmp_path):
    rows, given = runs.Rows("qwen2_5_vl", "messages"), []

    def reward(prompts, completion_ids, **_):
        given.extend(part for prompt in prompts for part in prompt[0]["content"] if part.get("video"))
        own = rows.processor(text=["<|video_pad|>"], videos=[rows.videos[3][0][:2]])
        assert own["video_grid_thw"].tolist() == [[1, 2, 2]]
        return sum_of_ids(completion_ids)

    runs.unpatched_model("qwen2_5_vl").save_pretrained(tmp_path)
    rows.processor.save_pretrained(tmp_path)
    rope_patch.apply(strict=True)
    arguments = {"reward_funcs": reward, "eval_dataset": rows.dataset("prompt")}
    trainer = runs.trainer_for(
        "GRPO", str(tmp_path), rows.processor, rows.dataset("prompt"), tmp_path, arguments, beta=0.1
    )
    with runs.recording(trainer) as seen:
        trainer.train()
        trainer.evaluate()
    by_name = runs.trainer_for("SFT", str(tmp_path), None, rows.dataset("messages"), tmp_path)
    seen += trained(by_name)
    assert len(given) == 12 and "reference" in {kind for kind, _, _ in seen}
    runs.assert_as_alone(rows, seen)


@pytest.mark.parametrize("kind", ["stream", "transform", "json"])
def test_other_kinds_of_dataset(kind, tmp_path):
    rows, options = runs.Rows("qwen3_vl", "messages"), {"packing": True, "max_length": 128}
    if kind == "stream":
        dataset, options = rows.dataset("messages").to_iterable_dataset(), {"padding_free": True, "max_steps": 2}
    elif kind == "transform":
        dataset = datasets.Dataset.from_dict({"messages": range(4)})
        dataset.set_transform(
            lambda batch: {"messages": [rows.row(n, "messages")["messages"] for n in batch["messages"]]}
        )
    else:  # paths, in rows whose content is a string here and a list there
        lines = [rows.row(index, "messages") for index in range(4)]

        def path(picture):
            picture.save(name := tmp_path / f"{id(picture)}.png")
            return f"file://{name}"

        for part in (part for line in lines for part in line["messages"][0]["content"][:-1]):
            source = part.pop(part["type"])
            part.update({"url": path(source)} if part["type"] == "image" else {"video": list(map(path, source))})
        lines[0]["messages"][0]["content"] = "AA"
        dataset = datasets.Dataset.from_list(lines, on_mixed_types="use_json")
    rope_patch.apply(strict=True)
    runs.assert_as_alone(rows, trained(runs.vision_trainer("SFT", rows, tmp_path, dataset, **options)))


@given(st.lists(st.tuples(st.sampled_from(["image", "video"]), st.booleans()), max_size=6), st.booleans())
def test_media_keep_their_order_whether_in_the_messages_or_in_columns(media, null_keys):
    parts = [{"type": kind, **({kind: f"{n}.x"} if inline else {})} for n, (kind, inline) in enumerate(media)]
    parts = [{"image": None, "video": None, "text": None} | part if null_keys else part for part in parts]
    row = {"prompt": say("user", *parts[:3], "a") + say("assistant", "b") + say("user", *parts[3:], "c")}
    for kind in ("image", "video"):
        row[f"{kind}s"] = [f"{n}.x" for n, item in enumerate(media) if item == (kind, False)] or None
    before, found = copy.deepcopy(row), gather_media(row)
    assert row == before and gather_media(found) == found
    for kind in ("image", "video"):
        assert found[f"{kind}s"] == [f"{n}.x" for n, item in enumerate(media) if item[0] == kind]
    assert not any("image" in part for message in found["prompt"] for part in message["content"])


PICTURE, QUESTION, ANSWER = tiny_image("qwen3_vl", 1, 1), say("user", "Why?"), say("assistant", "So.")
WIDE = tiny_image("qwen3_vl", 1, 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"prompt": say("user", {"type": "image"}, "Why?"), "image": None},
            "'Why\\?' has 1 image placeholders.* 0 images",
        ),
        ({"prompt": say("user", {"type": "video"}, "Why?"), "videos": ["a.mp4", "b.mp4"]}, "1 video pl.* 2 videos"),
        ({"completion": say("assistant", {"type": "image", "image": PICTURE})}, "in 'completion'.*Move it to 'prompt'"),
        ({"video": "clips/gone.mp4"}, "'clips/gone.mp4', but there is no such file"),
        ({"video": [PICTURE, WIDE]}, "frames of one size"),
        ({"videos": [PICTURE, PICTURE]}, "'videos' holds a list of videos"),
    ],
)
def test_a_row_that_cannot_be_read_without_a_guess(row, message, tmp_path):
    rope_patch.apply(strict=True)
    dataset = datasets.Dataset.from_list([{"prompt": QUESTION, "completion": ANSWER, **row}])
    with pytest.raises(rope_patch.RopePatchError, match=message):
        runs.vision_trainer("SFT", runs.Rows("qwen3_vl", "lists"), tmp_path, dataset).train()


@pytest.mark.stacks
def test_a_placeholder_too_many_never_passes_for_the_end_of_the_data():
    rope_patch.apply(strict=True)
    with pytest.raises((ValueError, IndexError)):
        tiny_processor("qwen3_vl")(text=["<|image_pad|>", "<|image_pad|>"], images=[[PICTURE], None])


@pytest.mark.stacks
@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_with_both_image_columns_the_picture_is_the_one_that_trl_takes(name, tmp_path):
    if name == "DPO" and not hasattr(
        importlib.import_module("trl.trainer.dpo_trainer"), "DataCollatorForVisionPreference"
    ):
        pytest.skip("this release's DPO has no collator for images")
    prompt = [{"role": "user", "content": "Why?"}]
    text = {"SFT": {"completion": ANSWER}, "DPO": {"chosen": ANSWER, "rejected": QUESTION}, "GRPO": {}}[name]
    dataset, grids = (
        datasets.Dataset.from_list([{"prompt": prompt, **text, "image": PICTURE, "images": [WIDE]}] * 4),
        [],
    )

    def stop_at_the_first_pass(module, args, kwargs):
        grids.append(kwargs["grid_thw"][0].tolist())
        raise InterruptedError

    for _ in range(2):
        trainer = runs.vision_trainer(name, runs.Rows("qwen3_vl", "lists"), tmp_path, dataset)
        trainer.model.model.visual.register_forward_pre_hook(stop_at_the_first_pass, with_kwargs=True)
        with pytest.raises(InterruptedError):
            trainer.train()
        rope_patch.apply()
    assert grids[0] == grids[1]


@pytest.mark.parametrize(
    "video", ["AC/DC, live", "Lecture 1.2", "https://videos.invalid/watch?v=1", ["cats", "dogs"], [3, 9], {"id": "a.b"}]
)
def test_a_description_of_a_video_is_not_media_unless_a_placeholder_asks_for_it(video):
    assert gather_media({"prompt": QUESTION, "video": video})["videos"] == []
    assert gather_media({"prompt": QUESTION, "videos": [video]})["videos"] == []
    assert gather_media({"prompt": say("user", {"type": "video"}, "Why?"), "video": video})["videos"] == [video]


@pytest.mark.parametrize(("images", "expected"), [(None, [PICTURE]), ([], []), ([WIDE], [WIDE])])
def test_the_image_column_only_stands_in_for_a_missing_list(images, expected):
    assert gather_media({"prompt": QUESTION, "image": PICTURE, "images": images})["images"] == expected


@pytest.mark.parametrize(
    "columns", [{"video": "Intro to ML, pt. 2"}, {"video": "gone.mp4", "image": PICTURE}, {"video": 7}]
)
def test_a_column_that_only_names_a_video_trains_as_unpatched(columns, tmp_path, caplog):
    messages = runs.Rows("qwen3_vl", "lists").row(0, "messages")["messages"]
    dataset, losses = datasets.Dataset.from_list([{"messages": messages, **columns}]), []
    for _ in range(2):
        losses.append(
            runs.vision_trainer("SFT", runs.Rows("qwen3_vl", "lists"), tmp_path, dataset).train().training_loss
        )
        rope_patch.apply(strict=True)
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    assert "the video column is left out" in caplog.text


@pytest.mark.stacks
def test_dpo_on_images_begins_at_ln_2_and_runs_to_its_end(tmp_path):
    if not hasattr(importlib.import_module("trl.trainer.dpo_trainer"), "DataCollatorForVisionPreference"):
        pytest.skip("the table has this release's refusal")
    rows = runs.Rows("qwen3_vl", "single", [([(1, 1)], []), ([(1, 2)], []), ([], []), ([(2, 1)], [])])
    rope_patch.apply(strict=True)
    result = runs.vision_trainer("DPO", rows, tmp_path).train()
    assert (result.global_step, result.training_loss) == (2, pytest.approx(math.log(2)))


def test_videos_are_refused_at_once_where_generation_would_go_without_them(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    rope_patch.apply(strict=True)
    with pytest.raises(rope_patch.RopePatchError, match="cannot generate from them with rollout_func"):
        runs.vision_trainer("GRPO", runs.Rows("qwen3_vl", "messages"), tmp_path, arguments={"rollout_func": print})


def online_dpo(dataset, folder):
    old = trl.__version__.startswith("0.")
    module = trl if old else importlib.import_module("trl.experimental.online_dpo")
    args = module.OnlineDPOConfig(str(folder), **QUIET, max_steps=1, max_new_tokens=5, per_device_train_batch_size=1)
    model = tiny_model("qwen3_vl").to(DEVICE)
    return module.OnlineDPOTrainer(
        model, reward_funcs=sum_of_ids, args=args, train_dataset=dataset, processing_class=tiny_processor("qwen3_vl")
    )


@pytest.mark.stacks
def test_online_dpo_reads_a_completion_that_imitates_an_image_as_text(tmp_path, caplog):
    rows, written = runs.Rows("qwen3_vl", "single"), [VISION_START, IMAGE, IMAGE, VISION_END, EOS]
    rope_patch.apply(strict=True)
    trainer = online_dpo(datasets.Dataset.from_list([{"prompt": QUESTION, "image": PICTURE}]), tmp_path)
    text = rows.processor.apply_chat_template(say("user", {"type": "image"}, "BBBBB"), add_generation_prompt=True)
    prompt = rows.processor(text=[text], images=rows.images[1], return_tensors="pt").to(DEVICE)
    completion = torch.tensor([written], device=DEVICE)
    found = trainer._forward(
        trainer.model,
        prompt["input_ids"],
        prompt["attention_mask"],
        completion,
        torch.ones_like(completion),
        dict(prompt),
    )
    rope_patch.revert()
    alone = rows.logits_alone(trainer.model, prompt["input_ids"][0].tolist() + written)[-6:-1].log_softmax(-1)
    torch.testing.assert_close(found[0], alone.gather(1, completion.T)[:, 0], atol=1e-3, rtol=0)
    assert "leaves out" not in caplog.text


@pytest.mark.stacks
def test_rloo_reads_a_completion_that_imitates_an_image_as_text(tmp_path):
    rows = runs.Rows("qwen3_vl", "single")
    rope_patch.apply(strict=True)
    # A column of messages for the reward function must not be taken for the prompt.
    dataset = rows.dataset("prompt").add_column("messages", [QUESTION + ANSWER] * 4)
    trainer = runs.vision_trainer("RLOO", rows, tmp_path, dataset)
    complete_with(trainer.model, lambda _, row: [VISION_START, IMAGE, IMAGE, VISION_END, EOS])
    runs.assert_as_alone(rows, trained(trainer))


@pytest.mark.stacks
def test_trainers_that_leave_media_out_say_so(tmp_path, caplog):
    rope_patch.apply(strict=True)
    pair = {"prompt": [{"role": "user", "content": "Why?"}], "images": [PICTURE]}
    pair |= {key: [{"role": "assistant", "content": key}] for key in ("chosen", "rejected")}
    scorer = transformers.AutoModelForSequenceClassification.from_config(tiny_model("qwen3", num_labels=1).config)
    with caplog.at_level(logging.WARNING, "rope_patch"):
        online_dpo(datasets.Dataset.from_list([pair]), tmp_path)
        runs.trainer_for("Reward", scorer, tiny_processor("qwen3"), datasets.Dataset.from_list([pair]), tmp_path)
    assert "OnlineDPOTrainer takes one image per row" in caplog.text
    assert "RewardTrainer leaves out the dataset's images" in caplog.text
