"""Tiny models of any architecture, built straight from a config."""

import copy

import torch
import transformers

from rope_patch.testing._processors import PAD
from tests.support.stack import DEVICE

SIZES = {
    "vocab_size": 266, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": PAD, "bos_token_id": None, "eos_token_id": 258,
}  # fmt: skip
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
LONGROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16,
    "short_factor": [1.0] * 4, "long_factor": [4.0] * 4,
}  # fmt: skip
OPT = {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.2}


def small_model(name, auto_class=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **{**SIZES, **copy.deepcopy(options)})
    return auto_class.from_config(config).to(DEVICE).eval()
