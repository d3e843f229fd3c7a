"""The families that are one spec each: every sample scores as it does alone, with positions from a plain loop."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rope_patch
from rope_patch._forward.vision import idle_tower
from rope_patch._models.releases import joining_model
from rope_patch._reporting import optimisations
from rope_patch.testing import tiny_image, tiny_processor
from rope_patch.testing._processors import AUDIO, IMAGE, VIDEO
from tests.forward.samples import assert_same, model_for, scores
from tests.forward.vision.reference import (
    OFFERED,
    OMNI,
    Sample,
    assert_rows_match,
    cache_of,
    collate,
    logits_alone,
    media_of,
    model_of,
    types_of,
)
from tests.forward.vision.test_rope_index import build, rope_index, rows
from tests.generation.test_vision import MODES, STEPS, another_request, assert_steps_match, generate
from tests.support.kernels import count_launches
from tests.support.models import entry
from tests.support.stack import DEVICE, STACK, families

# One of each scheme.
SCHEMES = ("qwen4", "glm4v", *OMNI)
# Where the release's own code stands in the way, and the model is named instead.
LEFT_ALONE = {
    "tf-4.57": ("glm4v", "glm4v_moe", *OMNI),
    "tf-5.5": OMNI,
    "tf-5.17": ("cosmos3_edge",),
}.get(STACK, ())
# Triton's interpreter is slow. On 5.17, Qwen4's layers slice their rotary tables.
INTERPRETED = ("glm4v", "qwen3_omni_moe") if STACK == "newest" else ("qwen4_exp",)


def covered(*names):
    return [param for param in families(*names) if param.values[0] not in LEFT_ALONE]


def mixed(family):
    samples = [
        Sample(family).text(3).image(2, 3).text(2).tokens(IMAGE, IMAGE, 5),
        Sample(family).text(5),
        Sample(family).text(1).video(3, 1, 2, 0.5).image(3, 1).text(2),
    ]
    if family in OMNI:
        samples[0].audio(3).text(1).tokens(AUDIO, 5)
        samples[2].video_with_sound(2, 1, 2, 0.25, 9).text(2)
    return samples


def packed(samples):
    ids = torch.tensor([[token for sample in samples for token in sample.ids]], device=DEVICE)
    positions = torch.cat([torch.arange(len(sample.ids), device=DEVICE) for sample in samples])[None]
    return {"input_ids": ids, "position_ids": positions, **media_of(samples)}


def alone(model, samples):
    return scores(model, torch.cat([logits_alone(model, sample) for sample in samples]))


def together(model, batch):
    logits = model(**batch, use_cache=False).logits
    return scores(model, logits[batch["attention_mask"].bool()] if "attention_mask" in batch else logits[0])


def once(model, batch):
    before = optimisations.tokens.copy()
    with rope_patch.each_token_once():
        found = together(model, batch)
    counts = optimisations.tokens - before
    return found, counts["given"] - counts["run"]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(*param.values, marks=[*param.marks, *[pytest.mark.stacks] * (param.values[0] in SCHEMES)])
        for param in covered(*OFFERED)
    ],
)
def test_padded_and_packed_samples_score_as_they_do_alone(family, caplog):
    model, samples = model_of(family), mixed(family)
    expected = alone(model, samples)
    assert not rope_patch.apply(model, strict=True).model.not_covered
    assert_same(together(model, collate(samples)), expected)
    assert_same(together(model, packed(samples)), expected)
    batch = collate(samples, "right")
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    assert_same(together(model, batch), expected)
    assert "not given" not in caplog.text


@pytest.mark.stacks
@pytest.mark.parametrize("family", LEFT_ALONE)
def test_where_a_release_cannot_be_served_it_keeps_the_unpatched_numbers_and_is_named(family, caplog):
    model, samples = model_of(family), [Sample(family).text(2).image(2, 3).text(2)]
    batch = {**collate(samples), **({"mm_token_type_ids": types_of(samples)} if family == "cosmos3_edge" else {})}
    expected = model(**batch).logits
    rope_patch.apply(strict=True)
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=0)
    assert entry("multimodal_positions", family).detail
    assert "the positions of its images and videos are transformers' own" in caplog.text


@pytest.mark.parametrize("family", covered(*OFFERED))
@torch.no_grad()
def test_the_real_processors_batch_gives_the_unpatched_numbers_and_no_notice(family, caplog):
    model, processor = model_of(family), tiny_processor(family, "left")
    text = [
        processor.apply_chat_template([{"role": "user", "content": [*parts, {"type": "text", "text": "ab"}]}])
        for parts in ([{"type": "image"}, *[{"type": "audio"}] * (family in OMNI)], [])
    ]
    inputs = {"text": text, "padding": True, "return_tensors": "pt"}
    more = {"audio": [torch.linspace(0, 900, 20_000).sin().numpy()]} if family in OMNI else {}
    inputs.update({} if more else {"return_mm_token_type_ids": True})
    batch = processor(**inputs, images=[tiny_image(family, 2, 3)], **more).to(DEVICE)
    expected, real = model(**batch).logits, batch["attention_mask"].bool()
    rope_patch.apply(strict=True)
    torch.testing.assert_close(model(**batch).logits[real], expected[real], atol=1e-4, rtol=0)
    assert rope_patch.status().repairs == {} and "rope_patch" not in {record.name for record in caplog.records}
    assert [len(part.get("input_features", ())) for part in rope_patch.split_batch(batch, 2)] == [len(more), 0]
    no_image = processor(**{**inputs, "text": text[1:]}, images=[None]).to(DEVICE)
    torch.testing.assert_close(model(**no_image).logits[0], expected[1, real[1]], atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", covered("glm4v", *OMNI))
def test_any_mix_equals_the_plain_loop_and_upstream(family):
    side, seconds = st.integers(1, 3), st.sampled_from([0.25, 0.5, 0.75, 2.0, 3.5])
    sound = st.tuples(st.just("video_with_sound"), side, side, side, seconds, st.integers(1, 60))
    heard = st.one_of(sound, st.tuples(st.just("audio"), st.integers(1, 30)), st.tuples(st.just("image"), side, side))
    with_sound = st.lists(st.lists(heard, max_size=3).map(lambda row: [*row, ("image", 1, 1)]), min_size=1, max_size=2)

    @settings(max_examples=25)
    @given(st.one_of(rows(), with_sound) if family in OMNI else rows(), st.sampled_from(["left", "right"]))
    def check(recipes, padding):
        samples = build(family, recipes)
        options = {"use_audio_in_video": any(part[0] == "video_with_sound" for row in recipes for part in row)}
        cases.append((samples, padding, options, rope_index(family, samples, padding, **options)))

    cases = []
    check()
    rope_patch.apply(strict=True)
    for samples, padding, options, unpatched_result in cases:
        positions, deltas = rope_index(family, samples, padding, **options)
        real = collate(samples, padding, pixels=False)["attention_mask"].bool()
        assert torch.equal(positions[:, real], torch.cat([sample.positions for sample in samples], 1))
        torch.testing.assert_close((positions, deltas), unpatched_result, atol=0, rtol=0)
    assert rope_patch.status().repairs == {}


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        pytest.param(*param.values, mode, marks=[*param.marks, *[pytest.mark.stacks] * (mode == "beams")])
        for param in covered(*SCHEMES)
        for mode in ("beams", "no cache")
    ],
)
@torch.no_grad()
def test_each_step_of_generate_scores_as_the_sequence_alone(family, mode):
    model, samples = model_of(family), mixed(family)[::2]
    if family in OMNI:
        samples[1].audio(2)
    rope_patch.apply(strict=True)
    output = generate(model, collate(samples), **MODES[mode])
    assert ("repeated_media" in rope_patch.status().repairs) == (family in OMNI and mode == "beams")
    assert_steps_match(model, samples, output)


@pytest.mark.parametrize("family", covered(*SCHEMES))
@torch.no_grad()
def test_a_conversation_resumes_with_new_media_after_another_request(family):
    model, sample = model_of(family), mixed(family)[2]
    rope_patch.apply(strict=True)
    first = generate(model, collate([sample]))
    another_request(model, family)
    sample.tokens(*first.sequences[0, -STEPS:].tolist()).image(2, 2).text(1)
    batch = collate([sample.audio(4).text(1) if family in OMNI else sample])
    assert_steps_match(model, [sample], generate(model, batch, past_key_values=copy.deepcopy(cache_of(first))))


@pytest.mark.parametrize("family", covered("glm4v", "glm46v", *OMNI))
def test_each_token_once_shares_equal_images_and_videos_and_never_other_sound(family):
    prompt = Sample(family).text(2).image(2, 2).video(2, 1, 2, 0.5)
    if family in OMNI:
        prompt.video_with_sound(2, 1, 1, 0.25, 5).audio(3)
    model, batch = model_of(family), collate([copy.deepcopy(prompt).tokens(7, answer) for answer in (1, 2, 3)], "right")
    if family in OMNI:
        batch["input_features"][2:] += torch.randn_like(batch["input_features"][2:])
    # Equal ids, but the third row has another image.
    batch["pixel_values"][-1] += 1
    rope_patch.apply(strict=True)
    found, saved = once(model, batch)
    assert_same(found, together(model, batch))
    # The second row follows the first up to its sound or its answer, and the third up to its image.
    assert saved == 3 + (batch["input_ids"][0].tolist().index(AUDIO) if family in OMNI else len(prompt.ids) + 1)


@pytest.mark.parametrize("family", covered("qwen4"))
def test_each_token_once_leaves_a_sparse_indexer_its_whole_rows(family):
    model, batch = model_of(family), collate([Sample(family).image(2, 2).text(length) for length in (1, 3)])
    rope_patch.apply(strict=True)
    found, saved = once(model, batch)
    assert_same(found, together(model, batch))
    assert saved == 0


@pytest.mark.parametrize("family", covered("glm4v", *OMNI))
@torch.no_grad()
def test_split_batch_gives_each_row_its_own_media(family):
    samples = [Sample(family).image(3, 4).text(2), *mixed(family)[1:]]
    if family in OMNI:
        samples[0].audio(3)
    # GLM writes frames and images with one placeholder.
    types = {} if family in OMNI else {"mm_token_type_ids": types_of(samples)}
    for part, sample in zip(rope_patch.split_batch({**collate(samples), **types}, 3), samples, strict=True):
        media = {key: value for key, value in part.items() if key not in ("input_ids", "attention_mask", *types)}
        torch.testing.assert_close(media, media_of([sample]), atol=0, rtol=0)


@pytest.mark.parametrize("family", covered(*OMNI))
def test_bad_audio_is_refused_before_a_tower_runs(family):
    model, batch = model_of(family), collate([Sample(family).audio(5).text(1).video(2, 1, 1)])
    features, mask, passes = batch["input_features"], batch["feature_attention_mask"], []
    cases = {
        r"Row 0 has 3 audio placeholders.*needs 5.*truncation": {
            "input_ids": batch["input_ids"].index_fill(1, torch.tensor([4, 5], device=DEVICE), 7)
        },
        r"input_features has 2 audios, but feature_attention_mask has 1": {"input_features": features.repeat(2, 1, 1)},
        r"no feature_attention_mask": {"feature_attention_mask": None},
        r"has 0 frames": {"feature_attention_mask": mask * 0},
        r"no video_second_per_grid": {"video_second_per_grid": None},
    }
    rope_patch.apply(strict=True)
    for tower in (joining_model(model).audio_tower, joining_model(model).visual):
        tower.register_forward_pre_hook(lambda *_: passes.append(1))
    for message, changes in cases.items():
        with pytest.raises(rope_patch.RopePatchError, match=message):
            model(**{**batch, **changes})
    assert not passes


@pytest.mark.stacks
@pytest.mark.skipif(STACK != "tf-5.17", reason="later processors take a soundtrack only from a video file")
@pytest.mark.parametrize("family", OMNI)
@torch.no_grad()
def test_the_real_processors_soundtrack_needs_no_flag_at_the_model(family):
    model, processor, noise = model_of(family), tiny_processor(family), torch.Generator().manual_seed(0)
    frames = torch.randint(256, (6, 3, 64, 64), generator=noise, dtype=torch.uint8)
    batch = processor(
        text=["a<|vision_start|><|video_pad|><|vision_end|>bc"], videos=[frames], use_audio_in_video=True,
        audio=[torch.randn(44_000, generator=noise).numpy()], return_tensors="pt",
    ).to(DEVICE)  # fmt: skip
    batch.pop("use_audio_in_video", None)
    expected = model(**batch, use_audio_in_video=True).logits
    rope_patch.apply(strict=True)
    for flag, repairs in ((True, {}), (False, {"audio_in_video": 1})):
        torch.testing.assert_close(model(**batch, use_audio_in_video=flag).logits, expected, atol=1e-4, rtol=0)
        assert rope_patch.status().repairs == repairs


@pytest.mark.parametrize("family", covered(*SCHEMES, "cosmos3_edge"))
@torch.no_grad()
def test_blank_passes_change_nothing(family, monkeypatch):
    """A stand-in for a sharded run in which another rank has an image, a video and an audio."""
    samples = [Sample(family).text(4), Sample(family).image(2, 2).tokens(VIDEO), Sample(family).video(2, 1, 2).text(1)]
    model, passes = model_of(family), []
    expected = [logits_alone(model, sample) for sample in samples]
    rope_patch.apply(strict=True)
    monkeypatch.setattr("rope_patch._forward.vision.model._ranks_wait_for_tower", lambda model: True)
    monkeypatch.setattr(idle_tower, "_is_sharded", lambda tower: True)
    monkeypatch.setattr(idle_tower, "_most_passes", lambda model, own, device: [2, 1][: len(own)])
    for tower in ("visual", "audio_tower")[: 1 + (family in OMNI)]:
        getattr(joining_model(model), tower).register_forward_pre_hook(lambda *_: passes.append(1))
    for sample, logits in zip(samples, expected, strict=True):
        batch = collate([sample])
        assert_rows_match(model(**batch).logits, batch["attention_mask"], [logits])
    assert len(passes) == (9 if family in OMNI else 6)


@pytest.mark.skipif(STACK != "newest", reason="slow")
@pytest.mark.parametrize("family", ["qwen4", "glm4v", "qwen2_5_omni"])
def test_grpo_scores_each_row_as_it_is_alone(family, tmp_path):
    from tests.integrations.trl.test_vision import SEVERAL, Data, run_grpo, worst_error

    data = Data(family, SEVERAL, nothing=[])
    rope_patch.apply(strict=True)
    scored = run_grpo(model_of(family), data, tmp_path, beta=0.0)
    assert worst_error(model_of(family), data, scored) < 1e-3


@pytest.mark.stacks
@pytest.mark.parametrize("family", covered(*(OFFERED if DEVICE == "cuda" else INTERPRETED)))
def test_the_kernels_give_the_unpatched_logits_and_gradients(family, monkeypatch):
    model, samples = model_for(family, "varlen", monkeypatch), [Sample(family).image(1, 2).image(1, 1).text(1)] * 2
    expected = alone(model, samples)
    monkeypatch.setenv("ROPE_PATCH_BACKEND", "triton")
    rope_patch.apply(strict=True)
    with count_launches() as launches:
        assert_same(together(model, packed(samples)), expected)
    assert launches and model.varlen_calls


@pytest.mark.gpu
@pytest.mark.parametrize("family", covered(*OFFERED))
def test_on_the_real_kernels_in_bf16(family):
    from tests.forward.test_gpu import CALM, assert_as_close

    model, samples = model_of(family, **CALM), mixed(family)
    samples[1].image(12, 12).text(150)
    truth, unpatched = (alone(model.to(dtype), samples) for dtype in (torch.float32, torch.bfloat16))
    rope_patch.apply(strict=True)
    with count_launches() as launches:
        assert_as_close(together(model, packed(samples)), unpatched, truth)
    assert launches


@pytest.mark.stacks
@pytest.mark.parametrize("family", covered("glm4v", "qwen2_5_omni"))
def test_check_gives_each_sample_its_own_media(family):
    samples = mixed(family)
    if family not in OMNI:  # Unpatched, GLM cannot score a sample that has both an image and a video.
        samples[2] = Sample(family).text(1).video(3, 1, 2).text(2)
    rope_patch.apply(strict=True)
    result = rope_patch.check(model_of(family), collate(samples))
    assert result.ok and result.samples == 3, result
    if family in OMNI:  # It does not count audio placeholders, and on a GPU its scatter would be a fatal error.
        assert "more placeholders than features" in result.stock.failure
