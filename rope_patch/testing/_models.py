"""Two-layer models of every registered family."""

import copy
from typing import Any, NamedTuple

import torch
import transformers

from rope_patch._batch.media import AUDIO_KEYS
from rope_patch._models import family_named
from rope_patch.testing import _processors as tokens


class _Tiny(NamedTuple):
    """One family's additions to the shared tiny settings: for RoPE, the text config and the vision config."""

    rope: dict[str, Any]
    text: dict[str, Any]
    tower: dict[str, Any]


_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
}  # fmt: skip
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = {**_EXPERTS, "num_experts": 2, "shared_expert_intermediate_size": 32}
_LATENT = {
    "q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 24,
    "head_dim": None, "num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 48, "first_k_dense_replace": 2,
}  # fmt: skip
_INDEXER = {
    "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}  # fmt: skip

_QWEN2_5_VL = _Tiny(
    {"mrope_section": [4, 6, 6]}, {}, {"fullatt_block_indexes": [1], "window_size": 56, "tokens_per_second": 2}
)
_QWEN3_VL = _Tiny(
    {"mrope_section": [6, 5, 5], "mrope_interleaved": True},
    {},
    {"num_position_embeddings": 64, "deepstack_visual_indexes": [0]},
)
_QWEN3_5 = _Tiny(
    {"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5},
    _LINEAR,
    {"num_position_embeddings": 64},
)
_QWEN4 = _QWEN3_5._replace(text={**_LINEAR, **_INDEXER, "hc_lowrank": 8})
_GLM4V = _Tiny({"mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}, {}, {"image_size": 64})
_TINY = {
    "qwen3_moe": _Tiny({}, _QWEN_EXPERTS, {}),
    "deepseek_v3": _Tiny({}, _LATENT, {}),
    "qwen2_vl": _QWEN2_5_VL._replace(tower={"embed_dim": 32, "mlp_ratio": 2}),
    "qwen2_5_vl": _QWEN2_5_VL,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL._replace(text=_QWEN_EXPERTS),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5._replace(text={**_LINEAR, **_QWEN_EXPERTS}),
    "qwen4": _QWEN4,
    "qwen4_moe": _QWEN4._replace(text={**_QWEN4.text, **_QWEN_EXPERTS}),
    "qwen4_exp": _QWEN4._replace(text={**_QWEN4.text, **_QWEN_EXPERTS}),
    "glm4v": _GLM4V,
    "glm4v_moe": _GLM4V._replace(text={**_EXPERTS, "n_routed_experts": 2}),
    "glm46v": _GLM4V,
    "glm_ocr": _GLM4V._replace(rope={"mrope_section": [4, 6, 6]}),
    "qwen2_5_omni": _QWEN2_5_VL,
    "qwen3_omni_moe": _QWEN3_VL._replace(text=_QWEN_EXPERTS),
    "cosmos3_omni": _QWEN3_VL,
    "cosmos3_edge": _Tiny({"mrope_section": [6, 5, 5]}, {}, {"num_hidden_layers": 2, "num_attention_heads": 2}),
    "cohere_compass": _QWEN3_VL._replace(
        text={"layer_types": ["sliding_attention", "full_attention"], "logit_scale": 1.0}
    ),
}
_AUDIO_TOWER = {
    "num_mel_bins": tokens.MEL_BINS, "d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2,
    "encoder_ffn_dim": 16, "downsample_hidden_size": 4, "n_window": 50, "initializer_range": 0.15,
}  # fmt: skip


def tiny_model(family: str, *, seed: int = 0, attention: str = "sdpa", text_only: bool = False, **config: Any) -> Any:
    """Build a tiny random fp32 model in eval mode, whose logits change clearly when a position is wrong.

    Args:
        family: A built-in family, such as ``"llama"`` or ``"qwen3_vl"``.
        seed: Fixes the weights. The global random state is left alone.
        attention: The `attn_implementation`.
        text_only: For the Qwen3.5 and Qwen4 families, build the causal language model without its vision tower.
        **config: Overrides for the text config. ``rope_parameters`` is accepted on every transformers release.
    """
    spec, text = family_named(family), _text_settings(family, config)
    has_tower = spec.media is not None
    if text_only or not has_tower:
        build = transformers.AutoModelForCausalLM.from_config
        model_type = f"{family}_text" if has_tower else family
        built = transformers.AutoConfig.for_model(model_type, **text)
    else:
        build = getattr(transformers, spec.class_name(spec.generation_model))._from_config
        built = _multimodal_config(family, text)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = build(built, attn_implementation=attention)
        for name, weight in model.named_parameters():
            # Uniform norm weights would hide a weight applied to the wrong channel.
            if name.endswith(("q_norm.weight", "k_norm.weight")):
                weight.add_(0.2 * torch.randn_like(weight))
    model.generation_config.pad_token_id = tokens.PAD
    model.generation_config.eos_token_id = tokens.EOS
    return model.eval()


def _text_settings(family: str, overrides: dict[str, Any]) -> dict[str, Any]:
    tiny = _TINY.get(family, _Tiny({}, {}, {}))
    text: dict[str, Any] = {
        "initializer_range": 0.15, "vocab_size": tokens.vocab_size(family), "max_position_embeddings": 4096,
        "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
        "pad_token_id": tokens.PAD, "eos_token_id": tokens.EOS, "bos_token_id": None, "tie_word_embeddings": False,
        **copy.deepcopy(tiny.text), **overrides,
    }  # fmt: skip
    if text["head_dim"] is None:
        del text["head_dim"]
    # Large weights and a small theta are what make positions matter at this size.
    rope = {"rope_type": "default", "rope_theta": 100.0, **copy.deepcopy(tiny.rope), **text.pop("rope_parameters", {})}
    if family == "cohere_compass":
        rope = {kind: dict(rope) for kind in text["layer_types"]}
    if tokens.TRANSFORMERS_5:
        return {**text, "rope_parameters": rope}
    text.update({key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope})
    return {**text, "rope_scaling": None if rope == {"rope_type": "default"} else rope}


def _multimodal_config(family: str, text: dict[str, Any]) -> Any:
    spec, width = family_named(family), text["hidden_size"]
    assert spec.media is not None
    sizes = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": width}
    tower = {
        "depth": 2, "num_heads": 2, "initializer_range": 0.15,
        "patch_size": tokens.patch_size(family), "spatial_merge_size": 2, "temporal_patch_size": 2,
        **({"hidden_size": width} if family == "qwen2_vl" else sizes), **copy.deepcopy(_TINY[family].tower),
    }  # fmt: skip
    ids = (tokens.IMAGE, tokens.VIDEO, tokens.VISION_START, tokens.VISION_END, tokens.VIDEO_START, tokens.VIDEO_END)
    settings: dict[str, Any] = dict(zip((*spec.media.token_keys, *spec.media.video_marker_keys), ids, strict=False))
    settings.update(text_config=text, vision_config=tower, tie_word_embeddings=False)
    if family == "cosmos3_edge":
        settings.update(projector_hidden_size=48)
    if spec.media.audio is None:
        return transformers.AutoConfig.for_model(family, **settings)
    settings.update(zip(AUDIO_KEYS, (tokens.AUDIO, tokens.AUDIO_START, tokens.AUDIO_END), strict=True))
    settings.update(audio_config={**_AUDIO_TOWER, "output_dim": width})
    # These rates match the defaults of the two Omni processors.
    settings.update(position_id_per_seconds=13 if spec.media.audio.fractional else 25)
    return getattr(transformers, spec.class_name("{}ThinkerConfig"))(**settings)
