"""How a family that hears turns audio into tokens, and how it numbers a video's soundtrack."""

from collections.abc import Callable
from typing import NamedTuple

from rope_patch._batch.host import Array


def tokens_by_fours(frames: Array, window: int) -> Array:
    """Qwen2.5-Omni: a convolution halves the mel frames, and pooling halves them again."""
    return (frames + 1) // 4


def tokens_by_windows(frames: Array, window: int) -> Array:
    """Qwen3-Omni: 13 tokens for each whole chunk of two windows, and one for every 8 frames of the rest."""
    chunks, rest = divmod(frames, 2 * window)
    return 13 * chunks + (rest + 7) // 8


class Audio(NamedTuple):
    tokens_for: Callable[[Array, int], Array]
    # Whether a frame's time, and so every position after it, may be a fraction.
    fractional: bool = False
    # Whether the two markers on either side of a video with sound take one position between them.
    markers_share: bool = False
    # From the config.
    token: int = -1
    start_token: int | None = None
    end_token: int | None = None
    window: int = 50


QWEN2_5_AUDIO = Audio(tokens_by_fours, markers_share=True)
QWEN3_AUDIO = Audio(tokens_by_windows, fractional=True)
