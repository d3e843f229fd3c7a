"""A model call's arguments, by name. Nothing here looks at a tensor's values."""

from collections.abc import Mapping
from typing import Any

from rope_patch._batch.media import ALL_MODALITIES, Modality

Arguments = Mapping[str, Any]

TYPES = "mm_token_type_ids"
IGNORED_LABEL = -100
ENCODED = "mm_encoder_outputs"
MEDIA_KEYS = (*(key for modality in ALL_MODALITIES for key in modality.keys), ENCODED)


def tokens_of(arguments: Arguments) -> Any:
    """The ids if there are any, else the embeddings, else None. The first two axes are ``[batch, seq]``."""
    ids = arguments.get("input_ids")
    return arguments.get("inputs_embeds") if ids is None else ids


def has_plain_mask(arguments: Arguments) -> bool:
    """Whether the attention mask is absent or 2-D, so that it only marks padding."""
    mask = arguments.get("attention_mask")
    return mask is None or getattr(mask, "ndim", None) == 2


def has_mrope_ids(arguments: Arguments) -> bool:
    """Whether the caller passed position ids with time, height and width axes."""
    positions = arguments.get("position_ids")
    return positions is not None and positions.ndim == 3


def encoded(arguments: Arguments, modality: Modality) -> Any:
    """The tower's output for this modality, where the caller has run the tower already."""
    return (arguments.get(ENCODED) or {}).get(modality.name)


def has_features(arguments: Arguments, *modalities: Modality) -> bool:
    return any(
        arguments.get(modality.pixels) is not None or encoded(arguments, modality) is not None
        for modality in modalities or ALL_MODALITIES
    )


def has_grids(arguments: Arguments) -> bool:
    return any(arguments.get(modality.grids) is not None for modality in ALL_MODALITIES)


def has_media(arguments: Arguments) -> bool:
    return has_features(arguments) or has_grids(arguments)


def drop_empty(arguments: dict[str, Any]) -> list[Modality]:
    """Remove empty pixel and grid tensors, on which the tower fails. Return the modalities that had empty pixels."""
    dropped = []
    for modality in ALL_MODALITIES:
        present = [key for key in (modality.pixels, modality.grids) if arguments.get(key) is not None]
        if present and not any(len(arguments[key]) for key in present):
            dropped += [modality] if modality.pixels in present else []
            for key in present:
                del arguments[key]
    return dropped
