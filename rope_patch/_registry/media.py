"""How a vision family turns images and videos into tokens and positions."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from rope_patch._batch.media import Modality, Scheme


@dataclass(frozen=True)
class MediaSpec:
    # The processor's class, and the family whose folder holds it.
    processor: tuple[str, str]
    # How a video's frames are placed in time: one step each, by seconds per frame, or by timestamp text.
    video_time: Literal["frames", "seconds", "timestamps"]
    # The config's keys for the image and video placeholders, and for the markers before and after them.
    token_keys: tuple[str, ...] = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")

    def scheme(self, config: Any) -> Scheme:
        image, video, start, end = (getattr(config, key, None) for key in self.token_keys)
        tower = config.vision_config
        rate = tower.tokens_per_second if self.video_time == "seconds" else 1
        return Scheme(image, video, start, end, tower.spatial_merge_size, self.video_time, rate)  # type: ignore[arg-type]

    def blank(self, config: Any, modality: Modality, device: torch.device) -> dict[str, Any]:
        """The pixels and grid of an image or video of one token."""
        tower = config.vision_config
        merge, width = tower.spatial_merge_size, tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
        return {
            modality.pixels: torch.zeros(merge * merge, width, device=device),
            modality.grids: torch.tensor([[1, merge, merge]], device=device),
        }

    def window_patches(self, tower: Any) -> int | None:
        """The most patches in a window, for a tower that has windows."""
        side = getattr(tower, "window_size", None)
        return None if side is None else (side // tower.patch_size) ** 2
