"""Finds the tokens of each image, video and audio in a call, and checks them before any kernel runs."""

from typing import Any

import numpy as np

from rope_patch._batch.arguments import TYPES, Arguments, encoded, has_features, has_mrope_ids
from rope_patch._batch.host import Array
from rope_patch._batch.media import AUDIO, IMAGE, VIDEO, Modality, Scheme, blocks_of
from rope_patch._batch.slots import Placed, Tokens, check_pixels, place
from rope_patch._errors import RopePatchError

# Grids of up to this many tokens are compared with the ids in detail, so that the error can say where they differ.
_MAX_DESCRIBED_TOKENS = 2**20


def keys_to_read(scheme: Scheme) -> tuple[str, ...]:
    return TYPES, scheme.seconds_key, *(modality.grids for modality in scheme.modalities)


def place_media(
    arguments: Arguments, tokens: Tokens, host: dict[str, Any], scheme: Scheme, past: int
) -> tuple[Placed, ...]:
    """Locate each modality's blocks. `host` holds the arguments named by `keys_to_read`, synced to the host."""
    grids = {modality: grid for modality in scheme.modalities if (grid := host[modality.grids]) is not None}
    upstream_finds_them = True
    if scheme.video_markers is not None and VIDEO in grids:
        _mark_video_frames(tokens, scheme, IMAGE in grids)
        upstream_finds_them = IMAGE not in grids and arguments.get("input_ids") is not None
    # Callers that pass M-RoPE ids may lay out, prune or mask an image's tokens as they like.
    if has_mrope_ids(arguments) and upstream_finds_them:  # noqa: SIM102
        if all(_counts_agree(arguments, tokens, grids, modality, scheme) for modality in scheme.modalities):
            return ()
    if past and not has_features(arguments) and not _typed_as_media(tokens):
        return ()  # The grids are left over from the prompt.
    media = []
    for modality in scheme.modalities:
        if (grid := grids.get(modality)) is None:
            if has_features(arguments, modality):
                raise RopePatchError(
                    f"The call has {modality.name} pixels or features but no {modality.grids}, and the positions "
                    "depend on it. Pass on everything that the processor returns."
                )
            continue
        if not has_features(arguments, modality) and not _find_merged_features(tokens, modality, scheme):
            if arguments.get("input_ids") is not None or not grid.size or modality is AUDIO:
                continue  # Grids with neither pixels nor placeholders are left over, and harmless.
            raise RopePatchError(
                f"inputs_embeds came with {modality.grids}, but nothing says which of its {tokens.ids.shape[1]} "
                f"columns hold the {modality.name}s. Pass {TYPES} of the same length, or position_ids from "
                "get_rope_index."
            )
        blocks = blocks_of(
            modality, grid, scheme, host[scheme.seconds_key], max(tokens.ids.size, _MAX_DESCRIBED_TOKENS)
        )
        media.append(place(tokens, blocks, scheme))
        if (pixels := arguments.get(modality.pixels)) is not None:
            check_pixels(pixels, modality, blocks.grids, media[-1])
    return tuple(placed for placed in media if len(placed.first))


def types_agree(tokens: Tokens, placed: Placed) -> bool:
    if tokens.types is None or tokens.types.shape != tokens.ids.shape:
        return False
    differ = (tokens.types == placed.blocks.modality.token_type) != placed.slots
    return not np.count_nonzero(differ if tokens.attention_mask is None else differ & tokens.attention_mask)


def _mark_video_frames(tokens: Tokens, scheme: Scheme, has_images: bool) -> None:
    """Some families write video frames with the image placeholder. Replace it by the video placeholder there."""
    assert scheme.video_markers is not None
    frames = tokens.ids == scheme.image_token
    if has_images:
        columns = np.arange(1, frames.shape[1] + 1)
        opened, closed = (np.maximum.accumulate(columns * (tokens.ids == token), 1) for token in scheme.video_markers)
        frames &= opened > closed
    tokens.ids = np.where(frames, scheme.video_token, tokens.ids)


def _counts_agree(
    arguments: Arguments, tokens: Tokens, grids: dict[Modality, Array], modality: Modality, scheme: Scheme
) -> bool:
    placeholders = np.count_nonzero(tokens.ids == scheme.token(modality))
    if (output := encoded(arguments, modality)) is not None:
        return placeholders == sum(map(len, output.pooler_output))
    if (pixels := arguments.get(modality.pixels)) is None:
        return True
    if modality is AUDIO:
        return modality in grids and placeholders == blocks_of(modality, grids[modality], scheme).sizes.sum()
    patches = grids[modality].prod(-1).sum() if modality in grids else None
    return patches == pixels.shape[:-1].numel() == placeholders * scheme.merge**2


def _typed_as_media(tokens: Tokens) -> bool:
    return tokens.types is not None and bool(tokens.types[:, -tokens.ids.shape[1] :].any())


def _find_merged_features(tokens: Tokens, modality: Modality, scheme: Scheme) -> bool:
    """Whether the modality's tokens can be found. If its features are merged already, only token types show them."""
    token = scheme.token(modality)
    if np.count_nonzero(tokens.ids == token):
        return True
    if tokens.types is None or tokens.types.shape != tokens.ids.shape:
        return False
    typed = tokens.types == modality.token_type
    tokens.ids = np.where(typed, token, tokens.ids)
    return bool(typed.any())
