"""A tiny model of every causal architecture in the installed transformers."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rope_patch.testing._shrink import shrunk

ARCHITECTURES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_WEIGHTS = 30_000_000

# What the one rule cannot know: settings that have no default, or layers that the default config leaves out.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "diffllama": {"num_key_value_heads": 2},
    # Top-k breaks ties by the row's width, so these must have none.
    "doge": {"keep_window_size": 32},
    "glm_moe_dsa": {"index_n_heads": 32},
    "qwen4_exp_text": {
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"tie_word_embeddings": False, "attention_hidden_size": 64},
    "zamba2": {"attention_hidden_size": 64, "hybrid_layer_ids": [1]},
}


def build(name, **changes):
    """Raises if the model cannot be built, or if unpatched code cannot run it."""
    config = shrunk(transformers.AutoConfig.for_model(name), **SETTINGS.get(name, {}), **changes)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_WEIGHTS:
        raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    with torch.no_grad():
        # Weights that start at 0 or 1 would hide a path, or a weight applied to the wrong channel.
        for weight in model.parameters():
            if weight.is_floating_point() and weight.numel() and bool((weight == weight.flatten()[0]).all()):
                weight.add_(0.2 * torch.randn_like(weight))
        assert model(input_ids=torch.arange(5, 16)[None], use_cache=False).logits.isfinite().all()
    return model
