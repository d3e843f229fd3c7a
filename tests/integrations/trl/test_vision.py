"""The real trainers: every log-prob that a loss uses is that of its sample alone."""

import copy
import logging

import peft
import pytest
import torch
import transformers

import rope_patch
from rope_patch._patching.engine import engine
from rope_patch.testing._processors import EOS, IMAGE, VIDEO, VISION_END, VISION_START
from tests.forward.vision.reference import CORE, model_of
from tests.forward.vision.training import QUIET, Data, complete_with, sum_of_ids
from tests.support.stack import families, let_old_trl_import

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.stacks

SEVERAL = [[(2, 3), (1, 2)], [], [(3, 3)], []]
SINGLE = [[], [], [(2, 3)], [(3, 1)]]
FOND_OF_PLACEHOLDERS = {
    "suppress_tokens": None,
    "sequence_bias": [[[token], 6.0] for token in (IMAGE, VIDEO, VISION_START, VISION_END)],
}


@pytest.fixture(autouse=True)
def old_trl():
    let_old_trl_import()


def run_grpo(model, data, folder, peft_config=None, **options):
    """Train without moving the weights. Return the kind of pass, ids and completion's log-probs of each scored row."""
    scored = []

    class Recording(trl.GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, model, input_ids, mask, kept, *args, **kwargs):
            result = super()._get_per_token_logps_and_entropies(model, input_ids, mask, kept, *args, **kwargs)
            kind = "loss" if torch.is_grad_enabled() else "reference" if model is self.ref_model else "old"
            for ids, real, log_probs in zip(input_ids, mask.bool(), result[0].detach(), strict=True):
                scored.append((kind, ids[real].tolist(), log_probs[real[-kept:]].float()))
            return result

    defaults = {
        "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "steps_per_generation": 4,
        "num_generations": 2, "max_completion_length": 6, "max_steps": 2, "learning_rate": 0.0, "beta": 0.1,
        "shuffle_dataset": False, "generation_kwargs": FOND_OF_PLACEHOLDERS,
    }  # fmt: skip
    # TRL loads the reference model from where the policy came.
    model.save_pretrained(folder / "model")
    model.config._name_or_path = str(folder / "model")
    model.config.text_config._name_or_path = str(folder / "model")
    trainer = Recording(
        model=model,
        args=trl.GRPOConfig(str(folder), **{**QUIET, **defaults, **options}),
        processing_class=data.processor,
        train_dataset=data.dataset(),
        reward_funcs=sum_of_ids,
        peft_config=peft_config,
    )
    trainer.train()
    assert all(0 <= log["grad_norm"] < float("inf") for log in trainer.state.log_history[:-1])
    return scored


def worst_error(model, data, scored):
    rope_patch.revert()
    alone = {ids: data.log_probs_alone(model, list(ids)) for ids in {tuple(ids) for _, ids, _ in scored}}
    assert {data.index_of(ids) for ids in alone} == set(range(len(data.shapes)))
    return max(float((alone[tuple(ids)][-len(used) :] - used).abs().max()) for _, ids, used in scored)


@pytest.mark.parametrize("family", families(*CORE))
def test_grpo_with_every_difficulty_at_once(family, tmp_path):
    data = Data(family, SEVERAL, nothing=[])
    rope_patch.apply(strict=True)
    scored = run_grpo(model_of(family), data, tmp_path, num_iterations=2, max_steps=3)
    assert {kind for kind, _, _ in scored} == {"loss", "old", "reference"}
    assert {IMAGE, VIDEO, VISION_START} <= {token for _, ids, used in scored for token in ids[-len(used) :]}
    assert worst_error(model_of(family), data, scored) < 1e-3


@pytest.mark.parametrize("column", ["image", "images"])
def test_grpo_with_none_for_an_image_and_a_whole_batch_without_one(column, tmp_path):
    data, lora = Data("qwen3_vl", SINGLE, column), peft.LoraConfig(target_modules=["q_proj", "qkv"])
    rope_patch.apply(strict=True)
    scored = run_grpo(model_of("qwen3_vl"), data, tmp_path, lora, steps_per_generation=2)
    assert worst_error(model_of("qwen3_vl"), data, scored) < 1e-3


@pytest.mark.parametrize("masked", [False, True])
def test_grpo_when_another_engine_writes_what_looks_just_like_an_image(masked, tmp_path):
    data, model = Data("qwen2_5_vl", [[], [(1, 2)]], nothing=[]), model_of("qwen2_5_vl")
    complete_with(model, lambda _, row: [VISION_START, IMAGE, IMAGE, VISION_END, 7 if row % 2 else EOS])
    rope_patch.apply(strict=True)
    options = {"steps_per_generation": 2, "max_steps": 1, "beta": 0.0, "mask_truncated_completions": masked}
    scored = [row for row in run_grpo(model, data, tmp_path, **options) if len(row[2])]
    assert len(scored) == (2 if masked else 4)
    assert worst_error(model_of("qwen2_5_vl"), data, scored) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_grpo_in_bfloat16(family, tmp_path):
    """The yardstick is how far bf16 alone moves the unpatched log-probs of the same samples."""
    data, exact = Data(family, SEVERAL, nothing=[]), model_of(family)
    rounded = copy.deepcopy(exact)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    rope_patch.apply(strict=True)
    scored = run_grpo(copy.deepcopy(rounded), data, tmp_path, bf16=True, num_iterations=2, max_steps=3)
    error = worst_error(exact, data, scored)
    noise = worst_error(
        exact, data, [(_, ids, data.log_probs_alone(rounded, ids)[-len(used) :]) for _, ids, used in scored]
    )
    print(f"{family}: worst log-prob error {error:.3f}, bf16 noise of unpatched code alone {noise:.3f}")
    assert error < 2 * noise


