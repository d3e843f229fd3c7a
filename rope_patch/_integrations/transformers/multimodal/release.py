"""What the installed transformers does with M-RoPE, found by calling its `get_rope_index` on a few tokens."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rope_patch._patching import Unsupported, parameter_names, require
from rope_patch._positions.media import IMAGE, SECONDS, Modality, Vision, blocks_of, to_host
from rope_patch._positions.mrope import mrope_positions
from rope_patch._positions.slots import Tokens, place
from rope_patch._registry import Family

TYPES = "mm_token_type_ids"


class Release:
    def __init__(self, model_class: type, family: Family) -> None:
        self._class, self._video_time = model_class, family.video_time
        self._stock = require(model_class, "get_rope_index")
        self.index_parameters = parameter_names(self._stock, "input_ids", "image_grid_thw", "attention_mask")
        self.reads_types = TYPES in self.index_parameters
        # Where this is False, a text-only forward numbers the columns and ignores the mask.
        self.text_skips_padding = not hasattr(model_class, "compute_3d_position_ids")
        self.stock_is_right = functools.lru_cache(256)(self._stock_is_right)

        positions, delta, expected, expected_delta = self._compare(IMAGE, (1, 4, 6), 1.0, tokens_per_second=1)
        if not torch.equal(positions[..., 1:], expected[..., 1:]) or delta not in (expected_delta, expected_delta - 1):
            raise Unsupported("its get_rope_index places an image in a way that is not known")
        self.pad = int(positions[0, 0, 0])
        self.deltas_count_padding = delta != expected_delta

    def vision(self, config: Any) -> Vision:
        tower = config.vision_config
        return Vision(
            config.image_token_id,
            config.video_token_id,
            getattr(config, "vision_start_token_id", None),
            getattr(config, "vision_end_token_id", None),
            tower.spatial_merge_size,
            self._video_time,
            tower.tokens_per_second if self._video_time == "seconds" else 1,
        )

    def _stock_is_right(self, modality: Modality, grid: tuple[int, ...], seconds: float, rate: float) -> bool:
        try:
            positions, _, expected, _ = self._compare(modality, grid, seconds, rate)
        except Exception:  # the answer only decides on a notice, so it must never stop a run
            return False
        return torch.equal(positions[..., 1:], expected[..., 1:])

    def _compare(
        self, modality: Modality, grid: tuple[int, ...], seconds: float, tokens_per_second: float
    ) -> tuple[Tensor, int, Tensor, int]:
        """Stock's positions and delta, then ours, for a row of one pad, some text and one image or video."""
        vision = Vision(1, 2, 3, 4, 2, self._video_time, tokens_per_second)
        grids, times = torch.tensor([grid], device="cpu"), torch.tensor([seconds], device="cpu")
        blocks = blocks_of(modality, grids.numpy(), vision, times.numpy())
        row = [0, 5] + [token for size in blocks.sizes for token in (3, *[modality.token_type] * size, 4)]
        ids = torch.tensor([row], device="cpu")
        tokens = Tokens(*to_host([ids, ids != 0]))
        expected, expected_delta = mrope_positions(tokens, [place(tokens, blocks, vision)], ids.device)

        model: Any = object.__new__(self._class)
        tower = SimpleNamespace(spatial_merge_size=2, tokens_per_second=tokens_per_second)
        config = SimpleNamespace(image_token_id=1, video_token_id=2, vision_start_token_id=3, vision_config=tower)
        vars(model)["config"] = config
        arguments = {"attention_mask": (ids != 0).long(), modality.grids: grids, TYPES: ids * (ids < 3)}
        if modality is not IMAGE:
            arguments[SECONDS] = times
        known = {name: value for name, value in arguments.items() if name in self.index_parameters}
        positions, delta = self._stock(model, input_ids=ids, **known)
        return positions, int(delta), expected[1:], int(expected_delta)
