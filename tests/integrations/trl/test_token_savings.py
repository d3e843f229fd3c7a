"""Each token once, through the real trainers: the same losses, logs and weights as without it."""

import datasets
import peft
import pytest
import torch
import transformers
import trl

import rope_patch
from rope_patch._reporting import optimisations
from rope_patch.testing import tiny_image, tiny_model, tiny_processor
from rope_patch.testing._processors import EOS
from tests.forward.vision.training import QUIET, sum_of_ids
from tests.support.models import said_of
from tests.support.stack import STACK, families, let_old_trl_import

SAVING = ["shared_prefixes", "dropped_padding", "grouped_completions"]
STEP = {
    **QUIET,
    "optim": "sgd",
    "learning_rate": 0.05,
    "max_steps": 2,
    "max_grad_norm": 0.0,
    "gradient_accumulation_steps": 2,
}
OLD_TRL = trl.__version__.startswith("0.")


def say(role, text):
    return [{"role": role, "content": text}]


def rows(family, answers, images=True):
    """Two prompts that differ only in their pixels, one of another length, and one with no image."""
    found = []
    for index, (question, size) in enumerate(
        [("what?", 2), ("what?", 2), ("and what is this?", 3), ("hello there", 0)]
    ):
        pictures = [tiny_image(family, 2, size, index)] if size else []
        with_images = {"images": pictures} if images and family.endswith(("_vl", "3_5")) else {}
        found += [{"prompt": say("user", question), **answer, **with_images} for answer in answers(index)]
    return datasets.Dataset.from_list(found)


def online(name):
    def build(folder, family, common, **options):
        settings = {
            **STEP, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 5, "beta": 0.1,
            # Completions of all lengths, down to none.
            "generation_kwargs": {"sequence_bias": [[[EOS], 4.0]], "suppress_tokens": list(range(259, 263))}, **options,
        }  # fmt: skip
        data = rows(family, lambda _: [{}], images=name == "GRPO" or not OLD_TRL)
        config = getattr(trl, f"{name}Config")(folder, **settings)
        return getattr(trl, f"{name}Trainer")(**common, args=config, train_dataset=data, reward_funcs=sum_of_ids)

    return build


def dpo(folder, family, common, **options):
    data = rows(
        family,
        lambda n: [{"chosen": say("assistant", "a cat" * n), "rejected": say("assistant", "a dog")}],
        not OLD_TRL,
    )
    return trl.DPOTrainer(
        **common, args=trl.DPOConfig(folder, **STEP, per_device_train_batch_size=2, **options), train_dataset=data
    )


def kto(folder, family, common, **options):
    def answers(n):
        return [{"completion": say("assistant", "yes" * (n + label)), "label": label} for label in (True, False)]

    config = trl.KTOConfig(folder, **STEP, per_device_train_batch_size=4, **options)
    return trl.KTOTrainer(**common, args=config, train_dataset=rows(family, answers, not OLD_TRL))


def sft(folder, family, common, **options):
    data = rows(family, lambda n: [{"completion": say("assistant", "so" * 5 * n)}])
    return trl.SFTTrainer(
        **common, args=trl.SFTConfig(folder, **STEP, per_device_train_batch_size=4, **options), train_dataset=data
    )


def plain(folder, family, common, side="right", trainer=transformers.Trainer, **options):
    tokenizer = tiny_processor("llama", side)
    data = datasets.Dataset.from_dict(dict(tokenizer(["some words " * length for length in (1, 4, 2, 3)])))
    arguments = transformers.TrainingArguments(folder, **STEP, per_device_train_batch_size=4, **options)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return trainer(common["model"], arguments, collator, data)


TRAINERS = {"grpo": online("GRPO"), "rloo": online("RLOO"), "dpo": dpo, "kto": kto, "sft": sft, "plain": plain}


