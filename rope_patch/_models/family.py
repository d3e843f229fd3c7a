"""Describes a model family: the names of its classes, and the features that decide which patches it gets."""

from dataclasses import dataclass, replace
from typing import Literal

from rope_patch._batch.media import MediaSpec


@dataclass(frozen=True)
class Family:
    """One architecture. Class names are patterns in which ``{}`` stands for ``prefix``, as in ``{}Attention``."""

    name: str
    prefix: str
    module: str
    # "sweep": tested by the model sweep, and given each patch whose check it passes on the installed release.
    # "user": added with `register_family`.
    source: Literal["built in", "sweep", "user"] = "built in"
    attention: str | None = "{}Attention"
    rotary: str | None = "{}RotaryEmbedding"
    text_model: str = "{}Model"
    # Whether attention masks and linear-attention resets are enough to keep packed samples apart.
    packs_by_masks: bool = True
    # Whether each head of q and k has an RMSNorm.
    qk_norm: bool = False
    latent_attention: bool = False
    linear_attention: str | None = None
    # Vision families only. `multimodal_model` joins the tower to the text model and owns get_rope_index.
    multimodal_model: str | None = None
    generation_model: str = "{}ForConditionalGeneration"
    vision_tower: str = "{}VisionModel"
    vision_attention: str | None = None
    media: MediaSpec | None = None

    def class_name(self, pattern: str | None) -> str:
        assert pattern is not None
        return pattern.format(self.prefix)

    def class_names(self) -> list[str]:
        """The classes whose `forward` a patch may wrap."""
        patterns = [self.attention, self.rotary, self.text_model, self.linear_attention]
        if self.multimodal_model:
            patterns += [self.multimodal_model, self.generation_model, self.vision_tower, self.vision_attention]
        return [self.class_name(pattern) for pattern in patterns if pattern]

    def sibling(self, name: str, prefix: str, module: str | None = None) -> "Family":
        """Return a family with the same structure under other names."""
        return replace(self, name=name, prefix=prefix, module=module or modeling(name))


def modeling(name: str) -> str:
    return f"transformers.models.{name}.modeling_{name}"
