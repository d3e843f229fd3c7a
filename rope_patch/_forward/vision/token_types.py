"""Fixes the token types that tell Gemma and PaliGemma where attention goes in both directions."""

from typing import Any

import numpy as np

from rope_patch._batch import placeholders
from rope_patch._batch.arguments import IGNORED_LABEL
from rope_patch._batch.host import Array
from rope_patch._batch.media import ALL_MODALITIES
from rope_patch._forward import context
from rope_patch._reporting import notices


def fix_image_types(config: Any, ids: Array, given: Array | None) -> Array | None:
    """Return corrected types if the given ones are shifted against the placeholders. Any others are left alone."""
    tokens, types = placeholders.tokens_in(config), np.zeros_like(ids)
    for modality in (modality for modality in ALL_MODALITIES if modality.name in tokens):
        types[ids == tokens[modality.name]] = modality.token_type
    if given is None:
        # Some releases of TRL do not pass them on, though the completions were generated with them.
        is_wrong = context.current().prompt_length is not None and (types == 1).any()
    else:
        marked, wanted = given == 1, types == 1
        is_wrong = np.array_equal(marked.sum(-1), wanted.sum(-1)) and not np.array_equal(marked, wanted)
    if not is_wrong:
        return None
    notices.repaired(
        "bidirectional_images",
        "the token types were missing or did not line up with input_ids, so the wrong tokens would have attended in "
        "both directions. They are rebuilt from the image placeholders.",
    )
    return types


def fix_prefix_types(is_text: Array, given: Array | None, labels: Array | None, starts: Array) -> Array | None:
    """Return corrected types if a sample's bidirectional prefix includes tokens that the loss predicts."""
    current, columns = context.current(), np.arange(is_text.shape[1])
    if given is None or given.shape != is_text.shape:
        return None
    predicted = np.zeros_like(is_text)
    if current.prompt_length is not None:
        predicted[:, current.prompt_length :] = True
    elif labels is not None and labels.shape == is_text.shape:
        # Labels that are already shifted stand one column before their tokens.
        predicted = np.roll(labels != IGNORED_LABEL, 1 - current.label_shift, 1) & ~starts
    latest = np.maximum.accumulate(np.where(predicted & is_text, columns, -1), 1)
    is_answer = is_text & (latest >= np.maximum.accumulate(columns * starts, 1))
    if not (is_answer & (given == 0)).any():
        return None
    notices.repaired(
        "answer_in_prefix",
        "tokens that the loss predicts had the token type of the prefix, so the model would have seen its own answer. "
        "Attention is now causal from each sample's first predicted token on. To keep the whole prompt bidirectional, "
        "as it is in generation, give the prompt the label -100.",
    )
    return np.where(is_answer, 1, given)


def spans(kind: str, types: Array) -> Array:
    """Give the tokens that attend to each other in both directions the same index, and all others 0."""
    if kind == "prefix":
        return (types == 0).astype(np.int64)
    is_media = types != 0
    return is_media * (is_media & np.diff(is_media, axis=1, prepend=False)).cumsum(1)
