"""Vision models without M-RoPE in the real trainers: every trained token scores as in its sample alone."""

import contextlib
import copy
import importlib.util

import datasets
import pytest
import torch
import transformers
import trl

import rope_patch
from rope_patch._patching.engine import engine
from rope_patch._reporting import optimisations
from tests.forward.vision.training import QUIET, sum_of_ids
from tests.integrations.trl.runs import say
from tests.support import vision_models
from tests.support.models import savings
from tests.support.stack import DEVICE, STACK, has_family
from tests.support.vision_models import IMAGE, noise

pytestmark = pytest.mark.filterwarnings("ignore")
OLD_TRL = trl.__version__.startswith("0.")
STEP = {**QUIET, "optim": "sgd", "learning_rate": 0.05, "max_steps": 1, "max_grad_norm": 0.0}
# Two rows differ only in their pixels. The wide images are cut into tiles by the models that do so.
QUESTIONS = ["A?", "B is a longer one?", "B is a longer one?", "C and D?"]
SIZES = [[], [(16, 32)], [(16, 32)], [(16, 16), (16, 32)]]
QUICK = {("gemma3", "GRPO"), ("idefics3", "GRPO"), ("llava", "DPO"), ("gemma3", "packing"), ("paligemma", "SFT")}


def images_of(kind):
    # PaliGemma's processor takes no text-only row.
    sizes = [[(16, 16)], *SIZES[1:3], [(16, 16)]] if kind == "paligemma" else SIZES
    return [[noise(10 * row + index, *size) for index, size in enumerate(own)] for row, own in enumerate(sizes)]


def cases(*trainers):
    def marks(kind, trainer):
        yield pytest.mark.stacks if (kind, trainer) in QUICK else pytest.mark.sweep
        has_old_masks = not hasattr(importlib.import_module("transformers.masking_utils"), "blockwise_overlay")
        if not has_family(kind) or (kind == "paligemma" and has_old_masks):
            yield pytest.mark.skip(reason=f"{kind} is not covered on this transformers")
        if STACK == "tf-5.17" and kind in ("paligemma", "mistral3") and trainer in ("GRPO", "RLOO"):
            yield pytest.mark.xfail(raises=ValueError, strict=True, reason="the processor refuses unpadded prompts")
        if OLD_TRL and (kind, trainer) == ("gemma4", "GRPO"):
            yield pytest.mark.xfail(raises=AttributeError, strict=True, reason="this TRL drops image_position_ids")
        if (STACK, kind, trainer) == ("tf-5.5", "idefics3", "packing"):
            yield pytest.mark.xfail(raises=rope_patch.RopePatchError, strict=True, reason="the processor loses a row")
        if OLD_TRL and trainer in ("DPO", "KTO", "RLOO"):
            yield pytest.mark.skip(reason="this TRL has no collator for images there")

    pairs = [(kind, trainer) for kind in vision_models.BUILDERS for trainer in trainers]
    return [
        pytest.param(kind, trainer, marks=list(marks(kind, trainer)))
        for kind, trainer in pairs
        if not (kind == "paligemma" and trainer in ("DPO", "KTO"))  # These fail unpatched, and have their own test.
    ]


def prompts(kind, in_messages):
    for question, images in zip(QUESTIONS, images_of(kind), strict=True):
        if in_messages:
            yield {"prompt": say("user", *({"type": "image", "image": image} for image in images), question)}
        else:
            yield {"prompt": say("user", *({"type": "image"} for _ in images), question), "images": images}


def alone(processor, row, images, key="prompt"):
    """One sample's arguments from the unpatched processor."""
    messages = copy.deepcopy(row[key])
    for part in (part for message in messages for part in message["content"]):
        part.pop("image", None)
    text = processor.apply_chat_template(messages, add_generation_prompt=key == "prompt")
    sample = processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
    return {key: value.to(DEVICE) for key, value in sample.items() if key != "labels"}


def log_probs_as_generated(model, prompt, completion):
    """With the prompt in a cache, so that the completion is plain text whatever it holds."""
    output = model(**prompt, use_cache=True)
    logits, cache = [output.logits[0, -1]], output.past_key_values
    for token in completion[:-1]:
        name = "cache" if "cache" in output.keys() else "past_key_values"  # noqa: SIM118
        logits.append(model(input_ids=token.view(1, 1), use_cache=True, **{name: cache}).logits[0, -1])
    return torch.stack(logits).log_softmax(-1).gather(1, completion[:, None])[:, 0]


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


@contextlib.contextmanager
def unpatched():
    with engine.suspended(), torch.no_grad():
        yield


