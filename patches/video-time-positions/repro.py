"""The time positions of a video with two frames a second."""

import inspect

import torch

from rope_patch.testing import tiny_model

model = tiny_model("qwen2_5_vl").model
start, video, end = model.config.vision_start_token_id, model.config.video_token_id, model.config.vision_end_token_id
ids = torch.tensor([[7, start, *[video] * 12, end]])
inputs = {"video_grid_thw": torch.tensor([[3, 4, 4]]), "second_per_grid_ts": torch.tensor([0.5])}
if "mm_token_type_ids" in inspect.signature(model.get_rope_index).parameters:
    inputs["mm_token_type_ids"] = 2 * (ids == video)

positions, _ = model.get_rope_index(ids, **inputs)
times = positions[0, 0, 2::4].tolist()
assert times == [2, 3, 4, 5], f"wrong time positions: {times}"
