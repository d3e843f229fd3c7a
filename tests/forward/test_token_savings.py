"""Each token once, at the model: the same logits and gradients from fewer tokens."""

import copy
import random

import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import rope_patch
from rope_patch._reporting import optimisations
from tests.forward.samples import assert_same, model_for, pack, random_samples, scores, together, without
from tests.forward.vision.reference import Sample, collate
from tests.forward.vision.training import QUIET
from tests.models.models import build
from tests.support.models import inputs_of, said_of
from tests.support.stack import DEVICE, families

pytestmark = pytest.mark.stacks
BACKENDS = ["sdpa", "eager", "flash", "varlen"]


def tokens_run(run):
    before = optimisations.tokens.copy()
    with rope_patch.each_token_once():
        result = run()
    return result, (optimisations.tokens - before)["run"]


def group(prompt=6, completions=(3, 5, 1), left=2):
    """One prompt's completions, padded on both sides as GRPO pads them."""
    start, *ends = random_samples(prompt, *completions)
    return without(pack(*[[start, end] for end in ends], left=left), "position_ids")


def random_batch(family, draw):
    """Rows that share a prompt, a part of one or nothing; some equal, some a prefix of another, some with no answer."""
    media, rows = family.endswith("_vl") or family == "qwen3_5", []
    prompts = [Sample(family).text(draw.randint(1, 4)) for _ in range(2)]
    for prompt in prompts[: draw.randint(0, 2) * media]:
        (prompt.image(2, 2) if draw.random() < 0.7 else prompt.video(2, 1, 2, draw.choice([1.0, 2.0]))).text(1)
    for _ in range(draw.randint(3, 5)):
        rows.append(
            copy.deepcopy(draw.choice(prompts)).tokens(*[draw.randint(1, 2) for _ in range(draw.randint(0, 4))])
        )
    batch = collate(rows, draw.choice(["left", "right"]))
    if "pixel_values" in batch and draw.random() < 0.5:
        # Equal ids, and other pixels with the very same sums.
        batch["pixel_values"] = batch["pixel_values"].round()
        batch["pixel_values"][-1] = batch["pixel_values"][-1].flip(0)
    return batch


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", families("qwen3", "mistral", "qwen3_moe", "qwen2_5_vl", "qwen3_vl", "qwen3_5"))
def test_random_batches(family, backend, monkeypatch):
    model = model_for(family, backend, monkeypatch, **{"sliding_window": 3} if family == "mistral" else {})
    rope_patch.apply(strict=True)
    draw, saved = random.Random(f"{family} {backend}"), 0
    for _ in range(4):
        batch = random_batch(family, draw)
        found, run = tokens_run(lambda: together(model, batch))  # noqa: B023
        assert_same(found, together(model, batch))
        saved += int(batch["attention_mask"].sum()) - run
    assert saved > 0


@pytest.mark.parametrize("backend", ["sdpa", "varlen"])
def test_the_work_is_that_of_the_distinct_tokens(backend, monkeypatch):
    model, batch = model_for("qwen3", backend, monkeypatch), group()
    rope_patch.apply(strict=True)

    def projections():
        with FlopCounterMode(display=False) as counter:
            model.model(**batch)
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    flops, run = tokens_run(projections)
    assert run == 6 + 3 + 5 + 1 and flops / projections() == run / batch["input_ids"].numel()
    assert backend == "sdpa" or model.varlen_calls[0][-1] == run


@pytest.mark.parametrize("family", families("qwen2_5_vl", "qwen3_vl"))
def test_each_distinct_image_and_video_passes_the_tower_once(family):
    rows = [Sample(family).text(length).image(2, 2).video(2, 1, 2).text(2) for length in (1, 1, 3, 2)]
    model, batch = model_for(family), collate(rows)
    batch["pixel_values"][-1] += 1
    rope_patch.apply(strict=True)
    expected = together(model, batch)
    with inputs_of(model.model.visual.patch_embed.proj) as patches:
        assert_same(tokens_run(lambda: together(model, batch))[0], expected)
    assert [shape[0] for shape in patches] == [2 * 16, 16]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", families("qwen3", "qwen3_5"))
def test_checkpointed_layers_keep_their_own_batch(family, reentrant, monkeypatch):
    model, batches = model_for(family, "varlen", monkeypatch).train(), [group(), group(4, (2, 2), left=0)]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    rope_patch.apply(strict=True)

    def logits():
        return torch.cat([model(**batch, use_cache=False).logits[batch["attention_mask"].bool()] for batch in batches])

    # The backward pass comes after the block.
    assert_same(scores(model, tokens_run(logits)[0]), scores(model, logits()))


def test_hidden_states_and_the_balancing_loss_of_every_row():
    model, batch = model_for("qwen3_moe", num_experts=4), group()
    real, options = batch["attention_mask"].bool(), {"output_hidden_states": True, "output_router_logits": True}
    rope_patch.apply(strict=True)
    (found, run), expected = tokens_run(lambda: model(**batch, **options)), model(**batch, **options)
    assert run == 15
    torch.testing.assert_close(found.aux_loss, expected.aux_loss)
    for ours, unpatched_result in zip(found.hidden_states, expected.hidden_states, strict=True):
        torch.testing.assert_close(ours[real], unpatched_result[real], atol=1e-4, rtol=1e-4)
        assert not ours[~real].any()


