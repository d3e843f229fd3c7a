"""One forward: every sample scores as it does alone, whatever comes with it."""

import copy
import pickle

import peft
import pytest
import torch

import rope_patch
from rope_patch._forward.vision import idle_tower
from rope_patch.testing import tiny_model
from rope_patch.testing._processors import IMAGE, TRANSFORMERS_5, VIDEO, VISION_END, VISION_START
from tests.forward.vision.reference import (
    CORE,
    VISION,
    Sample,
    assert_rows_match,
    collate,
    logits_alone,
    media_of,
    model_of,
    padded,
    types_of,
)
from tests.support.models import padded_batch
from tests.support.stack import DEVICE, STACK, families

pytestmark = pytest.mark.stacks


def mixed(family):
    return [
        Sample(family).text(3).image(2, 3).text(2).image(1, 2).text(3),
        Sample(family).text(6),
        Sample(family).text(1).video(3, 2, 2, 0.5).image(3, 1).text(4),
    ]


def prepared(family, samples):
    model = model_of(family)
    expected = [logits_alone(model, sample) for sample in samples]
    rope_patch.apply(strict=True)
    return model, expected


@pytest.mark.parametrize("family", families(*VISION))
def test_token_types_do_not_matter(family):
    samples = mixed(family)
    model, expected = prepared(family, samples)
    for side in ("left", "right"):
        batch, right = collate(samples, side), types_of(samples, side)
        for types in (None, right, right.roll(2, 1), right * 0, right[:, :-3]):
            logits = model(**batch, mm_token_type_ids=types).logits
            assert_rows_match(logits, batch["attention_mask"], expected)
    assert rope_patch.status().repairs.get("token_types", 0) == (8 if TRANSFORMERS_5 else 0)


@pytest.mark.parametrize("family", families("qwen3_vl", "qwen3_5"))
def test_a_clean_batch_gives_the_unpatched_numbers_and_no_notice(family):
    model, samples = model_of(family), [Sample(family).text(2).image(2, 3).text(2), Sample(family).text(4)]
    batches = [
        {**collate(some, "right"), "mm_token_type_ids": types_of(some, "right")} for some in (samples, samples[1:])
    ]
    expected = [(model(**batch).logits, model.model.rope_deltas) for batch in batches]
    model.model.rope_deltas = None
    rope_patch.apply(strict=True)
    for batch, (logits, deltas) in zip(batches, expected, strict=True):
        real = batch["attention_mask"].bool()
        torch.testing.assert_close(model(**batch).logits[real], logits[real], atol=1e-4, rtol=0)
        assert torch.equal(model.model.rope_deltas, deltas)
    assert rope_patch.status().repairs == {}


@pytest.mark.parametrize("family", families(*CORE))
def test_stray_placeholders_are_text_in_logits_and_gradients(family):
    samples = mixed(family)
    samples[0].tokens(IMAGE, IMAGE, 5, VISION_START, VIDEO, VISION_START)
    samples[1].tokens(VISION_START, IMAGE, VISION_END, VISION_START, *[IMAGE] * 3)
    model, expected = prepared(family, samples)
    batch, weights = collate(samples), list(model.parameters())
    logits = model(**batch).logits
    assert_rows_match(logits, batch["attention_mask"], expected)
    gradients = torch.autograd.grad(logits[batch["attention_mask"].bool()].square().mean(), weights)
    alone = torch.autograd.grad(torch.cat(expected).square().mean(), weights)
    torch.testing.assert_close(gradients, alone, atol=1e-4, rtol=1e-3)


def test_right_token_types_settle_what_the_markers_cannot():
    sample = Sample("qwen3_vl").image(1, 2).tokens(VISION_START, IMAGE, IMAGE, VISION_END)
    model, expected = prepared("qwen3_vl", [sample])
    batch = collate([sample])
    with pytest.raises(rope_patch.RopePatchError, match="Row 0 has 2 image placeholders from column 5, but 0"):
        model(**batch)
    assert_rows_match(model(**batch, mm_token_type_ids=types_of([sample])).logits, batch["attention_mask"], expected)


