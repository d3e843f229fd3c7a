"""Gives each row of GRPO and RLOO its own prompt and images, for the vision models without M-RoPE."""

import contextlib
import sys
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from torch import Tensor

from rope_patch._batch.arguments import TYPES
from rope_patch._batch.host import to_host
from rope_patch._batch.media import IMAGE
from rope_patch._integrations.trl.models import takes_only_images
from rope_patch._models import adapters
from rope_patch._models.adapters import IMAGES_PER_ROW, Item, MediaAdapter
from rope_patch._patching import Function, parameter_names
from rope_patch._reporting import notices

# In a batch: for each row, a list with the tensors of each of its images or tiles. TRL shuffles it like any list.
KEY = "row_images"


def tokenizing_for_other_processors(original: Function) -> Function:
    def tokenize_prompts(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if not takes_only_images(self.processing_class):
            return result
        ids, images, fields = result
        # PaliGemma's processor adds labels, which generation has no use for, and which TRL cannot pad.
        fields = {key: value for key, value in fields.items() if key != "labels"}
        if any(padding := _padding_in(ids, self.processing_class.tokenizer)):
            notices.repaired(
                "padded_prompts",
                "this processor pads by default, and TRL would have taken the padding for a part of the prompts. It is "
                "removed.",
            )
            on_left = self.processing_class.tokenizer.padding_side == "left"
            kept = [slice(count, None) if on_left else slice(len(ids[0]) - count) for count in padding]
            ids = [row[columns] for row, columns in zip(ids, kept, strict=True)]
            for key in fields.keys() & {TYPES, "token_type_ids"}:
                fields[key] = [row[columns] for row, columns in zip(fields[key], kept, strict=True)]
        # TRL writes None for the images of a text-only row, and processors take only an empty list.
        return ids, images and [row or [] for row in images], fields

    return tokenize_prompts


def _padding_in(ids: list[list[int]], tokenizer: Any) -> list[int]:
    """Each row's count of padding tokens, if all rows are padded to the longest. Gemma 4's processor does that."""
    step = 1 if tokenizer.padding_side == "left" else -1
    counts = [len(list(takewhile(lambda token: token == tokenizer.pad_token_id, row[::step]))) for row in ids]
    return counts if len(set(map(len, ids))) == 1 and not all(counts) else []


def are_uneven(batch: Mapping[str, Any]) -> bool:
    """Whether the batch has pixels, and some row has no image, or several images or tiles."""
    pixels, counts = batch.get(IMAGE.pixels), batch.get("num_images")
    return isinstance(pixels, Tensor) and counts is not None and list(counts) != [1] * len(pixels)


def by_row_of(model: Any, adapter: MediaAdapter, batch: Mapping[str, Any], ids: Tensor) -> list[list[Item]] | None:
    """Each row's images or tiles, or None if that would take a guess."""
    joining = adapters.find(model)[0]
    (placeholders,) = to_host([ids.eq(adapters.image_token(joining)).sum(1)])
    counts = batch.get("num_images")
    # TRL drops the argument that tells LLaVA-OneVision which images share a row.
    groups = counts if IMAGES_PER_ROW in parameter_names(type(joining).forward) else None
    return adapter.by_row({**batch, IMAGES_PER_ROW: groups}, IMAGE, counts, placeholders)


def with_row_images(model: Any, adapter: MediaAdapter, batch: dict[str, Any]) -> dict[str, Any]:
    """Return the batch with a list of each row's images, unless TRL would split its pixel tensors correctly."""
    # With tools, the completions may have images too.
    if not are_uneven(batch) or "tool_mask" in batch:
        return batch
    if (by_row := by_row_of(model, adapter, batch, batch["prompt_ids"])) is None or _trl_splits_correctly(
        adapter, batch, by_row
    ):
        return batch
    notices.repaired(
        "images_per_row", "the rows differ in their number of images or tiles, so each now keeps its own pixels."
    )
    return {**{key: value for key, value in batch.items() if key not in adapters.IMAGE_KEYS}, KEY: by_row}


def _trl_splits_correctly(adapter: MediaAdapter, batch: dict[str, Any], by_row: list[list[Item]]) -> bool:
    """A micro-batch of text-only rows would get empty pixel tensors, so the answer is no if there is such a row."""
    with contextlib.suppress(RuntimeError, ValueError):
        pixels = sys.modules["trl.trainer.utils"].split_pixel_values_by_grid(batch)[IMAGE.pixels]
        if adapter.padded_rows:
            return isinstance(pixels, Tensor) and all(by_row)
        lengths = [sum(len(item[IMAGE.pixels]) for item in row) for row in by_row]
        return isinstance(pixels, list) and all(by_row) and list(map(len, pixels)) == lengths
    return False
