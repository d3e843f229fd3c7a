"""Batches, and what each of their samples should give: positions from a plain loop, logits from a run alone."""

from dataclasses import dataclass, field

import torch

from rope_patch._registry import FAMILIES
from rope_patch.testing import tiny_model
from rope_patch.testing._processors import IMAGE, PAD, VIDEO, VISION_END, VISION_START, patch_size
from tests.support.stack import DEVICE

CORE = ("qwen2_5_vl", "qwen3_vl", "qwen3_5")
VISION = tuple(name for name, family in FAMILIES.items() if family.multimodal_model)
MEDIA = {"image": ("pixel_values", "image_grid_thw"), "video": ("pixel_values_videos", "video_grid_thw")}


@dataclass
class Sample:
    """One unpadded sample, built part by part."""

    family: str
    ids: list = field(default_factory=list)
    types: list = field(default_factory=list)
    places: list = field(default_factory=list)
    grids: dict = field(default_factory=lambda: {"image": [], "video": []})
    seconds: list = field(default_factory=list)

    @property
    def following(self):
        return max(map(max, self.places), default=-1) + 1

    @property
    def positions(self):
        return torch.tensor(self.places, device=DEVICE).reshape(-1, 3).T

    def tokens(self, *ids):
        for token in ids:
            self.places.append((self.following,) * 3)
            self.ids.append(token)
            self.types.append(0)
        return self

    def text(self, length):
        return self.tokens(*[(7 * (len(self.ids) + index) + length) % 200 for index in range(length)])

    def image(self, height, width, markers=True):
        self.grids["image"].append((1, 2 * height, 2 * width))
        return self._block(IMAGE, [0], height, width, markers)

    def video(self, frames, height, width, seconds=1.0, markers=True):
        self.grids["video"].append((frames, 2 * height, 2 * width))
        self.seconds.append(seconds)
        time = FAMILIES[self.family].media.video_time
        if time == "timestamps":
            for _ in range(frames):
                self.text(2 if markers else 0)._block(VIDEO, [0], height, width, markers)
            return self
        interval = 2 * seconds if time == "seconds" else 1
        return self._block(VIDEO, [int(frame * interval) for frame in range(frames)], height, width, markers)

    def _block(self, token, times, height, width, markers):
        start = self.tokens(*[VISION_START] * markers).following
        for t in times:
            for h in range(height):
                for w in range(width):
                    self.places.append((start + t, start + h, start + w))
                    self.ids.append(token)
                    self.types.append(1 if token == IMAGE else 2)
        return self.tokens(*[VISION_END] * markers)


def media_of(samples, pixels=True):
    media = {}
    for name, (pixel_key, grid_key) in MEDIA.items():
        if grids := [grid for sample in samples for grid in sample.grids[name]]:
            media[grid_key] = torch.tensor(grids, device=DEVICE)
            if pixels:
                media[pixel_key] = torch.cat([_pixels(samples[0].family, grid) for grid in grids]).to(DEVICE)
    if "video_grid_thw" in media and FAMILIES[samples[0].family].media.video_time == "seconds":
        media["second_per_grid_ts"] = torch.tensor([s for sample in samples for s in sample.seconds], device=DEVICE)
    return media


def _pixels(family, grid):
    frames, height, width = grid
    generator = torch.Generator().manual_seed(hash(grid) % 1000)
    return torch.randn(frames * height * width, 6 * patch_size(family) ** 2, generator=generator)


def padded(rows, side, value=0):
    width = max(map(len, rows))
    fill = [[value] * (width - len(row)) for row in rows]
    return torch.tensor([f + row if side == "left" else row + f for f, row in zip(fill, rows, strict=True)]).to(DEVICE)


def collate(samples, side="left", pixels=True):
    return {
        "input_ids": padded([sample.ids for sample in samples], side, PAD),
        "attention_mask": padded([[1] * len(sample.ids) for sample in samples], side),
        **media_of(samples, pixels),
    }


def types_of(samples, side="left"):
    return padded([sample.types for sample in samples], side)


def logits_alone(model, sample, media=None):
    """Upstream's own forward, given the loop's positions. Call it with the plugin off."""
    ids = torch.tensor([sample.ids], device=DEVICE)
    is_text = torch.tensor([sample.types], device=DEVICE) == 0
    # Upstream would take a placeholder in the text for a slot: show it another id, with the placeholder's embedding.
    shown = ids.masked_fill(is_text & ((ids == IMAGE) | (ids == VIDEO)), 0)
    hook = model.get_input_embeddings().register_forward_pre_hook(lambda *_: (ids,))
    try:
        inputs = {"attention_mask": torch.ones_like(ids), "position_ids": sample.positions[:, None]}
        return model(
            input_ids=shown, use_cache=False, **inputs, **(media_of([sample]) if media is None else media)
        ).logits[0]
    finally:
        hook.remove()


def assert_rows_match(logits, mask, expected):
    for row, real, alone in zip(logits, mask.bool(), expected, strict=True):
        torch.testing.assert_close(row[real], alone, atol=1e-3, rtol=0)


def model_of(family, **options):
    return tiny_model(family, **options).to(DEVICE)


def cache_of(output):
    return next(value for value in output.values() if hasattr(value, "get_seq_length"))
