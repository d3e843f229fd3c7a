"""The other rows of the trainer table: the same updates and logs as without the savings, on fewer tokens."""

import copy
import importlib
from collections import Counter

import datasets
import pytest
import torch
import transformers

import rope_patch
from rope_patch._integrations.trl.savings import TRAINERS
from rope_patch.testing import tiny_model
from rope_patch.testing._processors import EOS, TRANSFORMERS_5
from tests.forward.vision.training import sum_of_ids
from tests.integrations.trl.test_token_savings import OLD_TRL, STEP, assert_the_same_run, plain, say
from tests.support import vision_models
from tests.support.models import said_of

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")

QUESTIONS = ["what is in this long question?", "why?", "and what is this, then?", "hello there"]
PAIRS = [
    {"prompt": say("user", text), "chosen": say("assistant", "a cat" * (1 + n)), "rejected": say("assistant", "no")}
    for n, text in enumerate(QUESTIONS)
]
CHATS = [{"messages": pair["prompt"] + pair["chosen"]} for pair in PAIRS]
PROMPTS = [{"prompt": pair["prompt"]} for pair in PAIRS]
# The teacher's MLP has a width of its own, by which its tokens are counted.
TEACHER_WIDTH = 72


def classes(name):
    """The trainer and its config, wherever this release keeps them."""
    if name in ("Reward", "OnlineDPO") and OLD_TRL and TRANSFORMERS_5:
        pytest.skip(f"this TRL's {name}Trainer does not run on transformers 5, even unpatched")
    for path in (path for row in TRAINERS if row.trainer == f"{name}Trainer" for path in row.modules):
        try:
            module = importlib.import_module(path)
        except ModuleNotFoundError:
            continue
        return getattr(module, f"{name}Trainer"), getattr(module, f"{name}Config")
    pytest.skip(f"this TRL has no {name}Trainer")


def builder(name, rows, change=lambda trainer: None, subclass=None, **settings):
    def build(folder, family, common):
        trainer, config = classes(name)
        if name == "Reward":
            scorer = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
            common = {**common, "model": scorer}
        elif name == "OnlineDPO":
            common = {**common, "reward_funcs": sum_of_ids}
        elif name in ("Distillation", "GKD", "GOLD"):
            # Some releases load the teacher's tokenizer from where the teacher came.
            teacher = tiny_model("llama", seed=1, intermediate_size=TEACHER_WIDTH)
            teacher.config.name_or_path = folder
            common["processing_class"].save_pretrained(folder)
            common = {**common, "teacher_model": teacher}
        options = {**STEP, "max_steps": 1, "per_device_train_batch_size": 4, **settings}
        trainer = type("Own", (trainer,), subclass(trainer)) if subclass else trainer
        built = trainer(**common, args=config(folder, **options), train_dataset=datasets.Dataset.from_list(rows * 2))
        change(built)
        return built

    return build


def distilling(name, **options):
    if name == "Distillation":
        is_stable = "experimental" not in classes(name)[0].__module__
        return builder(name, PROMPTS if is_stable else CHATS, max_completion_length=4, **options)
    length = {"max_new_tokens" if name == "GKD" else "max_completion_length": 4}
    return builder(name, CHATS, **{"lmbda": 0.0, **length, **options})


