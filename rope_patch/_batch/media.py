"""Describes how the M-RoPE families pass images, videos and audio, and how many tokens each one takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from rope_patch._batch.host import Array
from rope_patch._errors import RopePatchError
from rope_patch._rotary.scaling import LONGEST

# The seconds from one frame of a grid to the next, as Qwen2.5-VL and the Omni families name that argument.
SECONDS, CLOCK_SECONDS = "second_per_grid_ts", "video_second_per_grid"


class Modality(NamedTuple):
    name: str
    token_type: int
    pixels: str
    grids: str
    # Other arguments that have an entry for each image, video or audio.
    extras: tuple[str, ...] = ()

    @property
    def keys(self) -> tuple[str, ...]:
        return self.pixels, self.grids, *self.extras


IMAGE = Modality("image", 1, "pixel_values", "image_grid_thw")
VIDEO = Modality("video", 2, "pixel_values_videos", "video_grid_thw", (SECONDS, CLOCK_SECONDS))
# A spectrogram's mask gives its length, so it serves as its grid. Both are padded, with one row for each clip.
AUDIO = Modality("audio", 3, "input_features", "feature_attention_mask", ("audio_feature_lengths",))
# The vision tower's modalities, and then all modalities in the order in which their encoders run.
MODALITIES = (IMAGE, VIDEO)
ALL_MODALITIES = (AUDIO, *MODALITIES)


def _qwen2_5_audio_tokens(frames: Array, window: int) -> Array:
    """A convolution halves the mel frames, and pooling halves them again."""
    return (frames + 1) // 4


def _qwen3_audio_tokens(frames: Array, window: int) -> Array:
    """There are 13 tokens for each whole chunk of two windows, and one for every 8 frames of the rest."""
    chunks, rest = divmod(frames, 2 * window)
    return 13 * chunks + (rest + 7) // 8


class Audio(NamedTuple):
    """How a family turns audio into tokens, and which positions it gives to a video's audio track."""

    tokens_for: Callable[[Array, int], Array]
    # Whether a frame's time, and so every position after it, may be a fraction.
    fractional: bool = False
    # Whether the vision and audio markers around a video with sound share one position.
    markers_share: bool = False
    # `MediaSpec.scheme` fills these in from the model's config.
    token: int = -1
    start_token: int | None = None
    end_token: int | None = None
    window: int = 50


AUDIO_KEYS = ("audio_token_id", "audio_start_token_id", "audio_end_token_id")
QWEN2_5_AUDIO = Audio(_qwen2_5_audio_tokens, markers_share=True)
QWEN3_AUDIO = Audio(_qwen3_audio_tokens, fractional=True)


class Scheme(NamedTuple):
    """A model's placeholder ids, the marker ids that open and close a run of them, and how a grid becomes tokens."""

    image_token: int
    video_token: int
    start_token: int | None
    end_token: int | None
    merge: int
    video_time: str = "timestamps"
    tokens_per_second: float = 1
    # Where a video's frames are written with the image placeholder: the tokens before and after the whole video.
    video_markers: tuple[int, int] | None = None
    audio: Audio | None = None

    @property
    def modalities(self) -> tuple[Modality, ...]:
        return MODALITIES if self.audio is None else ALL_MODALITIES

    @property
    def seconds_key(self) -> str:
        return SECONDS if self.audio is None else CLOCK_SECONDS

    def token(self, modality: Modality) -> int:
        if modality is AUDIO and self.audio is not None:
            return self.audio.token
        return self.image_token if modality is IMAGE else self.video_token

    def markers(self) -> list[tuple[int | None, int | None]]:
        """The pairs of tokens that may open and close a run of placeholders."""
        sound = None if self.audio is None else (self.audio.start_token, self.audio.end_token)
        return [pair for pair in ((self.start_token, self.end_token), self.video_markers, sound) if pair]

    def special_tokens(self) -> list[int]:
        markers = (token for pair in self.markers() for token in pair if token is not None)
        return [*map(self.token, self.modalities), *markers]


@dataclass(frozen=True)
class MediaSpec:
    """Says where the config of an M-RoPE family keeps its token ids and sizes, and how it places videos in time."""

    # The processor's class, and the family whose folder holds it.
    processor: tuple[str, str]
    # How a video's frames are placed in time: one step each, by seconds per frame, or by timestamp text.
    video_time: Literal["frames", "seconds", "timestamps"]
    # The config's keys for the image and video placeholders, and for the markers before and after them.
    token_keys: tuple[str, ...] = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    # For families that write frames with the image placeholder: the keys for the markers around a whole video.
    video_marker_keys: tuple[str, ...] = ()
    # The tower's settings whose product is the width of a pixel row.
    patch_keys: tuple[str, ...] = ("in_channels", "temporal_patch_size", "patch_size", "patch_size")
    audio: Audio | None = None

    def scheme(self, config: Any) -> Scheme:
        def values(keys: tuple[str, ...]) -> Any:
            return tuple(getattr(config, key, None) for key in keys)

        tower, audio, rate = config.vision_config, self.audio, 1
        if audio is not None:
            token, start, end = values(AUDIO_KEYS)
            audio = audio._replace(token=token, start_token=start, end_token=end, window=config.audio_config.n_window)
            rate = config.position_id_per_seconds
        elif self.video_time == "seconds":
            rate = tower.tokens_per_second
        image, video, start, end = values(self.token_keys)
        markers = values(self.video_marker_keys) or None
        return Scheme(image, video, start, end, tower.spatial_merge_size, self.video_time, rate, markers, audio)

    def blank(self, config: Any, modality: Modality, device: torch.device) -> dict[str, Any]:
        """Dummy pixels and a grid for an image, video or audio clip of one token."""
        if modality is AUDIO:
            return {
                modality.pixels: torch.zeros(1, config.audio_config.num_mel_bins, 4, device=device),
                modality.grids: torch.ones(1, 4, dtype=torch.long, device=device),
            }
        tower = config.vision_config
        merge, width = tower.spatial_merge_size, math.prod(getattr(tower, key) for key in self.patch_keys)
        return {
            modality.pixels: torch.zeros(merge * merge, width, device=device),
            modality.grids: torch.tensor([[1, merge, merge]], device=device),
        }