@pytest.mark.parametrize("backend", ["sdpa", "eager", "varlen"])
@pytest.mark.parametrize("why", ["unmasked labels", "first token after left padding", "skip"])
def test_where_the_padding_is_needed_it_is_unchanged_and_the_prompt_is_still_shared(why, backend, monkeypatch):
    model, batch = model_for("qwen3", backend, monkeypatch), group()
    batch["labels"] = batch["input_ids"].masked_fill((batch["attention_mask"] == 0) & (why != "unmasked labels"), -100)
    expected = model(**batch)
    rope_patch.apply(strict=True, skip=["dropped_padding"] * (why == "skip"))
    found, run = tokens_run(lambda: model(**batch))
    torch.testing.assert_close((found.loss, found.logits), (expected.loss, expected.logits), atol=1e-4, rtol=1e-4)
    assert run == batch["input_ids"].numel() - 2 * 6
    assert why == "skip" or "the loss may read" in said_of("dropped_padding")


def test_sharing_can_be_skipped_alone():
    model, batch = model_for("qwen3"), group()
    rope_patch.apply(strict=True, skip=["shared_prefixes"])
    found, run = tokens_run(lambda: together(model, batch))
    assert_same(found, together(model, batch))
    assert run == batch["attention_mask"].sum()


def with_a_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))


def with_neftune(model):
    trainer = transformers.Trainer(model, transformers.TrainingArguments(**QUIET, neftune_noise_alpha=5))
    if hasattr(trainer, "_activate_neftune"):
        trainer._activate_neftune(model)
    else:
        transformers.trainer.activate_neftune(model, 5)


def with_another_attention(model):
    model.model.layers[0].self_attn.forward = lambda hidden_states, **_: (hidden_states.cumsum(1), None)


@pytest.mark.parametrize(
    ("change", "batch", "reason"),
    [
        (with_a_hook, group(), "model.layers.0.mlp has the hook tests.forward.test_token_savings"),
        (with_neftune, group(), "Leave out neftune_noise_alpha"),
        (with_another_attention, group(), "model.layers.0.self_attn runs tests.forward"),
        (None, {**group(), "output_attentions": True}, "output_attentions"),
        (None, {"input_ids": torch.arange(40, device=DEVICE).view(2, 20)}, "no batch so far had enough to save"),
    ],
)
def test_the_unoptimised_path_is_kept_and_the_report_says_why(change, batch, reason):
    model = model_for("qwen3", "eager")
    if change:
        change(model)
    rope_patch.apply(strict=True)
    found, run = tokens_run(lambda: model(**batch).logits)
    assert torch.equal(found, model(**batch).logits) and run == batch["input_ids"].numel()
    assert reason in said_of("shared_prefixes")


def test_an_architecture_that_is_unpacked_saves_nothing_and_the_report_says_so():
    model, batch = build("gpt2").to(DEVICE), group()
    rope_patch.apply(strict=True)
    found, run = tokens_run(lambda: model(**batch).logits)
    assert torch.equal(found, model(**batch).logits) and not run
    assert "off, because the layers of GPT2Model" in said_of("shared_prefixes")


def test_frequencies_that_follow_the_length_keep_the_padding():
    dynamic = {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}
    model, batch = (
        model_for("qwen3", **dynamic),
        {key: torch.nn.functional.pad(value, (0, 9)) for key, value in group().items()},
    )
    rope_patch.apply(strict=True)
    assert_same(tokens_run(lambda: together(model, batch))[0], together(model, batch))


@pytest.mark.filterwarnings("ignore:Position ids")
@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens(method):
    model, batch = (
        peft.get_peft_model(model_for("qwen3"), method(task_type="CAUSAL_LM", num_virtual_tokens=3)),
        group(left=0),
    )
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    rope_patch.apply(strict=True)
    assert_same(scores(model, tokens_run(lambda: model(**batch).loss)[0]), scores(model, model(**batch).loss))


def test_outside_the_block_the_padding_is_unchanged_and_generation_inside_it_is_too():
    model, batch = model_for("qwen3"), group(completions=(2, 2))
    expected, tokens = model(**batch).logits, model.generate(**batch, max_new_tokens=3, do_sample=False)
    with pytest.raises(rope_patch.RopePatchError, match=r"Call rope_patch.apply\(\) first"):
        rope_patch.each_token_once()
    rope_patch.apply(strict=True)
    assert torch.equal(tokens_run(lambda: model.generate(**batch, max_new_tokens=3, do_sample=False))[0], tokens)
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", families("qwen3", "mistral", "qwen3_vl", "qwen3_5"))
def test_on_the_real_kernels_in_bf16(family):
    from tests.forward.test_gpu import CALM, assert_as_close

    model = model_for(family, **CALM, **{"sliding_window": 100} if family == "mistral" else {})
    batch = group(300, (150, 1, 67, 200))
    if family == "qwen3_vl":
        batch = collate(
            [Sample(family).text(9).image(12, 12).text(30).text(length) for length in (150, 1, 67)], "right"
        )
    # The unpatched layers, with the plugin only for the images' positions.
    rope_patch.apply(strict=True, skip=["rope", "qk_norm_rope", "vision_rope", "varlen_vision"])
    truth, unpatched = (together(model.to(dtype), batch) for dtype in (torch.float32, torch.bfloat16))
    rope_patch.apply(skip=[])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found, run = tokens_run(lambda: together(model, batch))
    assert run < batch["attention_mask"].sum() and "torch_attn::_varlen_attn" in {
        event.name for event in profile.events()
    }
    assert_as_close(found, unpatched, truth)
