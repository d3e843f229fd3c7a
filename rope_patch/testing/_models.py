"""Two-layer models of every registered family."""

from typing import Any

import torch
import transformers

from rope_patch._registry import family_named
from rope_patch.testing import _processors as tokens


def tiny_model(family: str, *, seed: int = 0, attention: str = "sdpa", text_only: bool = False, **config: Any) -> Any:
    """A random fp32 model in eval mode, whose logits move clearly when a position is wrong.

    Args:
        family: A built-in family, such as ``"llama"`` or ``"qwen3_vl"``.
        seed: Fixes the weights. The global random state is left alone.
        attention: The `attn_implementation`.
        text_only: For the Qwen3.5 families, build the causal language model without its tower.
        **config: Overrides for the text config. ``rope_parameters`` is accepted on every transformers release.
    """
    has_tower, text = family_named(family).multimodal_model is not None, _text_settings(family, config)
    if text_only or not has_tower:
        loader = transformers.AutoModelForCausalLM
        model_type = f"{family}_text" if has_tower else family
        built = transformers.AutoConfig.for_model(model_type, **text)
    else:
        loader = transformers.AutoModelForImageTextToText
        built = transformers.AutoConfig.for_model(
            family,
            text_config=text,
            vision_config=_vision_settings(family, text["hidden_size"]),
            image_token_id=tokens.IMAGE,
            video_token_id=tokens.VIDEO,
            vision_start_token_id=tokens.VISION_START,
            vision_end_token_id=tokens.VISION_END,
            tie_word_embeddings=False,
        )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = loader.from_config(built, attn_implementation=attention)
        for name, weight in model.named_parameters():
            # Uniform norm weights would hide a weight applied to the wrong channel.
            if name.endswith(("q_norm.weight", "k_norm.weight")):
                weight.add_(0.2 * torch.randn_like(weight))
    model.generation_config.pad_token_id = tokens.PAD
    model.generation_config.eos_token_id = tokens.EOS
    return model.eval()


def _text_settings(family: str, overrides: dict[str, Any]) -> dict[str, Any]:
    # Large weights and a small theta are what make positions matter at this size.
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 100.0}
    text: dict[str, Any] = {
        "initializer_range": 0.15, "vocab_size": tokens.VOCAB_SIZE, "max_position_embeddings": 4096,
        "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
        "pad_token_id": tokens.PAD, "eos_token_id": tokens.EOS, "bos_token_id": None, "tie_word_embeddings": False,
    }  # fmt: skip
    if family.endswith("_moe"):
        text.update(num_experts=2, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32)
    if family in ("qwen2_vl", "qwen2_5_vl"):
        rope.update(mrope_section=[4, 6, 6])
    elif family.startswith("qwen3_vl"):
        rope.update(mrope_section=[6, 5, 5], mrope_interleaved=True)
    elif family.startswith("qwen3_5"):
        rope.update(mrope_section=[3, 3, 2], mrope_interleaved=True, partial_rotary_factor=0.5)
        text.update(layer_types=["linear_attention", "full_attention"])
        text.update(linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=2)
    elif family == "deepseek_v3":
        del text["head_dim"]
        text.update(q_lora_rank=24, kv_lora_rank=16, qk_nope_head_dim=24, qk_rope_head_dim=16, v_head_dim=24)
        text.update(num_attention_heads=3, num_key_value_heads=3, hidden_size=48, first_k_dense_replace=2)
    text.update(overrides)
    rope.update(text.pop("rope_parameters", {}))
    if tokens.TRANSFORMERS_5:
        return {**text, "rope_parameters": rope}
    theta = rope.pop("rope_theta")
    return {**text, "rope_theta": theta, "rope_scaling": None if rope == {"rope_type": "default"} else rope}


def _vision_settings(family: str, text_width: int) -> dict[str, Any]:
    vision: dict[str, Any] = {
        "depth": 2, "num_heads": 2, "initializer_range": 0.15,
        "patch_size": tokens.patch_size(family), "spatial_merge_size": 2, "temporal_patch_size": 2,
    }  # fmt: skip
    if family == "qwen2_vl":
        return {**vision, "embed_dim": 32, "hidden_size": text_width, "mlp_ratio": 2}
    vision.update(hidden_size=32, intermediate_size=48, out_hidden_size=text_width)
    if family == "qwen2_5_vl":
        return {**vision, "fullatt_block_indexes": [1], "window_size": 56, "tokens_per_second": 2}
    if family.startswith("qwen3_vl"):
        vision.update(deepstack_visual_indexes=[0])
    return {**vision, "num_position_embeddings": 64}
