"""Every method of the installed PEFT gets the unpatched gradients, and those on the allowlist save tokens."""

import dataclasses

import peft
import pytest
import torch

import rope_patch
from rope_patch._forward import support
from rope_patch._models.code_origin import _PEFT_METHODS
from tests.forward.samples import model_for
from tests.forward.test_allowlist import labelled, tokens_saved_without_changing_the_gradients

pytestmark = pytest.mark.filterwarnings("ignore")
TASKS = {"task_ids": torch.tensor([0, 1, 0])}
# The settings without which a method cannot be built for a tiny model, and the arguments that it needs.
SETTINGS = {
    "ADALORA": {"total_step": 10},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 8},
    "CPT": {"cpt_token_ids": [1, 2], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 1]},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MULTITASK_PROMPT_TUNING": {"num_tasks": 2},
    "POLY": {"n_tasks": 2, "n_skills": 2},
    "P_TUNING": {"encoder_hidden_size": 8},
    "SHADOW": {"target_modules": None},
    "TRAINABLE_TOKENS": {"token_indices": list(range(99)), "target_modules": ["embed_tokens"]},
    "VBLORA": {"vector_length": 8},
}
ARGUMENTS = {"POLY": TASKS, "MULTITASK_PROMPT_TUNING": TASKS}


def tuned(method, **settings):
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method)]
    fields = {field.name for field in dataclasses.fields(config_class)}
    usual = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "down_proj"], "num_virtual_tokens": 2}
    config = config_class(**{name: value for name, value in usual.items() if name in fields} | settings)
    model = peft.get_peft_model(model_for("llama", use_cache=False), config)
    for weight in model.parameters():
        if weight.requires_grad:  # Most adapters start as the identity.
            weight.data.add_(0.05 * torch.randn_like(weight))
    return model.train()


@pytest.mark.parametrize("method", sorted(kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING))
def test_every_method(method, tmp_path):
    settings = dict(SETTINGS.get(method, {}))
    if method == "ADAMSS":
        pytest.importorskip("sklearn", reason="PEFT cannot build this method without scikit-learn")
    if method == "XLORA":
        for name in "01":
            tuned("LORA").save_pretrained(tmp_path / name)
        settings = {"hidden_size": 64, "adapters": {name: str(tmp_path / name) for name in "01"}, "xlora_dropout_p": 0}
    model = tuned(method, **settings)
    batch = labelled() | {name: value.to(model.device) for name, value in ARGUMENTS.get(method, {}).items()}
    if method == "CPT":
        batch["input_type_mask"] = torch.full_like(batch["input_ids"], 4)
    saved = tokens_saved_without_changing_the_gradients(model, batch)
    assert bool(saved) == (method.lower() in _PEFT_METHODS), rope_patch.status().optimisations
    # A trainer also shows the allowlist PEFT's wrappers around the model.
    assert not saved or support.unknown_code(model) is None


@pytest.mark.parametrize(
    ("settings", "saves"),
    [
        ({"use_dora": True}, True),
        ({"use_rslora": True, "modules_to_save": ["lm_head", "norm"]}, True),
        ({"target_modules": ["embed_tokens", "q_proj"]}, True),
        ({"trainable_token_indices": [1, 2, 3]}, True),
        ({"alora_invocation_tokens": labelled()["input_ids"][0, 3:5].tolist()}, False),
    ],
)
def test_variants_of_lora(settings, saves):
    assert bool(tokens_saved_without_changing_the_gradients(tuned("LORA", **settings), labelled())) == saves


def test_an_adapter_for_each_row():
    model = tuned("LORA").eval()
    batch = labelled() | {"adapter_names": ["default", "__base__", "default"]}
    assert not tokens_saved_without_changing_the_gradients(model, batch)