def train(folder, kind, family, skip, lora=False, config=None, reference_scale=1.0, **options):
    let_old_trl_import()
    rope_patch.revert()
    rope_patch.apply(strict=True, skip=skip)
    # TRL loads the reference model from where the policy came.
    tiny_model(family, **config or {}).save_pretrained(folder)
    loader = (
        transformers.AutoModelForImageTextToText
        if family.endswith(("_vl", "3_5"))
        else transformers.AutoModelForCausalLM
    )
    processor = tiny_processor(family)
    processor = getattr(processor, "tokenizer", processor) if OLD_TRL and kind in ("rloo", "dpo", "kto") else processor
    common = {"model": loader.from_pretrained(folder), "processing_class": processor}
    if lora:
        common["peft_config"] = peft.LoraConfig(target_modules=["q_proj", "down_proj", "qkv"], init_lora_weights=False)
    torch.manual_seed(0)
    build = TRAINERS.get(kind, kind)
    trainer, before = build(str(folder), family, common, **options), optimisations.tokens.copy()
    if (reference := getattr(trainer, "ref_model", None)) is not None:
        reference.get_output_embeddings().weight.data *= reference_scale
    start = {name: weight.detach().clone() for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    trainer.train()
    moved = torch.cat(
        [(trainer.model.get_parameter(name).detach() - weight).flatten().cpu() for name, weight in start.items()]
    )
    logs = [{key: value for key, value in log.items() if "time" not in key} for log in trainer.state.log_history[:-1]]
    return moved, logs, optimisations.share_saved(before)


def assert_the_same_run(folder, kind, family, **options):
    """Returns the share of tokens saved."""
    (expected, logs, none), (found, our_logs, saved) = (
        train(folder, kind, family, skip, **options) for skip in (SAVING, [])
    )
    assert expected.norm() > 0 and (found - expected).norm() < 1e-3 * expected.norm() and not none
    for ours, theirs in zip(our_logs, logs, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4, nan_ok=True)
    return saved


@pytest.mark.stacks
@pytest.mark.parametrize(
    ("kind", "least"), [("grpo", 0.5), ("rloo", 0.5), ("dpo", 0.3), ("kto", 0.1), ("sft", 0.2), ("plain", 0.3)]
)
def test_text(kind, least, tmp_path):
    assert assert_the_same_run(tmp_path, kind, "qwen3") > least


@pytest.mark.parametrize(
    ("kind", "family", "options"),
    [
        pytest.param("grpo", "qwen3_vl", {"num_iterations": 2, "steps_per_generation": 4}, marks=pytest.mark.stacks),
        ("grpo", "qwen3_5", {"lora": True}),
        ("rloo", "qwen2_5_vl", {"lora": True}),
        ("dpo", "qwen3_vl", {"lora": True}),
        ("kto", "qwen2_5_vl", {}),
        ("sft", "qwen3_vl", {"gradient_checkpointing": False}),
    ],
)
def test_images(kind, family, options, tmp_path):
    assert assert_the_same_run(tmp_path, kind, family, **options) > 0.1


@pytest.mark.parametrize(
    ("options", "regrouped"),
    [
        *(
            ({"loss_type": loss}, loss != "bnpo")
            for loss in ("grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")
        ),
        ({"top_entropy_quantile": 0.5}, False),
        ({"mask_truncated_completions": True}, True),
        ({"steps_per_generation": 3, "num_iterations": 2, "max_steps": 3, "beta": 0.0}, True),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_each_loss_of_grpo(options, regrouped, tmp_path):
    assert assert_the_same_run(tmp_path, "grpo", "llama", **{"max_steps": 1, **options})
    assert said_of("grouped_completions").startswith("on, and saved") == regrouped


def test_grouping_saves_more_than_trls_own_micro_batches(tmp_path):
    options = {"beta": 0.0, "pad_to_multiple_of": None}
    scattered, grouped = (
        train(tmp_path, "grpo", "llama", skip, **options)[2] for skip in (["grouped_completions"], [])
    )
    assert grouped > scattered + 0.05


@pytest.mark.parametrize("kind", ["grpo", "dpo"])
def test_the_padding_that_trl_adds_on_hopper_is_dropped_too(kind, tmp_path):
    assert assert_the_same_run(tmp_path, kind, "llama", pad_to_multiple_of=128) > 0.7


@pytest.mark.parametrize("kind", ["grpo", "dpo", "sft"])
@pytest.mark.parametrize("family", families("qwen3_moe"))
def test_a_balancing_loss(kind, family, tmp_path):
    config = {"num_experts": 4, "output_router_logits": kind != "grpo", "router_aux_loss_coef": 0.5}
    # Against an equal reference, DPO's first margins are zero or one rounding off it, and it logs their signs.
    assert assert_the_same_run(tmp_path, kind, family, config=config, reference_scale=0.9)
    assert kind != "grpo" or "aux_loss_enabled=True" in said_of("grouped_completions")


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return super().compute_loss(model, inputs, return_outputs=True)[1].logits.square().mean()


@pytest.mark.stacks
@pytest.mark.parametrize(
    "options",
    [{"side": "left"}, {"trainer": OwnLoss}, {"neftune_noise_alpha": 5.0}],
    ids=["left", "own loss", "neftune"],
)
def test_a_trainer_that_needs_the_padding_gets_it(options, tmp_path):
    assert not assert_the_same_run(tmp_path, "plain", "llama", **options)


@pytest.mark.skipif(STACK != "newest", reason="once is enough")
def test_label_smoothing(tmp_path):
    assert assert_the_same_run(tmp_path, "plain", "llama", label_smoothing_factor=0.1)
