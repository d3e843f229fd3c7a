"""Says, for each vision model, which pixels belong to which row, and which tokens attend in both directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from rope_patch._batch import items, placeholders
from rope_patch._batch.arguments import TYPES, Arguments
from rope_patch._batch.host import Array
from rope_patch._batch.media import MediaSpec
from rope_patch._models import all_families, backbones
from rope_patch._patching.ledger import is_ours, layers


@dataclass(frozen=True)
class MediaAdapter:
    """The defaults describe LLaVA: the features of each image or tile replace the next placeholders, in order."""

    # Whether the pixels are ``[rows, tiles, ...]``, padded with tiles of zeros.
    padded_rows: bool = False
    # Whether tokens attend both ways within each image, or within the whole prompt. Token types mark those spans.
    bidirectional: Literal["images", "prefix"] | None = None
    token_types: str = "token_type_ids"
    # The token whose embedding a placeholder has if it gets no feature.
    embedded_as: Literal["itself", "padding", "token 0"] = "itself"
    # How the model computes M-RoPE positions, if it does.
    mrope: MediaSpec | None = None

    def items(self, arguments: Arguments) -> list[items.Item] | None:
        return items.split(arguments, self.padded_rows)

    def by_row(self, arguments: Arguments, counts: Array | None, images: Sequence[int] | None = None) -> Any:
        """Each row's items, given its number of placeholders or of images. None if that would take a guess."""
        return items.by_row(arguments, self.padded_rows, counts, images)


# The model sweep has tested each of these, which are named by their folders in transformers.
_LIKE_LLAVA = """
    aria aya_vision cohere2_vision deepseek_vl deepseek_vl_hybrid exaone4_5 got_ocr2 hyperclovax_vision_v2 internvl
    janus lfm2_vl lfm3_vl lighton_ocr llava llava_next llava_next_video llava_onevision llava_onevision1_5 minimax_m3_vl
    mistral3 mistral_large4 ovis2 qianfan_ocr video_llama_3 video_llava vipllava
"""
_GEMMA4 = MediaAdapter(bidirectional="images", token_types=TYPES, embedded_as="padding")
ADAPTERS = {
    **dict.fromkeys(_LIKE_LLAVA.split(), MediaAdapter()),
    **dict.fromkeys(("idefics2", "idefics3", "smolvlm"), MediaAdapter(padded_rows=True)),
    **dict.fromkeys(("kimi_k25", "muse_glimmer"), MediaAdapter(embedded_as="token 0")),
    "gemma3": MediaAdapter(bidirectional="images"),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "paligemma": MediaAdapter(bidirectional="prefix"),
}


def find(model: torch.nn.Module) -> tuple[Any, MediaAdapter | None]:
    """The part of a model that joins its tower to its text model, with its adapter. Both are None if there is none."""
    found = ((part, adapter_of(part)) for part in backbones.around_the_layers(model) if backbones.is_model(part))
    return next((pair for pair in found if pair[1] is not None), (None, None))


def adapter_of(part: Any) -> MediaAdapter | None:
    if not hasattr(type(part), "get_image_features") or text_model_of(part) is None:
        return None
    module = backbones.own_class(part).__module__
    if family := next((family for family in all_families() if family.media and family.module == module), None):
        return MediaAdapter(mrope=family.media)
    is_upstream = module.startswith("transformers.models.") and image_token(part) is not None
    return ADAPTERS.get(module.rpartition(".modeling_")[2]) if is_upstream else None


def text_model_of(joining: Any) -> Any:
    return next(filter(backbones.is_backbone, joining.children()), None)


def image_token(model: Any) -> Any:
    return placeholders.tokens_in(model.config).get("image")


def is_patched(model_class: Any) -> bool:
    """Whether the class that joins tower and text model has the plugin's forward wrapper."""
    return any(is_ours(layer) and layer._rope_patch_site.live for layer in layers(model_class.forward))
