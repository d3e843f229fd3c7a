"""M-RoPE position ids for the Omni families, where a video's tokens alternate with those of its audio track.

No single formula covers such a run, so the host computes every token. Each token has an offset from the start of its
image or video, and a step by which it advances the positions of all later tokens.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.host import Array
from rope_patch._batch.media import AUDIO, CLOCK_SECONDS, IMAGE, Scheme
from rope_patch._batch.placement import Placed, Tokens
from rope_patch._errors import RopePatchError


def timeline_positions(
    tokens: Tokens, media: Sequence[Placed], scheme: Scheme, device: torch.device, starts: Array | None, pad: int
) -> tuple[Tensor, Array]:
    """The arguments and results are those of `mrope_positions`."""
    assert scheme.audio is not None
    shape, ids = tokens.ids.shape, tokens.ids.ravel()
    offsets, steps = np.zeros((4, len(ids))), np.ones((2, len(ids)))
    # Audio without a video gets consecutive positions, like text.
    for placed in (placed for placed in media if placed.blocks.modality is not AUDIO):
        first, end, slots = placed.first, placed.end, placed.slots.ravel()
        spans, audio_tokens = end - first, placed.interleaved()
        span = first.repeat(spans) + _concatenated_ranges(spans)
        offsets[1:, slots] = _grid_offsets(placed, scheme)
        offsets[1:, span[~slots[span]]] = _concatenated_ranges(audio_tokens)
        # Later text continues from the last token's position, even if an earlier token has a larger one.
        steps[1, span] = 0
        steps[1, end - 1] = offsets[:, end - 1].max(0) + 1
        if scheme.audio.markers_share:
            steps[1, first[(audio_tokens > 0) & (first % shape[1] >= 2)] - 2] = 0
            steps[1, end[(audio_tokens > 0) & (end % shape[1] > 0)]] = 0

    attention_mask = np.ones(shape, bool) if tokens.attention_mask is None else tokens.attention_mask
    steps = steps.reshape(2, *shape) * attention_mask
    base = steps.cumsum(2) - steps
    if starts is not None:
        base -= np.maximum.accumulate(base * starts, 2)
    positions = np.where(attention_mask, base[[0, 1, 1, 1]] + offsets.reshape(4, *shape), pad)
    positions = positions.astype(np.float32 if scheme.audio.fractional else np.int64)
    reached = positions.max(2, where=attention_mask, initial=-1)
    return torch.from_numpy(positions).to(device, non_blocking=True), (reached[1:].max(0) - reached[0])[:, None]


def _grid_offsets(placed: Placed, scheme: Scheme) -> tuple[Array, Array, Array]:
    """The time, height and width of each slot."""
    assert scheme.audio is not None
    blocks = placed.blocks
    seconds = np.ones(len(blocks.sizes), np.float32) if blocks.modality is IMAGE else blocks.seconds
    if seconds is None:
        raise RopePatchError(
            f"The call has videos but no {CLOCK_SECONDS}, and the positions depend on it. Pass on everything that the "
            "processor returns."
        )
    _, height, width = blocks.shapes.repeat(blocks.sizes, 0).T
    frame, within = np.divmod(_concatenated_ranges(blocks.sizes), height * width)
    # Use fp32 and transformers' order of operations, or a time just below a whole number would round differently.
    time = frame.astype(np.float32) * seconds.astype(np.float32).repeat(blocks.sizes)
    time *= np.float32(scheme.tokens_per_second)
    return time if scheme.audio.fractional else np.floor(time), *np.divmod(within, width)


def _concatenated_ranges(sizes: Array) -> Array:
    """Concatenate ``arange(size)`` for all sizes."""
    return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