@pytest.mark.parametrize("family", families(*CORE))
def test_explicit_positions_are_respected(family):
    model, batch = model_of(family), collate([Sample(family).text(2).image(2, 2).text(2)])
    text = torch.arange(batch["input_ids"].shape[1], device=DEVICE)
    chosen = torch.stack([text, 3 * text, text // 2, text + 5])[:, None]
    expected = [model(**batch, position_ids=ids).logits for ids in (chosen, chosen[1:])]
    rope_patch.apply(strict=True)
    for ids, logits in zip((chosen, chosen[1:]), expected, strict=True):
        torch.testing.assert_close(model(**batch, position_ids=ids).logits, logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", families(*CORE))
def test_2d_position_ids_give_each_sample_its_own_mrope(family):
    samples = mixed(family)
    model, expected = prepared(family, samples)
    counts = [list(range(len(sample.ids))) for sample in samples]
    batch = collate(samples)
    for offset in (0, 40):
        logits = model(**batch, position_ids=padded(counts, "left") + offset).logits
        assert_rows_match(logits, batch["attention_mask"], expected)

    ids = torch.tensor([[token for sample in samples for token in sample.ids]], device=DEVICE)
    positions = torch.tensor([[index for count in counts for index in count]], device=DEVICE)
    packed = model(input_ids=ids, position_ids=positions, **media_of(samples)).logits
    torch.testing.assert_close(packed[0], torch.cat(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", families(*CORE))
def test_embeddings_in_place_of_ids(family):
    samples = [Sample(family).text(3).image(2, 3).text(2), Sample(family).text(4)]
    model, expected = prepared(family, samples)
    batch = collate(samples)
    embeddings = model.get_input_embeddings()(batch.pop("input_ids"))
    assert_rows_match(model(inputs_embeds=embeddings, **batch).logits, batch["attention_mask"], expected)


def test_embeddings_with_the_features_in_place_need_token_types():
    samples = [Sample("qwen2_5_vl").text(3).image(2, 3).text(2)]
    model, expected = prepared("qwen2_5_vl", samples)
    batch = collate(samples)
    merged = model(**batch, output_hidden_states=True).hidden_states[0]
    inputs = {"inputs_embeds": merged, "image_grid_thw": batch["image_grid_thw"]}
    assert_rows_match(model(**inputs, mm_token_type_ids=types_of(samples)).logits, batch["attention_mask"], expected)
    with pytest.raises(rope_patch.RopePatchError, match="Pass mm_token_type_ids"):
        model(**inputs)


@pytest.mark.parametrize("family", families(*CORE))
def test_bad_batches_are_refused_before_the_tower_runs(family):
    samples = [Sample(family).text(1).image(2, 2).text(1), Sample(family).text(4).image(2, 3).text(1)]
    model, expected = prepared(family, samples)
    batch = collate(samples, "right")
    ids, mask, pixels, grids = (batch[key] for key in ("input_ids", "attention_mask", "pixel_values", "image_grid_thw"))
    restarts = (torch.arange(13, device=DEVICE) % 8)[None]
    explicit = torch.zeros(3, 2, 13, dtype=torch.long, device=DEVICE)
    cases = {
        r"has 20 rows.* 40 patches.*image 1, of 24 patches, in row 1.*split_batch": {"pixel_values": pixels[:20]},
        r"has 44 rows.* 40 patches": {"pixel_values": torch.cat([pixels, pixels[:4]]), "position_ids": explicit},
        r"Row 1 has 4 image placeholders.*needs 6.*max_length": {
            "input_ids": ids[:, :9],
            "attention_mask": mask[:, :9],
        },
        r"4 image placeholders.*calls for 10.*row 1 has 0": {"input_ids": ids.where(mask.sum(1, True) < 9, 7)},
        r"Row 0 has 4 image placeholders.*needs 6.*split_batch": {"image_grid_thw": grids.flip(0)},
        r"Row 1 has 6.*no image remains": {"pixel_values": pixels[:16], "image_grid_thw": grids[:1]},
        r"Row 0 has 4.*no image remains": {"pixel_values": pixels[:0], "image_grid_thw": grids[:0]},
        r"no image_grid_thw": {"image_grid_thw": None},
        r"In row 1, position_ids start a new sample after 3 of the 6": {"position_ids": restarts},
    }
    passes = []
    model.model.visual.register_forward_pre_hook(lambda *_: passes.append(1))
    for message, changes in cases.items():
        with pytest.raises(rope_patch.RopePatchError, match=message):
            model(**{**batch, **changes})
    with pytest.raises(rope_patch.RopePatchError, match="split_batch"):
        model.generate(**{**batch, "pixel_values": pixels[:20]}, max_new_tokens=1)
    with pytest.raises(rope_patch.RopePatchError, match="split_batch"):
        model.generate(**{**batch, "pixel_values": pixels[:20]}, position_ids=mask.cumsum(1), max_new_tokens=1)
    assert not passes
    assert_rows_match(model(**batch).logits, mask, expected)


def test_a_subclass_s_own_get_rope_index_stays_in_charge():
    model, samples = model_of("qwen3_vl"), [Sample("qwen3_vl").text(2).image(2, 2).text(2)]
    flat = torch.arange(10, device=DEVICE).expand(3, 1, -1)
    model.model.get_rope_index = lambda *_, **__: (flat, flat.new_zeros(1, 1))
    batch = {**collate(samples), "mm_token_type_ids": types_of(samples)}
    expected = model(**batch).logits
    rope_patch.apply(strict=True)
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
@pytest.mark.skipif(not TRANSFORMERS_5, reason="PEFT does not find the text config there")
def test_prompt_learning(method):
    """Virtual tokens push every position along, so unpatched code with those positions written out is the reference."""
    sample = Sample("qwen3_vl").text(2).image(2, 3).text(3)
    model = peft.get_peft_model(model_of("qwen3_vl"), method(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    batch = collate([sample])
    positions = torch.cat([torch.arange(3, device=DEVICE).expand(3, -1), sample.positions + 3], 1)[:, None]
    given = positions if method is peft.PromptTuningConfig else positions[..., 3:]
    hook = model.base_model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "position_ids": given}), with_kwargs=True
    )
    expected = model(**batch).logits
    hook.remove()
    rope_patch.apply(strict=True)
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.skipif(STACK != "newest" and DEVICE == "cpu", reason="slow")
def test_text_compiles_whole_and_once_for_all_lengths():
    model, graphs = model_of("qwen3_vl"), []
    batches = [collate([Sample("qwen3_vl").text(length), Sample("qwen3_vl").text(3)]) for length in (5, 9, 12)]
    rope_patch.apply(strict=True)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(1) or graph)
    with torch.no_grad():
        for batch in batches:
            torch.testing.assert_close(compiled(**batch).logits, model(**batch).logits, atol=1e-4, rtol=0)
    assert len(graphs) == 1


@pytest.mark.skipif(STACK != "newest", reason="slow")
def test_a_compiled_model_gets_the_same_repairs():
    samples = [Sample("qwen2_5_vl").text(2).image(2, 2).tokens(5, IMAGE, 6)]
    model, expected = prepared("qwen2_5_vl", samples)
    batch = collate(samples)
    torch.compiler.reset()
    # Tracing these two is slow, and not the point here.
    model.model.visual.forward = torch.compiler.disable(model.model.visual.forward)
    model.model.language_model.forward = torch.compiler.disable(model.model.language_model.forward)
    assert_rows_match(torch.compile(model, backend="eager")(**batch).logits, batch["attention_mask"], expected)


@pytest.mark.parametrize("family", families(*CORE))
def test_blank_passes_change_nothing(family, monkeypatch):
    """A stand-in for a sharded run in which another rank has both an image and a video."""
    samples = [Sample(family).text(4), Sample(family).image(2, 2).tokens(VIDEO), Sample(family).video(2, 1, 2).text(1)]
    (model, expected), passes = prepared(family, samples), []
    monkeypatch.setattr("rope_patch._forward.vision.model._ranks_wait_for_tower", lambda model: True)
    monkeypatch.setattr(idle_tower, "_is_sharded", lambda tower: True)
    monkeypatch.setattr(idle_tower, "_most_passes", lambda model, own, device: [2, 1][: len(own)])
    model.model.visual.register_forward_pre_hook(lambda *_: passes.append(1))
    for sample, alone in zip(samples, expected, strict=True):
        torch.testing.assert_close(model(**collate([sample])).logits[0], alone, atol=1e-4, rtol=0)
    assert len(passes) == 6


def test_nothing_sticks_to_the_model():
    samples = mixed("qwen3_vl")
    model, expected = prepared("qwen3_vl", samples)
    attributes, batch = set(vars(model.model)), collate(samples)
    output = model(**batch)
    assert set(vars(model.model)) == attributes
    assert_rows_match(copy.deepcopy(model)(**batch).logits, batch["attention_mask"], expected)
    assert b"rope_patch." not in pickle.dumps((model.model.rope_deltas, list(output.values())))


@pytest.mark.parametrize(
    ("name", "altered", "reason"),
    [
        ("get_rope_index", lambda self, tokens: None, "no longer takes attention_mask"),
        ("get_placeholder_mask", lambda self, ids: None, "no longer takes image_features"),
        ("forward", lambda self, batch: None, "no longer takes image_grid_thw"),
        (
            "get_rope_index",
            lambda self, input_ids, image_grid_thw, attention_mask: (input_ids.expand(3, -1, -1), 0),
            "image positions in an unknown way",
        ),
    ],
)
def test_an_altered_release_is_left_alone(monkeypatch, name, altered, reason):
    model_class = type(model_of("qwen3_vl").model)
    monkeypatch.setattr(model_class, name, altered)
    entries = {(entry.name, entry.target): entry for entry in rope_patch.apply().entries}
    assert entries["multimodal_positions", "qwen3_vl"].state == "skipped"
    assert reason in entries["multimodal_positions", "qwen3_vl"].detail
    assert not any(hasattr(value, "_rope_patch_site") for value in vars(model_class).values())


def test_no_deprecated_name_of_transformers_is_touched(monkeypatch):
    model, warnings = tiny_model("qwen3_vl").to(DEVICE), []
    monkeypatch.setattr("transformers.utils.generic.logger.warning_once", warnings.append)
    rope_patch.apply(strict=True)
    model(**padded_batch("qwen3_vl"), use_cache=True)
    assert warnings == []
