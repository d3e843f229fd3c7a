"""The built-in families: text models, and models with a vision tower and M-RoPE."""

from dataclasses import replace

from rope_patch._batch.media import QWEN2_5_AUDIO, QWEN3_AUDIO, MediaSpec
from rope_patch._models.family import Family, modeling

_LLAMA = Family("llama", "Llama", modeling("llama"))
_QWEN3 = replace(_LLAMA.sibling("qwen3", "Qwen3"), qk_norm=True)

TEXT_FAMILIES = (
    _LLAMA,
    _LLAMA.sibling("mistral", "Mistral"),
    _LLAMA.sibling("qwen2", "Qwen2"),
    _QWEN3,
    _QWEN3.sibling("qwen3_moe", "Qwen3Moe"),
    replace(_LLAMA.sibling("deepseek_v3", "DeepseekV3"), latent_attention=True),
)

_QWEN2_5_VL = replace(
    _LLAMA.sibling("qwen2_5_vl", "Qwen2_5_VL"),
    text_model="{}TextModel",
    multimodal_model="{}Model",
    vision_tower="Qwen2_5_VisionTransformerPretrainedModel",
    vision_attention="{}VisionAttention",
    media=MediaSpec(("Qwen2_5_VLProcessor", "qwen2_5_vl"), "seconds"),
)
_QWEN3_VL = replace(
    _LLAMA.sibling("qwen3_vl", "Qwen3VL"),
    attention="{}TextAttention",
    rotary="{}TextRotaryEmbedding",
    text_model="{}TextModel",
    qk_norm=True,
    multimodal_model="{}Model",
    vision_attention="{}VisionAttention",
    media=MediaSpec(("Qwen3VLProcessor", "qwen3_vl"), "timestamps"),
)
_QWEN3_5 = replace(_QWEN3_VL.sibling("qwen3_5", "Qwen3_5"), attention="{}Attention", linear_attention="{}GatedDeltaNet")

_SWEPT = replace(_QWEN3_VL, source="sweep", qk_norm=False)
# Its sparse indexer picks keys across the whole row.
_QWEN4 = replace(
    _SWEPT.sibling("qwen4", "Qwen4"), qk_norm=True, linear_attention="{}TextGatedDeltaNet", packs_by_masks=False
)
_GLM4V_MEDIA = MediaSpec(
    ("Glm4vProcessor", "glm4v"),
    "timestamps",
    token_keys=("image_token_id", "video_token_id", "image_start_token_id", "image_end_token_id"),
    video_marker_keys=("video_start_token_id", "video_end_token_id"),
)
_GLM4V = replace(_SWEPT.sibling("glm4v", "Glm4v"), media=_GLM4V_MEDIA)
_GLM46V = replace(_GLM4V, media=replace(_GLM4V_MEDIA, processor=("Glm46VProcessor", "glm46v")))
_THINKER = replace(
    _SWEPT,
    text_model="{}ThinkerTextModel",
    multimodal_model="{}ThinkerModel",
    generation_model="{}ThinkerForConditionalGeneration",
    vision_tower="{}VisionEncoder",
)


def _wrapping(family: Family, name: str, prefix: str) -> Family:
    """A model that reuses `family`'s tower and text model, which are patched under that family's name."""
    own = replace(family.sibling(name, prefix), source="sweep", packs_by_masks=False, qk_norm=False)
    return replace(own, attention=None, rotary=None, vision_attention=None)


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
    _QWEN4,
    _QWEN4.sibling("qwen4_moe", "Qwen4Moe"),
    _QWEN4.sibling("qwen4_exp", "Qwen4Exp"),
    _GLM4V,
    _GLM4V.sibling("glm4v_moe", "Glm4vMoe"),
    _wrapping(_GLM46V, "glm46v", "Glm46V"),
    _GLM46V.sibling("glm_ocr", "GlmOcr"),
    replace(
        _THINKER.sibling("qwen2_5_omni", "Qwen2_5Omni"),
        attention="{}Attention",
        rotary="{}RotaryEmbedding",
        media=MediaSpec(("Qwen2_5OmniProcessor", "qwen2_5_omni"), "seconds", audio=QWEN2_5_AUDIO),
    ),
    replace(
        _THINKER.sibling("qwen3_omni_moe", "Qwen3OmniMoe"),
        attention="{}ThinkerTextAttention",
        rotary="{}ThinkerTextRotaryEmbedding",
        qk_norm=True,
        media=MediaSpec(("Qwen3OmniMoeProcessor", "qwen3_omni_moe"), "seconds", audio=QWEN3_AUDIO),
    ),
    _wrapping(_QWEN3_VL, "cosmos3_omni", "Cosmos3Omni"),
    replace(
        _SWEPT.sibling("cosmos3_edge", "Cosmos3Edge"),
        media=MediaSpec(
            ("Cosmos3EdgeProcessor", "cosmos3_edge"),
            "timestamps",
            patch_keys=("num_channels", "patch_size", "patch_size"),
        ),
    ),
    replace(
        _SWEPT.sibling("cohere_compass", "CohereCompass"),
        attention="{}Attention",
        rotary="{}RotaryEmbedding",
        media=MediaSpec(("CohereCompassProcessor", "cohere_compass"), "timestamps"),
    ),
)