def sft_trainer(model, data, form, folder, trainer=None, callbacks=None, **options):
    defaults = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 1, "learning_rate": 0}
    args = trl.SFTConfig(str(folder), **{**QUIET, **defaults, **options})
    return (trainer or trl.SFTTrainer)(
        model=model, args=args, processing_class=data.processor, train_dataset=data.dataset(form), callbacks=callbacks
    )


@pytest.mark.parametrize("family", families(*CORE))
@pytest.mark.parametrize(
    ("shapes", "column", "form", "rows"),
    [(SEVERAL, "images", "messages", 2), (SEVERAL, "images", "completion", 4), (SINGLE, "image", "completion", 1)],
)
def test_sft(family, shapes, column, form, rows, tmp_path):
    data, model, batches, states = Data(family, shapes, column), model_of(family), [], []

    class Recording(trl.SFTTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            batches.append(dict(inputs))
            return super().compute_loss(model, inputs, *args, **kwargs)

    model.model.language_model.register_forward_hook(lambda _, __, output: states.append(output[0].detach()))
    rope_patch.apply(strict=True)
    options = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 4 // rows}
    loss = sft_trainer(model, data, form, tmp_path, Recording, **options).train().training_loss
    scored = []
    for batch, hidden in zip(batches, states, strict=True):
        log_probs = model.lm_head(hidden[:, :-1]).detach().log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])
        for row, (ids, real) in enumerate(zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)):
            scored.append(("loss", ids[real].tolist(), log_probs[row, batch["labels"][row, 1:] != -100, 0]))
    assert 0 < loss < float("inf")
    assert worst_error(model_of(family), data, scored) < 1e-3


@pytest.mark.parametrize("form", ["messages", "completion"])
def test_sft_names_the_row_and_the_setting_when_it_cuts_an_image(form, tmp_path):
    rope_patch.apply(strict=True)
    # On Hopper, TRL would pad to a multiple of 128, and refuse any other limit.
    options = {"max_length": 8, "pad_to_multiple_of": None}
    trainer = sft_trainer(model_of("qwen3_vl"), Data("qwen3_vl", [[(3, 3)]] * 2), form, tmp_path, **options)
    with pytest.raises(rope_patch.RopePatchError, match=r"(?i)row 0\D+4 .*9.*max_length"):
        trainer.train()


def test_grpo_names_the_row_and_the_setting_when_it_cuts_an_image(tmp_path):
    if "max_prompt_length" not in trl.GRPOConfig.__dataclass_fields__:
        pytest.skip("this TRL never truncates a prompt")
    rope_patch.apply(strict=True)
    with pytest.raises(rope_patch.RopePatchError, match=r"row 0: 4 of their 8.*max_prompt_length"):
        run_grpo(model_of("qwen3_vl"), Data("qwen3_vl", SEVERAL), tmp_path, max_prompt_length=8, beta=0.0)


def test_the_callback_patches_reports_and_logs(tmp_path, capsys, caplog):
    seen = []

    class Dashboard(transformers.TrainerCallback):
        """Stands where TensorBoard's and W&B's callbacks do: ahead of the user's."""

        def on_log(self, args, state, control, logs, **_):
            seen.append(logs.get("rope_patch/text_only_rows"))

    data, callbacks = Data("qwen3_vl", SINGLE, "image"), [Dashboard(), rope_patch.RopePatchCallback()]
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "max_steps": 2, "max_length": 768}
    with caplog.at_level(logging.WARNING, "rope_patch"):
        trainer = sft_trainer(model_of("qwen3_vl"), data, "messages", tmp_path, callbacks=callbacks, **options)
        trainer.train()
    assert engine.settings.max_seq_length == 768
    assert capsys.readouterr().out.count("rope_patch, back end") == 1
    assert seen == [1, 2, None]
    assert trainer.state.log_history[1]["rope_patch/text_only_rows"] == 2
    assert caplog.text.count("None for their images") == 1


def test_the_callback_keeps_earlier_settings_and_adds_up_grpo_s_lengths(tmp_path):
    args = trl.GRPOConfig(str(tmp_path), max_completion_length=300, **QUIET)
    rope_patch.apply(skip=["trl_vision"], max_seq_length=100)
    rope_patch.RopePatchCallback().on_init_end(args, None, None)
    assert engine.settings.skip == {"trl_vision"}
    assert engine.settings.max_seq_length == 300 + (getattr(args, "max_prompt_length", None) or 0)
    rope_patch.apply(max_seq_length=5000)
    rope_patch.RopePatchCallback().on_init_end(args, None, None)
    assert engine.settings.max_seq_length == 5000


def test_an_altered_trainer_is_left_alone(monkeypatch):
    monkeypatch.setattr(trl.GRPOTrainer, "_get_per_token_logps_and_entropies", lambda self, batch: None)
    with pytest.raises(rope_patch.RopePatchError, match=r"'trl_vision' is not active.*no longer takes input_ids"):
        rope_patch.apply(strict=True, skip=["logprob_gap"])
