"""Each distinct prompt and image is prefilled once, and the tokens are those of unpatched transformers."""

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rope_patch
from rope_patch._generation.prefill_plan import best_split
from tests.forward.vision.reference import model_of
from tests.generation.rollouts import (
    MODELS,
    assert_as_unpatched,
    assert_same_cache,
    batch_for,
    build,
    generate,
    inputs_of,
    needs_recent_loop,
    prefill_shapes,
    report,
    text_batch,
    with_lora,
)

pytestmark = [pytest.mark.stacks, needs_recent_loop]


@pytest.mark.parametrize("name", MODELS)
def test_repeated_rows_in_any_order_are_prefilled_once(name):
    model = build(name)
    batch = batch_for(model)
    assert_same_cache(*assert_as_unpatched(model, batch, max_new_tokens=3), batch["attention_mask"])
    assert prefill_shapes(model, batch) == [(3, batch["input_ids"].shape[1])]


@pytest.mark.parametrize("name", ["llama", "qwen3_vl"])
def test_num_return_sequences_with_lora(name):
    model = with_lora(build(name))
    batch = batch_for(model, (0, 1))
    assert_as_unpatched(model, batch, max_new_tokens=3, num_return_sequences=3)
    assert prefill_shapes(model, batch, num_return_sequences=3) == [(2, batch["input_ids"].shape[1])]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_equal_ids_with_different_pixels_are_different_prompts(name):
    model = build(name)
    batch = batch_for(model, (0, 0, 0))
    batch["pixel_values"][-1, 0] += 1
    assert_as_unpatched(model, batch, max_new_tokens=3)
    with inputs_of(model.model.visual.blocks[0].attn.qkv) as patches:
        assert prefill_shapes(model, batch) == [(2, batch["input_ids"].shape[1])]
    assert patches == [(len(batch["pixel_values"]) * 2 // 3,)]


def test_embeddings_with_equal_sums_are_different_prompts():
    model = build("llama")
    embeddings = torch.randint(-8, 8, (1, 5, 64), device=model.device) / 8
    assert_as_unpatched(model, {"inputs_embeds": torch.cat([embeddings, embeddings.flip(2)])}, max_new_tokens=2)
    assert prefill_shapes(model, {"inputs_embeds": torch.cat([embeddings, embeddings])}) == [(1, 5)]


def test_equal_ids_at_different_positions_are_different_prompts():
    model, batch = build("llama"), text_batch([[5, 6, 7]] * 2)
    batch["position_ids"] = torch.tensor([[0, 1, 2], [0, 4, 9]], device=model.device)
    assert_as_unpatched(model, batch, max_new_tokens=2)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("lengths", [(2, 2, 2, 2, 2, 2), (1, 4, 2, 2, 3, 1)], ids=["equal", "uneven"])
def test_the_history_of_a_later_tool_turn_is_shared(name, lengths, free_second_pass):
    model = build(name)
    endings = [[20 + row] * length for row, length in enumerate(lengths)]
    batch = batch_for(model, (0, 1, 0, 1, 0, 0, 0), [*endings, endings[0]])
    assert_same_cache(*assert_as_unpatched(model, batch, max_new_tokens=3), batch["attention_mask"])
    shapes = prefill_shapes(model, batch)
    # A short window loses keys, and a recurrent state cannot be moved to a row with other padding.
    if name != "sliding and full" and (name != "qwen3_5" or len(set(lengths)) == 1):
        assert [rows for rows, _ in shapes] == [2, 6]
        assert shapes[1][1] <= max(lengths)


@given(
    st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=7), min_size=2, max_size=6, unique_by=tuple),
    st.booleans(),
)
def test_a_split_copies_only_equal_tokens_and_none_saves_more(rows, may_shift):
    length = max(map(len, rows))
    padding = np.array([length - len(row) for row in rows])
    tokens = np.array([[0] * pad + row for pad, row in zip(padding, rows, strict=True)])

    def may_copy(row, source, column):
        shift, needed = padding[row] - padding[source], max(column - padding[row], 0)
        return (shift == 0 or (may_shift and shift > 0)) and rows[row][:needed] == rows[source][:needed]

    def saving(column):
        order = padding.argsort(kind="stable").tolist()
        return column * sum(
            any(may_copy(row, other, column) for other in order[:place]) for place, row in enumerate(order)
        )

    split = best_split(tokens[..., None], padding, may_shift)
    assert (0 if split is None else split.tokens_saved) == max(map(saving, range(length)))
    for row in range(len(rows)) if split else ():
        assert may_copy(row, split.sources[split.source_of[row]], split.column)


def test_dynamic_scaling_shares_whole_rows_only(free_second_pass):
    model = model_of("llama", max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    rope_patch.apply()
    assert prefill_shapes(model, batch_for(model, (0, 0, 0), [[1], [2], [1]])) == [(2, 13)]


@pytest.mark.parametrize("setting", [{"sliding_window": 4}, {"attention_chunk_size": 4}, {"is_causal": False}], ids=str)
def test_no_prefix_is_split_off_where_one_pass_would_see_more(setting, free_second_pass):
    """Llama's mask ignores a window in its config, but its cache does not."""
    model = model_of("llama", **setting)
    assert_as_unpatched(model, batch_for(model, (0, 0, 0), [[1, 2], [3, 4], [1, 2]]), max_new_tokens=2)


def hooked(model):
    model.model.layers[0].register_forward_pre_hook(lambda _, args: (args[0] + args[0].mean(0), *args[1:]))
    return model


def prompt_tuned(model):
    return peft.get_peft_model(model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (hooked, {}, "hook"),
        (prompt_tuned, {}, "prompt tuning"),
        (lambda model: with_lora(model, lora_dropout=0.3).train(), {}, "dropout"),
        (None, {"num_beams": 2}, "beam search"),
        (None, {"use_cache": False}, "use_cache"),
        (None, {"cache_implementation": "static", "disable_compile": True}, "cache_implementation"),
        (None, {"output_hidden_states": True}, "output_hidden_states"),
        (None, {"prefill_chunk_size": 64}, "prefill_chunk_size"),
    ],
)
def test_anything_unknown_runs_as_unpatched_and_the_report_says_why(change, options, reason):
    model = build("llama")
    batch = batch_for(model)
    model = model if change is None else change(model)
    assert_as_unpatched(model, batch, max_new_tokens=2, **options)
    assert prefill_shapes(model, batch, **options)[0][0] >= 5
    assert reason in report()


def test_skip_turns_it_off():
    model = build("qwen3_vl")
    batch = batch_for(model)
    rope_patch.apply(skip=["shared_prefill"])
    with inputs_of(model.model.visual.blocks[0].attn.qkv) as patches:
        assert prefill_shapes(model, batch)[0][0] == 5
    assert patches == [(len(batch["pixel_values"]),)]


def test_the_returned_cache_can_be_continued():
    model = build("qwen3_vl")
    batch = batch_for(model)
    expected = generate(model, batch, do_sample=False, max_new_tokens=5)
    rope_patch.apply()
    first = generate(model, batch, do_sample=False, max_new_tokens=2)
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 2), value=1)
    cache = {name: value for name, value in first.items() if hasattr(value, "layers")}
    rest = generate(
        model, {"input_ids": first.sequences, "attention_mask": mask, **cache}, do_sample=False, max_new_tokens=3
    )
    assert rest.sequences.tolist() == expected.sequences.tolist()
    assert "a cache of their own" in report()
