"""Finds the placeholder tokens of any multimodal model, and whether a call has the data to fill them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from rope_patch._batch.arguments import ENCODED, Arguments

# For each modality, the words in the names of its arguments. The first match counts.
_WORDS = {
    "video": ("video",),
    "audio": ("audio", "input_features", "input_values", "feature_attention"),
    "image": ("image", "pixel"),
}
# Arguments that describe media or text, and hold no media themselves.
_DESCRIPTIONS = re.compile(r"mask|grid|size|shape|length|(type|position)_ids|num_|labels")


def tokens_in(config: Any) -> dict[str, int]:
    """The placeholder's id for each modality. A few models keep it in their tower's config."""
    configs = [getattr(config, name, None) for name in ("audio_config", "vision_config")] + [config]
    padding = getattr(config.get_text_config(), "pad_token_id", None)
    return {
        kind: token
        for owner in configs
        for kind in _WORDS
        for key in (f"{kind}_token_index", f"{kind}_token_id")
        if isinstance(token := getattr(owner, key, None), int) and token != padding
    }


def modality_of(key: str) -> str | None:
    return next((kind for kind, words in _WORDS.items() if any(word in key for word in words)), None)


def unfilled(config: Any, arguments: Arguments, prompt_length: int | None) -> Iterator[tuple[str, int]]:
    """Each modality that has placeholders and no data, with the first such row. Generated tokens are ignored."""
    ids, mask = arguments.get("input_ids"), arguments.get("attention_mask")
    given = {modality_of(key) for key, value in arguments.items() if holds_data(key, value)}
    # Data of no known modality, such as embeddings or a tower's output, may fill any placeholder.
    if not isinstance(ids, Tensor) or ids.ndim != 2 or None in given:
        return
    tokens = tokens_in(config)

    def rows_with(kind: str) -> list[int]:
        found = ids == tokens[kind]
        if isinstance(mask, Tensor) and mask.shape == ids.shape:
            found &= mask.to(ids.device) != 0
        return [row for row, has_any in enumerate(found[:, :prompt_length].any(1).tolist()) if has_any]

    for kind in (kind for kind in tokens if kind not in given):
        # Some models take a video's frames as images, or write them with the image placeholder.
        other = {"image": "video", "video": "image"}.get(kind, "")
        if (rows := rows_with(kind)) and (
            other not in given or (_ids_differ(tokens, kind, other) and rows_with(other))
        ):
            yield kind, rows[0]


def _ids_differ(tokens: Mapping[str, int], kind: str, other: str) -> bool:
    return tokens.get(other, tokens[kind]) != tokens[kind]


def holds_data(key: str, value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(holds_data(key, part) for part in (value.values() if isinstance(value, Mapping) else value))
    if not isinstance(value, Tensor) or not value.numel() or _DESCRIPTIONS.search(key):
        return False
    return key == ENCODED or modality_of(key) is not None or (value.is_floating_point() and value.ndim > 2)
