"""The one input that every batch has, under one of two names."""

from collections.abc import Mapping
from typing import Any


def tokens_of(inputs: Mapping[str, Any]) -> Any:
    """The ids if there are any, else the embeddings, else None. Either begins ``[batch, seq]``."""
    ids = inputs.get("input_ids")
    return inputs.get("inputs_embeds") if ids is None else ids
