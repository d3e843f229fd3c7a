"""The text families that are patched as soon as they are imported."""

from dataclasses import replace

from rope_patch._models.family import Family, modeling

LLAMA = Family("llama", "Llama", modeling("llama"))
_QWEN3 = replace(LLAMA.sibling("qwen3", "Qwen3"), qk_norm=True)

TEXT_FAMILIES = (
    LLAMA,
    LLAMA.sibling("mistral", "Mistral"),
    LLAMA.sibling("qwen2", "Qwen2"),
    _QWEN3,
    _QWEN3.sibling("qwen3_moe", "Qwen3Moe"),
    replace(LLAMA.sibling("deepseek_v3", "DeepseekV3"), latent_attention=True),
)
