"""How a vision family turns images, videos and audio into tokens and positions."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from rope_patch._batch.media import AUDIO, Audio, Modality, Scheme

AUDIO_KEYS = ("audio_token_id", "audio_start_token_id", "audio_end_token_id")


@dataclass(frozen=True)
class MediaSpec:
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
