"""Batches, and what each of their samples should give: positions from a plain loop, logits from a run alone."""

from dataclasses import dataclass, field

import torch

from rope_patch._models import FAMILIES
from rope_patch.testing import tiny_model
from rope_patch.testing._processors import (
    AUDIO,
    AUDIO_END,
    AUDIO_START,
    IMAGE,
    MEL_BINS,
    PAD,
    VIDEO,
    VIDEO_END,
    VIDEO_START,
    VISION_END,
    VISION_START,
    patch_size,
)
from tests.support.stack import DEVICE

CORE = ("qwen2_5_vl", "qwen3_vl", "qwen3_5")
OMNI = ("qwen2_5_omni", "qwen3_omni_moe")
VISION = tuple(name for name, family in FAMILIES.items() if family.media and family.source == "built in")
OFFERED = tuple(name for name, family in FAMILIES.items() if family.media and family.source == "sweep")
MEDIA = {"image": ("pixel_values", "image_grid_thw"), "video": ("pixel_values_videos", "video_grid_thw")}
# Time steps in a second.
RATE = {"qwen2_5_vl": 2, "qwen2_5_omni": 25, "qwen3_omni_moe": 13}


@dataclass
class Sample:
    """One unpadded sample, built part by part."""

    family: str
    ids: list = field(default_factory=list)
    types: list = field(default_factory=list)
    places: list = field(default_factory=list)
    grids: dict = field(default_factory=lambda: {"image": [], "video": []})
    seconds: list = field(default_factory=list)
    mel_frames: list = field(default_factory=list)

    @property
    def following(self):
        return max(self.places[-1]) + 1 if self.places else 0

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
        times = self._times(frames, height, width, seconds)
        if self.family.startswith("glm"):
            self.tokens(VIDEO_START)
            for _ in range(frames):
                self._block(IMAGE, [0], height, width, markers, token_type=2).text(2 if markers else 0)
            return self.tokens(VIDEO_END)
        if FAMILIES[self.family].media.video_time == "timestamps":
            for _ in range(frames):
                self.text(2 if markers else 0)._block(VIDEO, [0], height, width, markers)
            return self
        return self._block(VIDEO, times, height, width, markers)

    def audio(self, length):
        self.tokens(AUDIO_START)._add(AUDIO, 3, [(self.following + step,) * 3 for step in range(length)])
        return self._hear(length).tokens(AUDIO_END)

    def video_with_sound(self, frames, height, width, seconds, length):
        """Qwen2.5-Omni alternates by chunks of two seconds, and Qwen3-Omni token by token."""
        by_chunks, times = self.family == "qwen2_5_omni", self._times(frames, height, width, seconds)
        self._hear(length)._two_markers(VISION_START, AUDIO_START)
        start = self.following
        seen = [(t, h, w) for t in times for h in range(height) for w in range(width)]
        ordered = []
        for token, places in ((VIDEO, seen), (AUDIO, [(step,) * 3 for step in range(length)])):
            chunk = 0
            for place in places:
                # Even after a long gap, each token moves on by one chunk at most.
                chunk += place[0] >= 50 * (chunk + 1)
                ordered.append((chunk if by_chunks else place[0], token == AUDIO, place))
        for _, heard, place in sorted(ordered):
            self._add(AUDIO if heard else VIDEO, 2 + heard, [tuple(start + offset for offset in place)])
        return self._two_markers(AUDIO_END, VISION_END)

    def _two_markers(self, first, second):
        self.tokens(first)
        return self._add(second, 0, self.places[-1:]) if self.family == "qwen2_5_omni" else self.tokens(second)

    def _hear(self, length):
        self.mel_frames.append(4 * length if self.family == "qwen2_5_omni" else length // 13 * 100 + length % 13 * 8)
        return self

    def _times(self, frames, height, width, seconds):
        self.grids["video"].append((frames, 2 * height, 2 * width))
        self.seconds.append(seconds)
        times = [frame * seconds * RATE[self.family] if self.family in RATE else frame for frame in range(frames)]
        return times if self.family == "qwen3_omni_moe" else list(map(int, times))

    def _block(self, token, times, height, width, markers, token_type=None):
        start = self.tokens(*[VISION_START] * markers).following
        places = [(start + t, start + h, start + w) for t in times for h in range(height) for w in range(width)]
        return self._add(token, token_type or (1 if token == IMAGE else 2), places).tokens(*[VISION_END] * markers)

    def _add(self, token, token_type, places):
        self.places += places
        self.ids += [token] * len(places)
        self.types += [token_type] * len(places)
        return self


def media_of(samples, pixels=True):
    media, family = {}, samples[0].family
    for name, (pixel_key, grid_key) in MEDIA.items():
        if grids := [grid for sample in samples for grid in sample.grids[name]]:
            media[grid_key] = torch.tensor(grids, device=DEVICE)
            if pixels:
                media[pixel_key] = torch.cat([_pixels(family, grid) for grid in grids]).to(DEVICE)
    if "video_grid_thw" in media and family in RATE:
        seconds = torch.tensor([duration for sample in samples for duration in sample.seconds], device=DEVICE)
        media["video_second_per_grid" if family in OMNI else "second_per_grid_ts"] = seconds
    if lengths := [frames for sample in samples for frames in sample.mel_frames]:
        mask = (torch.arange(512) < torch.tensor(lengths)[:, None]).long().to(DEVICE)
        media["feature_attention_mask"] = mask
        if pixels:
            media["input_features"] = torch.stack([_noise(frames, MEL_BINS, 512) for frames in lengths]).to(DEVICE)
    return media


def _pixels(family, grid):
    frames, height, width = grid
    channels = 3 if family == "cosmos3_edge" else 6
    return _noise(hash(grid) % 1000, frames * height * width, channels * patch_size(family) ** 2)


def _noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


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
    types = torch.tensor([sample.types], device=DEVICE)
    # Upstream would take a placeholder in the text for a slot: show it another id, with the placeholder's embedding.
    shown = ids.masked_fill((types == 0) & ((ids == IMAGE) | (ids == VIDEO) | (ids == AUDIO)), 0)
    hook = model.get_input_embeddings().register_forward_pre_hook(lambda *_: (ids,))
    if sample.family.startswith("glm"):
        # Upstream cannot tell its frames from its images.
        model.model.get_placeholder_mask = lambda *_, **__: tuple(
            (types == token_type)[..., None].expand(-1, -1, model.lm_head.in_features) for token_type in (1, 2)
        )
    try:
        inputs = {"attention_mask": torch.ones_like(ids), "position_ids": sample.positions[:, None]}
        return model(
            input_ids=shown, use_cache=False, **inputs, **(media_of([sample]) if media is None else media)
        ).logits[0]
    finally:
        hook.remove()
        vars(model.model).pop("get_placeholder_mask", None)


def assert_rows_match(logits, mask, expected):
    for row, real, alone in zip(logits, mask.bool(), expected, strict=True):
        torch.testing.assert_close(row[real], alone, atol=1e-3, rtol=0)


def model_of(family, **options):
    return tiny_model(family, **options).to(DEVICE)


def cache_of(output):
    return next(value for value in output.values() if hasattr(value, "get_seq_length"))