@dataclass
class Blocks:
    """One modality's runs of placeholders. A block is an image, a video, a timestamped frame, or an audio clip."""

    modality: Modality
    # For audio, (1, 1, mel frames).
    grids: Array
    # [blocks, 3]: frames, height and width, in tokens.
    shapes: Array
    sizes: Array
    # The index of the grid that each block comes from.
    items: Array
    # Time steps from one frame to the next; None stands for one.
    intervals: Array | None = None
    # The frame intervals in seconds, if the call gave them.
    seconds: Array | None = None

    def describe(self, item: int) -> str:
        grid = self.grids[item].tolist()
        return f"{self.modality.grids}[{item}] " + (f"with {grid[2]} frames" if self.modality is AUDIO else f"= {grid}")


def blocks_of(
    modality: Modality, grids: Array, scheme: Scheme, seconds: Array | None = None, max_tokens: float = math.inf
) -> Blocks:
    """Compute the blocks of tokens that the grids call for, or raise if a grid is malformed."""
    if modality is AUDIO and scheme.audio is not None:
        return _audio_blocks(grids, scheme.audio)
    grids = grids.reshape(0, 3) if grids.size == 0 else grids
    if grids.ndim != 2 or grids.shape[1] != 3:
        raise RopePatchError(
            f"{modality.grids} has shape {list(grids.shape)}, not [{modality.name}s, 3]. Concatenate the samples' "
            "grids and pixel rows; do not stack or pad them."
        )
    shapes, rest = np.divmod(grids.astype(np.int64, copy=False), (1, scheme.merge, scheme.merge))
    if np.count_nonzero(rest) or np.count_nonzero(shapes <= 0):
        item = int((rest.any(1) | (shapes <= 0).any(1)).argmax())
        raise RopePatchError(
            f"{modality.grids}[{item}] is {grids[item].tolist()}, but a grid is positive, with a height and width that "
            f"the merge size {scheme.merge} divides. Use this model's own processor, and do not pad the grids."
        )
    # Use floats, because the size of an absurd grid may overflow an integer.
    if (tokens := shapes.prod(1, dtype=np.float64)).sum() > max_tokens:
        item = int(tokens.argmax())
        raise RopePatchError(
            f"{modality.grids}[{item}] is {grids[item].tolist()}, and the grids call for {tokens.sum():,.0f} tokens, "
            "far more than the batch has. Pass the grids that the processor made for these rows."
        )
    items, intervals = np.arange(len(grids)), None
    if modality is VIDEO and scheme.video_time == "timestamps":
        items = items.repeat(shapes[:, 0])
        shapes = shapes[items]
        shapes[:, 0] = 1
    elif modality is VIDEO and scheme.video_time == "seconds":
        seconds = None if seconds is None else seconds.reshape(-1)
        intervals = _intervals(seconds, shapes[:, 0], scheme)
    sizes = np.multiply.reduce(shapes, 1)
    return Blocks(modality, grids, shapes, sizes, items, intervals, None if intervals is None else seconds)


def _audio_blocks(mask: Array, audio: Audio) -> Blocks:
    if mask.ndim != 2:
        raise RopePatchError(f"{AUDIO.grids} has shape {list(mask.shape)}, not [audios, mel frames].")
    frames = np.count_nonzero(mask, axis=1)
    sizes, ones = audio.tokens_for(frames, audio.window), np.ones_like(frames)
    if not sizes.all():
        item = int(sizes.argmin())
        raise RopePatchError(f"{AUDIO.grids}[{item}] has {frames[item]} frames, too few for one token. Leave it out.")
    grids, shapes = (np.stack([ones, ones, lengths], 1) for lengths in (frames, sizes))
    return Blocks(AUDIO, grids, shapes, sizes, np.arange(len(frames)))


def _intervals(seconds: Array | None, frames: Array, scheme: Scheme) -> Array:
    seconds = np.ones(len(frames)) if seconds is None else seconds
    if len(seconds) != len(frames) or not (np.isfinite(seconds) & (seconds >= 0)).all():
        raise RopePatchError(
            f"{scheme.seconds_key} is {seconds.tolist()}, but it needs one finite, non-negative entry for each of the "
            f"{len(frames)} videos. If you split the batch yourself, use rope_patch.split_batch(batch, n)."
        )
    if (seconds.astype(np.float64) * scheme.tokens_per_second * frames > LONGEST).any():
        raise RopePatchError(
            f"{scheme.seconds_key} is {seconds.tolist()}, which takes a video's positions past {LONGEST:,}. It is the "
            "time from one frame of the grid to the next, in seconds: check the video's fps."
        )
    return (seconds * scheme.tokens_per_second).astype(np.float32)
