"""Qwen2.5-VL's tower, and whole LoRA steps of two vision models, on 8 images of mixed sizes under sdpa."""

from typing import Any

import torch

from benchmarks import hub, models
from benchmarks.harness import Contender, Results, patched, wall_times

GRIDS = [[1, 36, 36], [1, 48, 64], [1, 40, 28], [1, 64, 64]] * 2
TEXT_TOKENS = 128


def batch(config: Any) -> dict[str, torch.Tensor]:
    """One image and a short text to a row, padded on the right."""
    grids = torch.tensor(GRIDS)
    rows = [
        torch.tensor([config.vision_start_token_id, *[config.image_token_id] * tokens, *range(1, TEXT_TOKENS)])
        for tokens in (grids.prod(1) // 4).tolist()
    ]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    image = ids == config.image_token_id
    pixels = torch.randn(int(grids.prod(1).sum()), 6 * config.vision_config.patch_size**2, dtype=torch.bfloat16)
    inputs = {
        "input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(image | (ids == 0), -100),
        "mm_token_type_ids": image.int(), "pixel_values": pixels, "image_grid_thw": grids,
    }  # fmt: skip
    return {name: tensor.cuda() for name, tensor in inputs.items()}


def time_tower(results: Results, tower: Any, inputs: dict[str, torch.Tensor]) -> None:
    def features() -> Any:
        return tower(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output

    passes = {
        "forward": torch.no_grad()(features),
        "forward and backward": lambda: features().float().mean().backward(),
    }
    for name, run in passes.items():
        figures = wall_times({"unpatched": Contender(run), "rope_patch": Contender(run, patched)}, 3)
        results.add(f"Qwen2.5-VL tower, {len(inputs['pixel_values']):,} patches, {name}", figures)
    tower.zero_grad()


def time_step(results: Results, name: str, model: Any, inputs: dict[str, torch.Tensor]) -> None:
    tuned = models.with_lora(model, exclude_modules=r".*visual.*")

    def run() -> None:
        tuned(**inputs, use_cache=False).loss.backward()

    results.add(f"{name}, LoRA step, 8 images", wall_times(hub.with_and_without(model, run), 3))


def main() -> None:
    results = Results("vision")
    for name, config in (("Qwen2.5-VL-3B", models.qwen2_5_vl()), ("Qwen3-VL-2B", models.qwen3_vl())):
        model, inputs = hub.bind(models.build(config)), batch(config)
        if config.model_type == "qwen2_5_vl":
            time_tower(results, model.model.visual, inputs)
        time_step(results, name, model, inputs)


if __name__ == "__main__":
    main()
