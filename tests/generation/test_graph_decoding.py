"""The replayed decode step gives the tokens and logits of unpatched transformers. Without a GPU, on the stand-in."""

import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

import rope_patch
from rope_patch._generation import cuda_graph, preallocated_cache
from tests.forward.kernels import use_flash
from tests.forward.vision.reference import model_of
from tests.generation.rollouts import (
    MODELS,
    NEW_TOKENS,
    assert_as_unpatched,
    assert_same,
    assert_same_cache,
    batch_for,
    build,
    generate,
    needs_recent_loop,
    report,
    with_lora,
)

pytestmark = [pytest.mark.stacks, needs_recent_loop]
# The prefill gives the first token, and two eager steps follow.
ONE_GRAPH = {"captures": 1, "replays": NEW_TOKENS - 3}


@pytest.mark.parametrize("name", MODELS)
def test_tokens_logits_and_cache_as_the_cache_grows(name, graphs, small_steps):
    model = build(name)
    batch = batch_for(model)
    assert_same_cache(*assert_as_unpatched(model, batch), batch["attention_mask"])
    assert graphs["captures"] >= 2 and graphs["replays"] >= 12


@pytest.mark.parametrize("name", ["qwen3", "qwen3_vl", "qwen3_5"])
def test_lora_across_weight_updates_and_batch_sizes(name, graphs):
    model = with_lora(build(name))
    frozen = {key: weight.clone() for key, weight in model.named_parameters() if "lora" not in key}
    assert_as_unpatched(model, batch_for(model))
    assert graphs == ONE_GRAPH
    for key, weight in model.named_parameters():
        if "lora_B" in key:
            weight.data = weight.data * -0.5
    found = generate(model, batch_for(model, (1,)))
    assert graphs["captures"] == 2
    rope_patch.revert()
    assert_same(found, generate(model, batch_for(model, (1,))))
    assert all(torch.equal(model.get_parameter(key), weight) for key, weight in frozen.items())
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("name", ["sliding and full", "qwen3_vl"])
def test_a_model_that_uses_flash_attention(name, graphs, monkeypatch):
    """With a stand-in for flash-attn's kernels, which only the prefill calls."""
    model = build(name)
    batch = batch_for(model)
    expected = generate(model, batch)
    rope_patch.apply(strict=True)
    assert_same(generate(use_flash(model, monkeypatch), batch), expected)
    assert graphs == ONE_GRAPH


def test_an_adapter_for_each_row_runs_as_unpatched(graphs):
    model = with_lora(build("llama"))
    assert_as_unpatched(model, batch_for(model, (0, 0)), adapter_names=["default", "__base__"])
    assert graphs["captures"] == 0 and "hook" in report()


def test_dora_with_a_trained_head(graphs):
    model = with_lora(build("llama"), use_dora=True, modules_to_save=["lm_head"])
    assert_as_unpatched(model, batch_for(model))
    assert graphs == ONE_GRAPH


def test_dropout_draws_the_same_random_numbers(graphs):
    model = with_lora(build("llama"), lora_dropout=0.2).train()
    assert_as_unpatched(model, batch_for(model))
    assert graphs == ONE_GRAPH


