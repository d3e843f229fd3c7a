"""Generation and caches: each request's positions come from its own history, whatever the model did in between."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

import rope_patch
from rope_patch.testing._processors import IMAGE, TRANSFORMERS_5, VISION_START
from tests.forward.vision.reference import CORE, Sample, cache_of, collate, logits_alone, model_of
from tests.support.stack import DEVICE, STACK, families

pytestmark = pytest.mark.stacks

STEPS = 3


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def prompts(family):
    return [
        Sample(family).text(2).image(3, 3).image(1, 2).text(2).tokens(VISION_START, IMAGE, 4),
        Sample(family).text(5),
        Sample(family).video(3, 1, 2, 2.0).image(2, 4).text(3),
    ]


def generate(model, inputs, **options):
    options = {"do_sample": False, "eos_token_id": None, "max_new_tokens": STEPS, **options}
    return model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options)


def assert_steps_match(model, samples, output):
    """Takes the plugin off, to score each sequence alone."""
    rope_patch.revert()
    copies = len(output.sequences) // len(samples)
    beams = output.get("beam_indices")
    for row, sequence in enumerate(output.sequences):
        whole = copy.deepcopy(samples[row // copies]).tokens(*sequence[-STEPS:].tolist())
        steps = [logits[row if beams is None else beams[row, step]] for step, logits in enumerate(output.logits)]
        torch.testing.assert_close(torch.stack(steps), logits_alone(model, whole)[-STEPS - 1 : -1], atol=1e-3, rtol=0)


def another_request(model, family):
    generate(model, collate([Sample(family).image(4, 4).text(1)] * 5), max_new_tokens=1)


MODES = {
    "greedy": {},
    "beams": {"num_beams": 2, "num_return_sequences": 2, "output_scores": True},
    "samples": {"do_sample": True, "num_return_sequences": 2},
    "no cache": {"use_cache": False, "sequence_bias": [[[IMAGE], 50.0]]},
    "static": {"cache_implementation": "static", "disable_compile": True},
}


@pytest.mark.parametrize("family", families(*CORE))
@pytest.mark.parametrize("mode", MODES)
def test_each_step_scores_as_the_sequence_alone(family, mode):
    if mode == "static" and family == "qwen3_5" and STACK == "tf-5.5":
        pytest.skip("no static cache for linear attention")
    model, samples = model_of(family), prompts(family)
    rope_patch.apply(strict=True)
    assert_steps_match(model, samples, generate(model, collate(samples), **MODES[mode]))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_vl"])
def test_static_cache_decoding_is_compiled_whole(family):
    model, samples = model_of(family), prompts(family)
    rope_patch.apply(strict=True)
    whole = transformers.CompileConfig(fullgraph=True, backend="cudagraphs", mode=None)
    assert_steps_match(
        model, samples, generate(model, collate(samples), cache_implementation="static", compile_config=whole)
    )


@pytest.mark.parametrize("family", families(*CORE))
def test_generating_from_embeddings(family):
    model, samples = model_of(family), prompts(family)
    rope_patch.apply(strict=True)
    batch = collate(samples)
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    assert_steps_match(model, samples, generate(model, batch, do_sample=True, num_return_sequences=2))


@pytest.mark.skipif(not TRANSFORMERS_5, reason="generate does not extend a caller's position_ids there")
def test_generating_with_2d_position_ids():
    model, samples = model_of("qwen3_vl"), prompts("qwen3_vl")
    rope_patch.apply(strict=True)
    batch = collate(samples)
    batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_steps_match(model, samples, generate(model, batch))


@pytest.mark.parametrize("family", families("qwen2_5_vl", "qwen3_vl"))
@pytest.mark.parametrize("passed", ["no images", "all images", "new images"])
def test_a_conversation_resumes_after_another_request(family, passed):
    model, sample = model_of(family), Sample(family).text(2).image(3, 3).text(2)
    rope_patch.apply(strict=True)
    first = generate(model, collate([sample]))
    another_request(model, family)
    sample.tokens(*first.sequences[0, -STEPS:].tolist()).text(2)
    batch = collate([sample if passed == "no images" else sample.image(2, 4).text(2)])
    if passed == "no images":
        del batch["pixel_values"], batch["image_grid_thw"]
    elif passed == "new images":
        batch.update(pixel_values=batch["pixel_values"][36:], image_grid_thw=batch["image_grid_thw"][1:])
    assert_steps_match(model, [sample], generate(model, batch, past_key_values=copy.deepcopy(cache_of(first))))


@pytest.mark.parametrize("family", families(*CORE))
@pytest.mark.parametrize("images", [True, False])
def test_manual_steps_follow_their_own_cache(family, images):
    model = model_of(family)
    samples = prompts(family) if images else [Sample(family).text(3), Sample(family).text(6)]
    batch = collate(samples)
    expected = torch.stack([logits_alone(model, sample.tokens(11, 12, 13))[-3:] for sample in samples], 1)
    rope_patch.apply(strict=True)
    cache, mask = cache_of(model(**batch, use_cache=True)), batch["attention_mask"]
    another_request(model, family)
    for token, logits in zip((11, 12, 13), expected, strict=True):
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        counted = {"position_ids": mask.sum(1, keepdim=True) - 1} if token == 12 and images else {}
        ids = torch.full((len(mask), 1), token, device=DEVICE)
        step = model(input_ids=ids, attention_mask=mask, past_key_values=cache, **counted)
        torch.testing.assert_close(step.logits[:, 0], logits, atol=1e-3, rtol=0)
    assert rope_patch.status().repairs["stale_deltas"] >= 2


@pytest.mark.skipif(STACK != "newest" and DEVICE == "cpu", reason="slow")
def test_a_manual_step_compiles_whole():
    model, sample, graphs = model_of("qwen3_vl"), Sample("qwen3_vl").image(3, 3).text(2), []
    batch = collate([sample])
    expected = logits_alone(model, sample.tokens(11, 12, 13))[-3:]
    rope_patch.apply(strict=True)
    cache = transformers.StaticCache(config=model.config, max_cache_len=32)
    model(**batch, past_key_values=cache)
    torch.compiler.reset()
    step = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(1) or graph)
    for token, logits in zip((11, 12, 13), expected, strict=True):
        output = step(input_ids=torch.tensor([[token]], device=DEVICE), past_key_values=cache)
        torch.testing.assert_close(output.logits[0, 0], logits, atol=1e-3, rtol=0)
    assert len(graphs) == 1


def test_2d_ids_that_hold_the_delta_already_do_not_get_it_twice():
    model, sample = model_of("qwen3_vl"), Sample("qwen3_vl").image(3, 3).text(2)
    batch, position = collate([sample]), torch.tensor([[sample.following]], device=DEVICE)
    expected = logits_alone(model, sample.tokens(11))[-1]
    rope_patch.apply(strict=True)
    cache = cache_of(model(**batch, use_cache=True))
    step = model(input_ids=torch.full_like(position, 11), position_ids=position, past_key_values=cache)
    torch.testing.assert_close(step.logits[0, 0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("edit", "rows", "kept"),
    [
        (lambda cache: cache.reorder_cache(torch.tensor([1, 0], device=DEVICE)), [1, 0], 15),
        (lambda cache: cache.batch_select_indices(torch.tensor([1], device=DEVICE)), [1], 15),
        (lambda cache: cache.batch_repeat_interleave(2), [0, 0, 1, 1], 15),
        (lambda cache: cache.crop(-12), [0, 1], 3),
    ],
    ids=["reorder", "select", "repeat", "crop"],
)
def test_deltas_follow_edits_to_the_cache(edit, rows, kept):
    family = "qwen3_vl"
    model = model_of(family)
    samples = [Sample(family).text(3).image(3, 3).text(1), Sample(family).text(3).image(2, 2).text(6)]
    batch = collate(samples)
    left = samples if kept == 15 else [Sample(family).text(3), Sample(family).text(3)]
    expected = torch.stack([logits_alone(model, sample.tokens(11, 12))[-2:] for sample in left])
    rope_patch.apply(strict=True)
    cache = cache_of(model(**batch, use_cache=True))
    edit(cache)
    step = model(input_ids=torch.tensor([[11, 12]] * len(rows), device=DEVICE), past_key_values=cache)
    torch.testing.assert_close(step.logits, expected[rows], atol=1e-3, rtol=0)


def test_a_static_cache_is_used_again():
    family = "qwen3_vl"
    model, samples = model_of(family), [Sample(family).text(4)]
    rope_patch.apply(strict=True)
    options = {"past_key_values": transformers.StaticCache(config=model.config, max_cache_len=32)}
    generate(model, collate([Sample(family).image(3, 3).text(2)]), disable_compile=True, **options)
    options["past_key_values"].reset()
    assert_steps_match(model, samples, generate(model, collate(samples), disable_compile=True, **options))


@pytest.mark.parametrize("family", families("qwen2_5_vl", "qwen3_vl"))
def test_two_threads_take_turns_on_one_model(family):
    model, requests = model_of(family), [prompts(family)[:2], prompts(family)[2:]]
    rope_patch.apply(strict=True)
    turn = threading.Barrier(2, timeout=60)
    hook = model.model.language_model.register_forward_pre_hook(lambda *_: (turn.wait(), None)[1])
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda samples: generate(model, collate(samples)), requests))
    hook.remove()
    for samples, output in zip(requests, outputs, strict=True):
        assert_steps_match(model, samples, output)


@pytest.mark.skipif(STACK != "newest", reason="older releases cannot do these with images")
@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 2}, {"prefill_chunk_size": 5}], ids=str)
def test_other_ways_to_decode(options):
    model, samples = model_of("qwen3_vl"), [Sample("qwen3_vl").tokens(1, 2, 3).image(3, 3).tokens(1, 2)]
    rope_patch.apply(strict=True)
    assert_steps_match(model, samples, generate(model, collate(samples), **options))


@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
@pytest.mark.skipif(STACK != "newest", reason="PEFT and transformers must agree on the cache")
def test_generating_with_virtual_tokens_equals_one_forward(method):
    model = peft.get_peft_model(model_of("qwen3_vl"), method(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    sample = Sample("qwen3_vl").text(2).image(3, 3).text(2)
    rope_patch.apply(strict=True)
    output = generate(model, collate([sample]))
    expected = model(**collate([sample.tokens(*output.sequences[0, -STEPS:].tolist())])).logits[0, -STEPS - 1 : -1]
    torch.testing.assert_close(torch.cat(output.logits), expected, atol=1e-3, rtol=0)


def test_a_smaller_batch_of_embeddings_after_another_request():
    model, sample = model_of("qwen3_vl"), Sample("qwen3_vl").text(5)
    expected = logits_alone(model, sample)
    rope_patch.apply(strict=True)
    another_request(model, "qwen3_vl")
    embeddings = model.get_input_embeddings()(collate([sample])["input_ids"])
    torch.testing.assert_close(model(inputs_embeds=embeddings).logits[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("images", [True, False])
def test_rows_picked_out_of_a_cache_by_hand(images):
    model, sample = model_of("qwen3_vl"), Sample("qwen3_vl").text(2)
    batch = collate([sample.image(2, 2) if images else sample] * 2)
    expected = logits_alone(model, sample.tokens(11))[-1]
    rope_patch.apply(strict=True)
    cache, ids = cache_of(model(**batch, use_cache=True)), torch.tensor([[11]], device=DEVICE)
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:1], layer.values[:1]
    if images:
        with pytest.raises(rope_patch.RopePatchError, match="filled with 2 rows, but this call has 1"):
            model(input_ids=ids, past_key_values=cache)
    else:
        torch.testing.assert_close(
            model(input_ids=ids, past_key_values=cache).logits[0, 0], expected, atol=1e-3, rtol=0
        )
