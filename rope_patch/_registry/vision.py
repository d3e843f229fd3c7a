"""The families with a vision tower and M-RoPE."""

from dataclasses import replace

from rope_patch._registry.media import MediaSpec
from rope_patch._registry.text import LLAMA

_QWEN2_5_VL = replace(
    LLAMA.sibling("qwen2_5_vl", "Qwen2_5_VL"),
    text_model="{}TextModel",
    multimodal_model="{}Model",
    vision_tower="Qwen2_5_VisionTransformerPretrainedModel",
    media=MediaSpec(("Qwen2_5_VLProcessor", "qwen2_5_vl"), "seconds"),
)
_QWEN3_VL = replace(
    LLAMA.sibling("qwen3_vl", "Qwen3VL"),
    attention="{}TextAttention",
    rotary="{}TextRotaryEmbedding",
    text_model="{}TextModel",
    qk_norm=True,
    multimodal_model="{}Model",
    media=MediaSpec(("Qwen3VLProcessor", "qwen3_vl"), "timestamps"),
)
_QWEN3_5 = replace(_QWEN3_VL.sibling("qwen3_5", "Qwen3_5"), attention="{}Attention", linear_attention="{}GatedDeltaNet")

VISION_FAMILIES = (
    replace(
        _QWEN2_5_VL.sibling("qwen2_vl", "Qwen2VL"),
        vision_tower="Qwen2VisionTransformerPretrainedModel",
        vision_attention="VisionAttention",
        media=MediaSpec(("Qwen2VLProcessor", "qwen2_vl"), "frames"),
    ),
    _QWEN2_5_VL,
    _QWEN3_VL,
    _QWEN3_VL.sibling("qwen3_vl_moe", "Qwen3VLMoe"),
    _QWEN3_5,
    _QWEN3_5.sibling("qwen3_5_moe", "Qwen3_5Moe"),
)