@pytest.fixture
def mlp_tokens(monkeypatch):
    """For each run, how many tokens went into the student's and the teacher's MLPs, decode steps aside."""
    runs, linear = [], torch.nn.functional.linear
    widths = {tiny_model("llama").config.intermediate_size: "student", TEACHER_WIDTH: "teacher"}

    def counting(states, weight, bias=None):
        if weight.shape[1] in widths and runs and states.shape[1] > 1:
            runs[-1][widths[weight.shape[1]]] += states.shape[:-1].numel()
        return linear(states, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", counting)
    monkeypatch.setattr(
        transformers.DefaultFlowCallback, "on_train_begin", lambda *_, **__: runs.append(Counter()), raising=False
    )
    return runs


def saves(optimisation):
    return said_of(optimisation).startswith("on, and saved")


@pytest.mark.stacks
@pytest.mark.parametrize("lora", [False, True])
def test_reward_shares_prompts_and_drops_padding(lora, mlp_tokens, tmp_path):
    assert_the_same_run(tmp_path, builder("Reward", PAIRS, center_rewards_coefficient=0.1), "llama", lora=lora)
    assert saves("shared_prefixes") and saves("dropped_padding")
    assert mlp_tokens[1]["student"] < 0.5 * mlp_tokens[0]["student"]


def test_a_reward_that_is_pooled_from_the_padding_keeps_it(tmp_path):
    def pad_with_another_id(trainer):
        trainer.data_collator.pad_token_id = 7

    assert assert_the_same_run(tmp_path, builder("Reward", PAIRS, pad_with_another_id), "llama")
    assert saves("shared_prefixes") and "may read the output at a padding token" in said_of("dropped_padding")


@pytest.mark.stacks
@pytest.mark.parametrize("name", ["ORPO", "CPO"])
def test_orpo_and_cpo_share_prompts_and_keep_the_padding_that_they_log(name, mlp_tokens, tmp_path):
    assert_the_same_run(tmp_path, builder(name, PAIRS, remove_unused_columns=False), "llama")
    assert saves("shared_prefixes") and "logits/chosen" in said_of("dropped_padding")
    assert mlp_tokens[1]["student"] < 0.8 * mlp_tokens[0]["student"]


@pytest.mark.stacks
def test_online_dpo_shares_prompts_and_keeps_the_padding_that_it_logs(mlp_tokens, tmp_path, capsys):
    ending_early = {"sequence_bias": [[[EOS], 4.0]]}
    build = builder("OnlineDPO", PROMPTS, max_new_tokens=5, generation_kwargs=ending_early, max_steps=2)
    assert assert_the_same_run(tmp_path, build, "llama") > 0.3
    assert saves("shared_prefixes") and "objective/kl" in said_of("dropped_padding")
    # This count includes generation, which is most of it.
    assert mlp_tokens[1]["student"] < 0.9 * mlp_tokens[0]["student"]
    assert "rope_patch: shared_prefixes is on, and saved" in capsys.readouterr().err


@pytest.mark.stacks
@pytest.mark.parametrize("name", ["Distillation", "GKD", "GOLD"])
def test_distillation_drops_the_padding_of_student_and_teacher(name, mlp_tokens, tmp_path):
    # Each row comes twice, so there is a prefix to share as well.
    build = distilling(name, per_device_train_batch_size=8, gradient_accumulation_steps=1)
    assert_the_same_run(tmp_path, build, "llama")
    assert saves("dropped_padding") and saves("shared_prefixes")
    assert all(mlp_tokens[1][model] < 0.7 * mlp_tokens[0][model] for model in ("student", "teacher"))


@pytest.mark.parametrize("name", ["GKD", "GOLD"])
def test_distillation_on_the_students_own_completions(name, tmp_path):
    assert assert_the_same_run(tmp_path, distilling(name, lmbda=1.0), "llama")
    assert saves("dropped_padding")


def test_gold_with_a_teacher_that_has_its_own_tokenizer(mlp_tokens, tmp_path):
    build = distilling("GOLD", use_uld_loss=True, teacher_tokenizer_name_or_path=str(tmp_path))
    assert_the_same_run(tmp_path, build, "llama")
    assert saves("dropped_padding") and mlp_tokens[1]["teacher"] < 0.9 * mlp_tokens[0]["teacher"]


def unmasked_divergence(trainer):
    def loss(student_logits, teacher_logits, **_):
        return trainer.generalized_jsd_loss(student_logits, teacher_logits)

    return {"generalized_jsd_loss": staticmethod(loss)}


def label_the_padding(trainer):
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: (batch := collate(rows)) | {"labels": batch["input_ids"]}


class Centred(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        outputs = self.model(**inputs)
        outputs.logits = outputs.logits - outputs.logits.mean(1, keepdim=True)
        return outputs


def wrap_the_teacher(trainer):
    trainer.teacher_model = Centred(trainer.teacher_model)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"subclass": unmasked_divergence}, "unmasked_divergence"),
        ({"change": label_the_padding}, "has a label"),
        ({"change": wrap_the_teacher}, "in the teacher, the model is a Centred"),
    ],
    ids=["own divergence", "labelled padding", "wrapped teacher"],
)
def test_distillation_that_reads_the_padding_keeps_it(options, reason, tmp_path):
    assert_the_same_run(tmp_path, distilling("GKD", **options), "llama")
    assert said_of("dropped_padding").startswith("off") and reason in said_of("dropped_padding")


class Unlisted(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).logits.square().mean()


def test_a_trainer_outside_the_table_is_told_that_it_saves_nothing(tmp_path):
    assert not assert_the_same_run(tmp_path, plain, "llama", trainer=Unlisted)
    for name in ("shared_prefixes", "dropped_padding"):
        assert said_of(name).startswith("off, because Unlisted") and "position fixes still apply" in said_of(name)


@pytest.mark.parametrize("name", ["GKD", "GOLD"])
def test_a_student_that_samples_an_image_placeholder_is_not_refused(name, tmp_path):
    (trainer_class, config), (model, processor) = classes(name), vision_models.build("llava")
    length = {"max_new_tokens" if name == "GKD" else "max_completion_length": 4}
    rope_patch.apply(strict=True)
    trainer = trainer_class(
        model=model, teacher_model=copy.deepcopy(model), args=config(str(tmp_path), **STEP, **length, lmbda=1.0),
        train_dataset=datasets.Dataset.from_list(CHATS * 4), processing_class=processor.tokenizer,
    )  # fmt: skip
    trainer.generation_config.sequence_bias = [[[vision_models.IMAGE], 99.0]]
    assert trainer.train().global_step == STEP["max_steps"]