@pytest.mark.parametrize(("kind", "name"), cases("GRPO", "RLOO"))
def test_completions_score_as_they_were_generated(kind, name, tmp_path):
    """With a right-padding processor, uneven images, a text-only row, and a placeholder in every completion."""
    model, processor = vision_models.build(kind)
    clean, rows, seen = copy.deepcopy(model).to(DEVICE).eval(), list(prompts(kind, name == "RLOO")), []
    samples = [alone(processor, row, images) for row, images in zip(rows, images_of(kind), strict=True)]
    rope_patch.apply(strict=True)
    settings = getattr(trl, f"{name}Config")(
        tmp_path, **STEP, per_device_train_batch_size=4, gradient_accumulation_steps=2, num_generations=2, beta=0.1,
        max_completion_length=4, shuffle_dataset=False,
    )  # fmt: skip
    settings.pad_to_multiple_of = None  # On some GPUs, TRL's default is 128.
    model.config._name_or_path = str(tmp_path)
    model.save_pretrained(tmp_path)
    trainer = getattr(trl, f"{name}Trainer")(
        model=model, reward_funcs=sum_of_ids, args=settings, processing_class=processor,
        train_dataset=datasets.Dataset.from_list(rows),
    )  # fmt: skip

    def generate(*args, **kwargs):
        """A stand-in for the sampled tokens, whose first names the dataset's row."""
        ids = type(model).generate(model, *args, **kwargs)
        start, numbers = kwargs["input_ids"].shape[1], torch.arange(len(ids), device=ids.device)
        return torch.cat([ids[:, :start], torch.stack([numbers // 2, 0 * numbers + IMAGE, 20 + numbers], 1)], 1)

    def watch(method):
        def score(model, input_ids, attention_mask, logits_to_keep, *args, **kwargs):
            scores = method(model, input_ids, attention_mask, logits_to_keep, *args, **kwargs)
            seen.extend(zip(input_ids[:, -logits_to_keep:], scores[0].detach(), strict=True))
            return scores

        return score

    model.generate = generate
    trainer._get_per_token_logps_and_entropies = watch(trainer._get_per_token_logps_and_entropies)
    trainer.train()
    assert len(seen) >= 16
    with unpatched():
        for completion, scores in seen:
            expected = log_probs_as_generated(clean, samples[completion[0]], completion)
            torch.testing.assert_close(scores, expected, atol=2e-4, rtol=0)
    assert optimisations.summary()[0].saved > 0.1


@pytest.mark.parametrize(("kind", "name"), cases("DPO", "KTO"))
def test_preferences_with_images_in_messages_train_as_unpatched_with_a_column(kind, name, tmp_path):
    def step(in_messages):
        model, processor = vision_models.build(kind)
        good, bad = say("assistant", "a cat"), say("assistant", "no")
        rows = list(prompts(kind, in_messages))
        if name == "DPO":
            rows = [{**row, "chosen": good, "rejected": bad} for row in rows]
        else:
            rows = [{**row, "completion": good if label else bad, "label": label} for row in rows for label in (1, 0)]
        settings = getattr(trl, f"{name}Config")(tmp_path, **STEP, per_device_train_batch_size=len(rows))
        reference, before = copy.deepcopy(model), weights(model)
        data = datasets.Dataset.from_list(rows)
        getattr(trl, f"{name}Trainer")(
            model, reference, settings, train_dataset=data, processing_class=processor
        ).train()
        return weights(model).cpu() - before

    expected = step(in_messages=False)
    rope_patch.apply(strict=True)
    assert (step(in_messages=True) - expected).norm() < 2e-3 * expected.norm()
    # OneVision shares nothing in a batch that has a row with several images, and this is the only batch.
    saving = optimisations.summary()[0]
    assert "cannot be taken apart" in saving.detail if kind == "llava_onevision" else saving.saved > 0.1


@pytest.mark.parametrize(("kind", "name"), cases("SFT", "packing", "padding_free"))
def test_sft_with_images_in_messages_has_the_gradient_of_the_samples_alone(kind, name, tmp_path):
    model, processor = vision_models.build(kind)
    rows = [{"messages": row["prompt"] + say("assistant", "a cat")} for row in prompts(kind, in_messages=True)]
    reference = copy.deepcopy(model).to(DEVICE).train()
    samples = [alone(processor, *pair, key="messages") for pair in zip(rows, images_of(kind), strict=True)]
    targets = sum(sample["input_ids"].numel() - 1 for sample in samples)
    for sample in samples:
        ids = sample["input_ids"]
        if kind == "paligemma":  # The loss predicts all of the text but its first token, so that text is causal.
            sample["token_type_ids"] = (ids != IMAGE).long() * (torch.arange(ids.shape[1], device=DEVICE) > 0)
        logits = reference(**sample, use_cache=False).logits[0, :-1]
        (torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="sum") / targets).backward()
    gradients = (torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in reference.parameters())
    expected, before = -STEP["learning_rate"] * torch.cat([part.flatten() for part in gradients]).cpu(), weights(model)
    rope_patch.apply(strict=True)
    options = {} if name == "SFT" else {name: True}
    settings = trl.SFTConfig(tmp_path, **STEP, per_device_train_batch_size=4, max_length=1024, **options)
    transformers.set_seed(0)
    trainer = trl.SFTTrainer(
        model, settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=processor
    )
    trainer.train()
    # For most models, older releases also count each row's first token when they average the loss.
    scales = (1, targets / (targets + len(rows))) if OLD_TRL and name == "SFT" else (1,)
    assert min((weights(model).cpu() - before - scale * expected).norm() for scale in scales) < 2e-3 * expected.norm()
    assert len(next(iter(trainer.get_train_dataloader()))["input_ids"]) == (4 if name == "SFT" else 1)


@pytest.mark.skipif(STACK != "newest", reason="older releases of TRL fail on several of these models unpatched")
@pytest.mark.parametrize(
    "kind", ["gemma3", *(pytest.param(kind, marks=pytest.mark.sweep) for kind in ("internvl", "idefics3", "mistral3"))]
)
def test_regrouped_and_merged_micro_batches_train_as_unpatched(kind, tmp_path):
    def step():
        model, processor = vision_models.build(kind, "left")
        rows, before = list(prompts(kind, in_messages=False))[1:3], weights(model)
        settings = trl.GRPOConfig(
            tmp_path, **STEP, per_device_train_batch_size=2, gradient_accumulation_steps=4, num_generations=4,
            max_completion_length=4, generation_kwargs={"suppress_tokens": list(range(IMAGE, 320))},
        )  # fmt: skip
        trl.GRPOTrainer(
            model, sum_of_ids, settings, datasets.Dataset.from_list(rows), processing_class=processor
        ).train()
        return weights(model).cpu() - before

    expected = step()
    rope_patch.apply(strict=True)
    assert (step() - expected).norm() < 2e-3 * expected.norm()
    assert savings()["grouped_completions"] > 0


@pytest.mark.skipif(STACK == "tf-4.57", reason="this PaliGemmaProcessor does not accept the tiny tokenizer")
@pytest.mark.parametrize("name", [pytest.param("SFT", marks=pytest.mark.stacks), "DPO", "KTO"])
def test_paligemma_scores_a_completion_as_its_processors_suffix(name, tmp_path):
    if OLD_TRL and name != "SFT":
        pytest.skip("this TRL has no collator for images there")
    model, processor = vision_models.build("paligemma")
    end, rows, losses, targets = processor.tokenizer.eos_token, [], [], 0
    for seed, (prompt, answer) in enumerate([("<image>A?", "a cat"), ("<image>A longer one?", "no")]):
        written = answer + end * seed  # Only the second row has the end token already.
        answers = {"chosen": written, "rejected": "other"} if name == "DPO" else {"completion": written}
        rows.append(
            {"prompt": prompt, "images": [noise(seed)], **answers, **({"label": True} if name == "KTO" else {})}
        )
        sample = processor(text=prompt, images=noise(seed), suffix=answer, return_tensors="pt")
        count = int((sample["labels"] != -100).sum())
        losses.append(model(**sample).loss.item() * count)
        targets += count
    rope_patch.apply(strict=True)
    settings = getattr(trl, f"{name}Config")(tmp_path, **{**STEP, "logging_steps": 1}, per_device_train_batch_size=2)
    reference = {} if name == "SFT" else {"ref_model": copy.deepcopy(model)}
    trainer = getattr(trl, f"{name}Trainer")(
        model, **reference, args=settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=processor
    )
    with pytest.raises(rope_patch.RopePatchError, match="Filter out the text-only rows"):
        trainer.data_collator([{**rows[0], "prompt": "A?", "images": []}, rows[1]])
    if not hasattr(importlib.import_module("transformers.masking_utils"), "blockwise_overlay"):
        with pytest.raises(rope_patch.RopePatchError, match="Upgrade transformers"):
            trainer.train()
        return
    if name == "DPO":  # The logs below cover only the chosen completions.
        assert trainer.data_collator(rows)["input_ids"].eq(processor.tokenizer.eos_token_id).sum(1).tolist() == [1] * 4
    trainer.train()
    logged = trainer.state.log_history[0]
    total = logged["loss"] * targets if name == "SFT" else -logged["logps/chosen"] * len(rows)
    assert total == pytest.approx(sum(losses), rel=1e-4)