def test_processors_criteria_and_streamers_see_what_they_would(graphs):
    model, streamed = build("llama"), []

    class Streamer:
        def put(self, tokens):
            streamed.append(tokens.tolist())

        def end(self):
            streamed.append("end")

    options = {
        "repetition_penalty": 1.3, "top_p": 0.9, "guidance_scale": 1.5, "streamer": Streamer(), "max_new_tokens": 32768,
        "stopping_criteria": [lambda ids, scores: torch.tensor([ids.shape[1] >= 24], device=ids.device)],
    }  # fmt: skip
    assert_as_unpatched(model, batch_for(model, (0,)), **options)
    assert streamed[: len(streamed) // 2] == streamed[len(streamed) // 2 :]
    assert graphs == {"captures": 1, "replays": 9}


@pytest.mark.parametrize(
    ("config", "option"), [(peft.LoraConfig, "init_lora_weights"), (peft.IA3Config, "init_ia3_weights")]
)
def test_an_adapter_switched_between_two_steps_takes_effect(config, option, graphs):
    model = peft.get_peft_model(build("llama"), config(**{option: False}))
    model.add_adapter("other", config(**{option: False}))

    def switch(ids, scores):
        model.set_adapter("other" if 18 < ids.shape[1] < 29 else "default")
        return scores

    assert_as_unpatched(model, batch_for(model, (0,)), logits_processor=[switch])
    assert graphs["captures"] == 2


def test_room_does_not_depend_on_max_new_tokens(graphs):
    model, slots = build("llama"), []
    batch = batch_for(model)
    allocate = preallocated_cache.PreallocatedCache.allocate

    def stop(ids, scores):
        return torch.full((len(ids),), ids.shape[1] > 16, device=ids.device)

    def watched(cache, *args):
        allocate(cache, *args)
        slots.append(cache._cache.layers[0].keys.shape[2])

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(preallocated_cache.PreallocatedCache, "allocate", watched)
        assert_as_unpatched(model, batch, max_new_tokens=32768, stopping_criteria=[stop])
    assert slots == [576]


def test_short_calls_and_short_answers_stay_eager(graphs):
    model = build("llama")
    batch = batch_for(model, (0,))
    found, _ = assert_as_unpatched(model, batch, max_new_tokens=5)
    assert_as_unpatched(model, batch, max_new_tokens=100, eos_token_id=int(found.sequences[0, -3]))
    assert graphs["captures"] == 0


def test_skip_turns_it_off(graphs):
    model = build("llama")
    rope_patch.apply(skip=["graph_decoding"])
    generate(model, batch_for(model))
    assert graphs["captures"] == 0


def hooked():
    model = build("llama")
    model.model.layers[0].register_forward_hook(lambda *_: None)
    return model


def compiled():
    model = build("llama")
    model.compile(backend="eager")
    return model


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (hooked, dict, "hook"),
        (lambda: model_of("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), dict, "dynamic"),
        (None, lambda: {"num_beams": 2}, "beam search"),
        (None, lambda: {"prompt_lookup_num_tokens": 2, "do_sample": False}, "assisted decoding"),
        (None, lambda: {"past_key_values": transformers.DynamicCache()}, "a cache of their own"),
        (None, lambda: {"cache_implementation": "static", "disable_compile": True}, "cache_implementation"),
        (None, lambda: {"output_hidden_states": True}, "output_hidden_states"),
    ],
)
def test_anything_unknown_runs_as_unpatched_and_the_report_says_why(model, options, reason, graphs):
    model = build("llama") if model is None else model()
    batch = batch_for(model, (0,))
    expected = generate(model, batch, **options())
    rope_patch.apply()
    assert_same(generate(model, batch, **options()), expected)
    assert graphs["captures"] == 0 and reason in report()


def test_a_compiled_model_is_left_to_its_compiler(graphs):
    model = compiled()
    rope_patch.apply()
    with torch.compiler.set_stance("force_eager"):
        generate(model, batch_for(model))
    assert graphs["captures"] == 0 and "is compiled" in report()


def test_the_static_cache_that_unsloth_does_not_compile_is_replaced(graphs):
    model, uncompiled = build("qwen3_vl"), transformers.CompileConfig()
    uncompiled.disable = True
    batch, plain = batch_for(model), {"return_dict_in_generate": False, "output_logits": False}
    expected = generate(model, batch, **plain)
    rope_patch.apply()
    found = generate(model, batch, cache_implementation="static", compile_config=uncompiled, **plain)
    assert torch.equal(found, expected) and graphs == ONE_GRAPH


@pytest.mark.parametrize("name", ["sliding and full", "qwen3_5"])
def test_a_failed_capture_changes_no_token_and_is_not_tried_again(name, graphs, monkeypatch):
    model, capture, attempts = build(name), cuda_graph.capture, []

    def capture_with_a_host_read(step, *args):
        attempts.append(step)
        return capture(lambda: step().logits.sum().item(), *args)

    with monkeypatch.context() as broken:
        broken.setattr(cuda_graph, "capture", capture_with_a_host_read)
        _, expected = assert_as_unpatched(model, batch_for(model))
        assert_same(generate(model, batch_for(model)), expected)
    assert len(attempts) == 1 and "could not be captured" in report()
    assert_as_unpatched(model, batch_for(model))
    assert graphs == ONE_GRAPH


@pytest.mark.parametrize(("method", "failing_call"), [("__init__", 1), ("__init__", 2), ("update", 1), ("update", 2)])
def test_running_out_of_memory_falls_back(method, failing_call, graphs, small_steps, monkeypatch):
    """At the first allocation, as the cache grows, and in a step that has already advanced a recurrent state."""
    model, original, calls = build("qwen3_5"), getattr(preallocated_cache._Layer, method), []

    def failing(*args, **kwargs):
        calls.append(None)
        if len(calls) == failing_call:
            raise torch.OutOfMemoryError
        return original(*args, **kwargs)

    monkeypatch.setattr(preallocated_cache._Layer, method, failing)
    batch = batch_for(model)
    assert_same_cache(*assert_as_unpatched(model, batch), batch["attention_mask"])
    assert "too little free memory" in report()


def test_a_refused_call_does_not_turn_graphs_off_for_later_ones(graphs):
    model = build("qwen3_5")
    batch = batch_for(model, (2,))
    rope_patch.apply(strict=True)
    right_padded = {**batch, "attention_mask": batch["attention_mask"].clone()}
    right_padded["attention_mask"][:, -1] = 0
    with pytest.raises(rope_patch.RopePatchError, match="ended in padding"):
        generate(model, right_padded)
    generate(model, batch)
    assert graphs == ONE_GRAPH and "could not be captured" not in report()


def test_two_threads_generate_at_once(graphs):
    model, barrier = with_lora(build("qwen3_vl")), threading.Barrier(2)
    batches = [batch_for(model, (0, 0, 1)), batch_for(model, (2, 1))]
    expected = [generate(model, batch, do_sample=False) for batch in batches]

    def in_step(ids, scores):
        barrier.wait(30)
        return scores

    rope_patch.apply()
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda batch: generate(model, batch, do_sample=False, logits_processor=[in_step]), batches)
        for output, wanted in zip(found, expected, strict=True):
            assert_same(output, wanted)
