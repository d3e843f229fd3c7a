"""One row per model family: where its classes are and how it rotates."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from rope_patch._errors import RopePatchError
from rope_patch._registry.media import MediaSpec

__all__ = ["FAMILIES", "Family", "MediaSpec", "family_named", "known_names", "with_vision"]


@dataclass(frozen=True)
class Family:
    """Class names are patterns in which ``{}`` stands for ``prefix``, so a sibling differs in its prefix alone."""

    name: str
    prefix: str
    module: str
    attention: str = "{}Attention"
    rotary: str = "{}RotaryEmbedding"
    text_model: str = "{}Model"
    # The RMSNorm on each head of q and k, which scales by `norm_offset + weight`.
    qk_norm: str | None = None
    norm_offset: float = 0.0
    # Whether a table narrower than the head means "rotate the leading channels".
    partial_rotary: bool = False
    latent_attention: bool = False
    linear_attention: str | None = None
    # Vision families only. `multimodal_model` joins the tower to the text model and owns get_rope_index.
    multimodal_model: str | None = None
    generation_model: str = "{}ForConditionalGeneration"
    vision_tower: str = "{}VisionModel"
    vision_attention: str = "{}VisionAttention"
    media: MediaSpec | None = None

    def class_name(self, pattern: str) -> str:
        return pattern.format(self.prefix)

    def class_names(self) -> list[str]:
        """The classes whose `forward` a patch may wrap."""
        patterns = [self.attention, self.rotary, self.text_model, self.linear_attention]
        if self.multimodal_model:
            patterns += [self.multimodal_model, self.generation_model, self.vision_tower, self.vision_attention]
        return [self.class_name(pattern) for pattern in patterns if pattern]

    def sibling(self, name: str, prefix: str, module: str | None = None) -> "Family":
        return replace(self, name=name, prefix=prefix, module=module or _modeling(name))


def _modeling(name: str) -> str:
    return f"transformers.models.{name}.modeling_{name}"


_LLAMA = Family("llama", "Llama", _modeling("llama"))
_QWEN3 = replace(_LLAMA.sibling("qwen3", "Qwen3"), qk_norm="{}RMSNorm")
_QWEN2_5_VL = replace(
    _LLAMA.sibling("qwen2_5_vl", "Qwen2_5_VL"),
    text_model="{}TextModel",
    multimodal_model="{}Model",
    vision_tower="Qwen2_5_VisionTransformerPretrainedModel",
    media=MediaSpec(("Qwen2_5_VLProcessor", "qwen2_5_vl"), "seconds"),
)
_QWEN3_VL = replace(
    _LLAMA.sibling("qwen3_vl", "Qwen3VL"),
    attention="{}TextAttention",
    rotary="{}TextRotaryEmbedding",
    text_model="{}TextModel",
    qk_norm="{}TextRMSNorm",
    multimodal_model="{}Model",
    media=MediaSpec(("Qwen3VLProcessor", "qwen3_vl"), "timestamps"),
)
_QWEN3_5 = replace(
    _QWEN3_VL.sibling("qwen3_5", "Qwen3_5"),
    attention="{}Attention",
    qk_norm="{}RMSNorm",
    norm_offset=1.0,
    partial_rotary=True,
    linear_attention="{}GatedDeltaNet",
)

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        _LLAMA,
        _LLAMA.sibling("mistral", "Mistral"),
        _LLAMA.sibling("qwen2", "Qwen2"),
        _QWEN3,
        _QWEN3.sibling("qwen3_moe", "Qwen3Moe"),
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
        replace(_LLAMA.sibling("deepseek_v3", "DeepseekV3"), latent_attention=True),
    )
}


def with_vision(families: Iterable[Family]) -> frozenset[str]:
    return frozenset(family.name for family in families if family.media)


def known_names(kind: str, names: Iterable[str], known: Collection[str]) -> frozenset[str]:
    chosen = frozenset([names] if isinstance(names, str) else names)
    if unknown := sorted(map(repr, chosen.difference(known))):
        raise RopePatchError(f"Unknown {kind} {', '.join(unknown)}. Known: {', '.join(sorted(known))}.")
    return chosen


def family_named(name: str) -> Family:
    known_names("family", name, FAMILIES)
    return FAMILIES[name]
