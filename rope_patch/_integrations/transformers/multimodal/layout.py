"""Reads the images and videos out of a call's arguments, and checks them before any kernel runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_patch import _notices
from rope_patch._errors import RopePatchError
from rope_patch._integrations.transformers.multimodal import scope
from rope_patch._integrations.transformers.multimodal.release import TYPES, Release
from rope_patch._positions.media import IMAGE, MODALITIES, SECONDS, Array, Modality, Vision, blocks_of, to_host
from rope_patch._positions.slots import Placed, Tokens, check_pixels, place

Inputs = Mapping[str, Any]
ENCODED = "mm_encoder_outputs"


@dataclass
class Layout:
    tokens: Tokens
    media: list[Placed]
    vision: Vision
    starts: Array | None


def encoded(inputs: Inputs, modality: Modality) -> Any:
    """The tower's output for this modality, where the caller has run the tower already."""
    return (inputs.get(ENCODED) or {}).get(modality.name)


def has_features(inputs: Inputs, modality: Modality) -> bool:
    return inputs.get(modality.pixels) is not None or encoded(inputs, modality) is not None


def has_grids(inputs: Inputs) -> bool:
    return any(inputs.get(modality.grids) is not None for modality in MODALITIES)


def drop_empty(inputs: dict[str, Any]) -> list[Modality]:
    """Take out the pixels and grids of no image at all, on which the tower fails, and say whose they were."""
    dropped = []
    for modality in MODALITIES:
        present = [key for key in (modality.pixels, modality.grids) if inputs.get(key) is not None]
        if present and not any(len(inputs[key]) for key in present):
            dropped += [modality] if modality.pixels in present else []
            for key in present:
                del inputs[key]
    return dropped


def read_layout(
    model: Any, release: Release, inputs: Inputs, real: Tensor | None, starts: Tensor | None = None
) -> Layout:
    """Costs one host sync."""
    vision = release.vision(model.config)
    ids = inputs.get("input_ids")
    if ids is None and inputs.get("inputs_embeds") is not None:
        ids = ids_from_embeddings(model, vision, inputs["inputs_embeds"])
    fetched = [ids, real, inputs.get(TYPES), starts, inputs.get(SECONDS), *(inputs.get(m.grids) for m in MODALITIES)]
    host_ids, mask, types, host_starts, seconds, *all_grids = to_host(fetched)
    host_ids = np.zeros_like(types) if host_ids is None else host_ids
    if mask is not None and mask.shape != host_ids.shape:
        raise RopePatchError(
            f"attention_mask has shape {list(mask.shape)}, but the tokens have {list(host_ids.shape)}. Pad and "
            "truncate them together."
        )
    padded = mask is not None and np.count_nonzero(mask) < mask.size
    tokens = Tokens(host_ids, mask != 0 if padded else None, types, scope.current("prompt_columns"))
    media = []
    for modality, grids in zip(MODALITIES, all_grids, strict=True):
        if grids is None:
            if has_features(inputs, modality):
                raise RopePatchError(
                    f"The call has {modality.name} pixels or features but no {modality.grids}, and the positions "
                    "depend on it. Pass on everything that the processor returns."
                )
            continue
        if not has_features(inputs, modality) and not _find_merged_features(tokens, modality, vision):
            if inputs.get("input_ids") is not None or not grids.size:
                continue  # Grids with neither pixels nor placeholders are left over, and harmless.
            raise RopePatchError(
                f"inputs_embeds came with {modality.grids}, but nothing says which of its {host_ids.shape[1]} columns "
                f"hold the {modality.name}s. Pass {TYPES} of the same length, or position_ids from get_rope_index."
            )
        media.append(place(tokens, blocks_of(modality, grids, vision, seconds), vision))
        if (pixels := inputs.get(modality.pixels)) is not None:
            check_pixels(pixels, modality, media[-1].blocks.grids, media[-1])
    return Layout(tokens, media, vision, host_starts)


def ids_from_embeddings(model: Any, vision: Vision, embeddings: Tensor) -> Tensor:
    """The ids of the vision tokens, known by their embeddings as upstream knows them; -1 for all others."""
    special = [token for token in vision[:4] if token is not None]
    with torch.no_grad():
        vectors = model.get_input_embeddings()(torch.tensor(special).to(embeddings.device, non_blocking=True))
    ids = torch.full(embeddings.shape[:2], -1, device=embeddings.device)
    for token, vector in zip(special, vectors.to(embeddings.device), strict=True):
        ids.masked_fill_((embeddings == vector).all(-1), token)
    return ids


def _find_merged_features(tokens: Tokens, modality: Modality, vision: Vision) -> bool:
    """Where the caller has put the features in place already, only the token types may still say where they are."""
    token = vision.token(modality)
    if np.count_nonzero(tokens.ids == token):
        return True
    if tokens.types is None or tokens.types.shape != tokens.ids.shape:
        return False
    typed = tokens.types == modality.token_type
    tokens.ids = np.where(typed, token, tokens.ids)
    return bool(typed.any())


def report_repairs(layout: Layout, release: Release) -> None:
    """Count the ways in which stock's `get_rope_index` would have failed on this batch."""
    tokens, vision = layout.tokens, layout.vision
    if release.reads_types and not all(_types_agree(tokens, placed) for placed in layout.media):
        _notices.repaired(
            "token_types",
            f"{TYPES} was missing or did not line up with input_ids, so the positions come from the ids and grids.",
        )
    for placed in layout.media:
        blocks = placed.blocks
        if not len(blocks.sizes) or (blocks.modality is IMAGE and vision.tokens_per_second == 1):
            continue
        # One item stands for all. Any image will do; of the videos, the longest shows a fault best.
        grid, seconds = (1, 2, 2), 1.0
        if blocks.modality is not IMAGE:
            item = blocks.grids[:, 0].argmax()
            frames, height, width = blocks.grids[item].tolist()
            frames = min(frames, 2) if vision.video_time == "timestamps" else frames
            grid = (frames, 2, 2 * max(height, width) // vision.merge)
            seconds = 1.0 if blocks.intervals is None else float(blocks.intervals[item]) / vision.tokens_per_second
        if not release.stock_is_right(blocks.modality, grid, seconds, vision.tokens_per_second):
            _notices.repaired(
                f"{blocks.modality.name}_time",
                f"this transformers release gives {blocks.modality.name}s wrong time positions. They are mended.",
            )


def _types_agree(tokens: Tokens, placed: Placed) -> bool:
    if tokens.types is None or tokens.types.shape != tokens.ids.shape:
        return False
    differ = (tokens.types == placed.blocks.modality.token_type) != placed.slots
    return not np.count_nonzero(differ if tokens.real is None else differ & tokens.real)
