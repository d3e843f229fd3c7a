"""Shrinks almost any transformers config to a tiny one that still has each kind of layer."""

import re
from typing import Any

_LAYERS = 2
# The first pattern that matches a setting's whole name gives its value. Windows and top-k are shorter than a sample.
_SIZES = {
    r"(qk_rope_head_dim|rotary_dim|rope_head_dim)": 8,
    r"qk_nope_head_dim": 8,
    r"qk_head_dim": 16,
    r"mamba_d_ssm": 64,
    r"(mamba_n_heads|mamba_num_heads|n_mamba_heads)": 4,
    r".*(head_dim|d_head|headdim|head_size|kv_channels)(_\w+)?": 16,
    r".*(key_value_heads|kv_heads|kv_n_heads)": 1,
    r".*(heads|n_head)": 2,
    r"(hidden_size|n_embd|d_model|embed_dim|emb_dim|dim|word_embed_proj_dim|lru_width)": 32,
    r"(embedding_size|embedding_dim|input_embedding_size|output_embedding_size|hidden_size_per_layer_input)": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_inner)(_\w+)?": 48,
    r".*(dff|d_ff|dim_ff|feed_forward_size|intermediate_dim)": 48,
    r".*(lora_rank|lowrank|_rank)": 8,
    r"(n_group|num_group|topk_group|n_groups|mamba_n_groups|o_groups|n_shared_experts|num_shared_experts)": 1,
    r"(num_experts_per_tok|num_experts_per_token|moe_topk|moe_top_k|moe_k|top_k_experts|top_k|zero_expert_num)": 2,
    r".*(num_experts|num_local_experts|n_routed_experts)": 4,
    r".*(state_size|d_state)": 8,
    r"(sliding_window|window_size|attention_window_size|attention_chunk_size|local_attention|sliding_window_size)": 4,
    r"(index_topk|indexer_budget|keep_window_size|index_block_size|mamba_chunk_size|chunk_size)": 4,
    r"(first_k_dense_replace|num_dense_layers|moe_layer_start_index)": 1,
    r"(num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers|mtp_num_hidden_layers)": 0,
    r".*vocab_size(_\w+)?": 300,
}
# These get a size even where the default is None.
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
_DEPTHS = (
    "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth", "num_blocks",
)  # fmt: skip


def shrunk(config: Any, **changes: Any) -> Any:
    """A config of the same class with tiny sizes."""
    return type(config)(**{**_settings(config), **changes})


def _settings(config: Any) -> dict[str, Any]:
    own = {name: value for name, value in vars(config).items() if not name.startswith(("_", "ignore_keys"))}
    depth = next((own[name] for name in _DEPTHS if isinstance(own.get(name), int)), None)
    per_layer = {name: value for name, value in own.items() if isinstance(value, list | tuple) and len(value) == depth}
    kept = _one_layer_of_each_kind(per_layer, depth or 0)
    tiny: dict[str, Any] = {}
    for name, value in own.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if hasattr(value, "to_dict"):
            tiny[name] = {**_settings(value), "model_type": value.model_type}
        elif name in _DEPTHS and type(value) is int:
            tiny[name] = len(kept) if per_layer else _LAYERS
        elif name in per_layer:
            tiny[name] = [size if size and type(value[layer]) is int else value[layer] for layer in kept]
        elif size is not None and ((type(value) is int and value > 0) or (value is None and name in _NEEDED)):
            tiny[name] = size
        elif re.fullmatch(r".*token_(id|index)", name) and value is not None:
            tiny[name] = value if type(value) is int and value < 5 else 280 + len(tiny) % 19
        elif name in ("initializer_range", "init_std"):
            tiny[name] = 0.15
        elif name in ("use_qk_norm", "is_decoder"):
            tiny[name] = True
        else:
            tiny[name] = value
    if own.get("qk_rope_head_dim") and own.get("kv_lora_rank"):  # latent attention, whose heads are not grouped
        tiny.update(
            num_key_value_heads=2, **({"head_dim": 8} if own.get("head_dim") == own["qk_rope_head_dim"] else {})
        )
    return tiny


def _one_layer_of_each_kind(per_layer: dict[str, Any], depth: int) -> list[int]:
    kinds = [str([value[layer] for value in per_layer.values()]) for layer in range(depth)]
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)][:4]
    return sorted(firsts + [layer for layer in range(depth) if layer not in firsts][: max(_LAYERS - len(firsts), 0)])
