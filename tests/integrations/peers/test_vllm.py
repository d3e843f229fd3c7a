"""The overrides that carry a scaling to vLLM, applied by vLLM's own functions."""

import pytest
import transformers

import rope_patch
from rope_patch._integrations.trl import vllm
from rope_patch._integrations.trl.models import unsaved_yarn
from rope_patch.testing import tiny_model
from tests.models.models import build

model_config = pytest.importorskip("vllm.config.model")


def as_vllm_loads(folder, overrides):
    """The steps of `ModelConfig.__post_init__`, the rest of which needs a GPU."""
    nested = {key: value for key, value in overrides.items() if isinstance(value, dict)}
    flat = {key: value for key, value in overrides.items() if key not in nested}
    config = model_config.get_config(str(folder), False, hf_overrides_kw=flat)
    model_config.ModelConfig._apply_dict_overrides(config, nested)
    return model_config.get_hf_text_config(config)


@pytest.mark.parametrize("name", ["qwen3", "olmo3", "gemma3_text", "gemma3", "qwen3_5"])
def test_the_text_config_gets_the_policys_settings(name, tmp_path):
    """Flat settings, settings by layer type, both in a composite config, and a policy that is only its text model."""
    (tiny_model(name) if name == "qwen3_5" else build(name)).save_pretrained(tmp_path)
    policy = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    text = policy.config.get_text_config()
    rope_patch.apply(policy, max_seq_length=4 * text.max_position_embeddings, scaling="yarn")
    overrides = vllm._overrides(policy, unsaved_yarn(policy))
    rope_patch.revert()  # A server runs without the plugin.
    served = as_vllm_loads(tmp_path, overrides)
    assert "yarn" in str(served.rope_parameters) and served.rope_parameters == text.rope_parameters
    assert served.max_position_embeddings == text.max_position_embeddings
