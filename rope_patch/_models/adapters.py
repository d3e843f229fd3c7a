"""The media adapter, which says for a vision model which pixels belong to which row, and the models that have one.

An item is one image, tile, video or audio clip, held as the model's arguments for it alone. `split_batch`, `check`,
prefix sharing and the trainers all take a batch apart into items here.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch import placeholders
from rope_patch._batch.arguments import TYPES, Arguments
from rope_patch._batch.host import Array, to_host
from rope_patch._batch.media import AUDIO, IMAGE, MediaSpec, Modality
from rope_patch._errors import RopePatchError
from rope_patch._models import all_families, backbones
from rope_patch._patching.ledger import is_ours, layers

Item = dict[str, Any]

# Besides its grid, these arguments give an image's size, on which its number of tokens depends.
_SIZES = ("image_sizes", "image_position_ids", "spatial_shapes", "image_merge_sizes")
IMAGES_PER_ROW = "batch_num_images"
IMAGE_KEYS = (*IMAGE.keys, "high_res_pixel_values", "pixel_mask", "pixel_attention_mask", IMAGES_PER_ROW, *_SIZES)


@dataclass(frozen=True)
class MediaAdapter:
    """By default, as in LLaVA and Qwen-VL, the features of each item replace the next placeholders, in order."""

    # Whether the pixels are ``[rows, tiles, ...]``, padded with tiles of zeros.
    padded_rows: bool = False
    # Whether tokens attend both ways within each image, or within the whole prompt. Token types mark those spans.
    bidirectional: Literal["images", "prefix"] | None = None
    token_types: str = "token_type_ids"
    # The token whose embedding a placeholder has if it gets no feature.
    embedded_as: Literal["itself", "padding", "token 0"] = "itself"
    # For an M-RoPE family: how its grids give each item's span of placeholders, and their positions.
    mrope: MediaSpec | None = None

    def keys(self, modality: Modality) -> tuple[str, ...]:
        """The arguments that hold or describe this modality's items."""
        return IMAGE_KEYS if modality is IMAGE and self.mrope is None else modality.keys

    def split(self, arguments: Arguments, modality: Modality = IMAGE, grids: Array | None = None) -> list[Item] | None:
        """Return the items in the order of their placeholders, or None if the tensors have an unknown layout.

        Args:
            grids: The host's copy of the modality's grids, which saves a sync.
        """
        values = {key: value for key in self.keys(modality) if (value := arguments.get(key)) is not None}
        leading = values.get(modality.pixels, values.get(modality.grids))
        if leading is None or not all(isinstance(values[key], Tensor) for key in values.keys() - modality.keys[1:]):
            return None
        if self.padded_rows and modality is IMAGE:
            if leading.ndim != 5 or any(value.shape[:2] != leading.shape[:2] for value in values.values()):
                return None
            tiles = zip(*_filled_tiles(leading).nonzero(), strict=True)
            return [{key: value[row, tile][None, None] for key, value in values.items()} for row, tile in tiles]
        # LLaVA-OneVision cuts an image into tiles only if it is alone in its row, which is also its default.
        if IMAGES_PER_ROW in values and values.pop(IMAGES_PER_ROW).max() > 1:
            return None
        # With a grid, the pixels have one row for each patch. Every other argument has one for each item.
        lengths = [1] * len(leading)
        if modality is not AUDIO and (grids is not None or modality.grids in values):
            lengths = (to_host([values[modality.grids]])[0] if grids is None else grids).prod(-1).tolist()
        pieces = {key: _unbind(value) for key, value in values.items() if key != modality.pixels}
        if modality.pixels in values:
            pieces[modality.pixels] = leading.split(lengths) if sum(lengths) == len(leading) else ()
        if any(len(parts) != len(lengths) for parts in pieces.values()):
            return None
        return [dict(zip(pieces, parts, strict=True)) for parts in zip(*pieces.values(), strict=True)]

    def select(self, arguments: Arguments, modality: Modality, indices: Iterable[int], grids: Array) -> Item:
        """Return the modality's arguments for the items with these indices. They are empty if there are no indices."""
        if (items := self.split(arguments, modality, grids)) is None:
            raise RopePatchError(
                f"The {modality.name}s cannot be separated, because the lengths of {', '.join(modality.keys)} do not "
                "agree. Pass them as the processor returns them."
            )
        given = (key for key in self.keys(modality) if arguments.get(key) is not None)
        return join(items[index] for index in indices) or {key: arguments[key][:0] for key in given}

    def by_row(
        self, arguments: Arguments, modality: Modality = IMAGE, counts: Any = None, tokens: Any = None
    ) -> list[list[Item]] | None:
        """Return each row's items, or None if that would take a guess.

        Args:
            counts: How many images, videos or audio clips each row has, if that is known.
            tokens: How many of the modality's placeholders each row has, if that is known.
        """
        groups = arguments.get(IMAGES_PER_ROW) if modality is IMAGE else None
        if (
            items := self.split(arguments if groups is None else {**arguments, IMAGES_PER_ROW: None}, modality)
        ) is None:
            return None
        if groups is not None:
            # LLaVA-OneVision must know which images were processed together. The first of them carries their count.
            groups = [int(count) for count in groups if count]
            if sum(groups) != len(items):
                return None
            carried = ([] if index else [count] for count in groups for index in range(count))
            for item, own in zip(items, carried, strict=True):
                item[IMAGES_PER_ROW] = item[IMAGE.pixels].new_tensor(own, dtype=torch.long)
        if counts is None and tokens is None and self.padded_rows:
            counts = _filled_tiles(arguments[IMAGE.pixels]).sum(1)
        if counts is None or sum(counts) != len(items):
            (grids,), has_any = to_host([arguments.get(modality.grids)]), counts if tokens is None else tokens
            # The placeholders are in proportion to the grids, unless the items differ in some other size.
            is_uniform = all(torch.equal(item[key], items[0][key]) for item in items for key in _SIZES if key in item)
            rows, counts = 0 if has_any is None else np.count_nonzero(has_any), None
            if groups and rows == len(groups):
                counts = np.zeros(len(has_any), int)
                counts[np.flatnonzero(has_any)] = groups
            elif rows and rows in (1, len(items)) and (grids is None or not is_uniform):
                # Either one row has all the items, or each row with placeholders has one.
                counts = np.minimum(has_any, 1) * (len(items) // rows)
            elif tokens is not None and is_uniform and len(set(groups or ())) < 2:
                counts = items_per_row(tokens, np.ones(len(items), int) if grids is None else grids.prod(-1))
        remaining = iter(items)
        return None if counts is None else [list(islice(remaining, int(count))) for count in counts]


def join(items: Iterable[Item]) -> Item:
    """Return the model's arguments for these items. No items give no arguments."""
    items = list(items)
    parts = {key: [item[key] for item in items] for key in (items[0] if items else ())}
    return {key: torch.cat(own) if isinstance(own[0], Tensor) else [*chain(*own)] for key, own in parts.items()}


def items_per_row(tokens: Array, sizes: Array) -> Array | None:
    """Count each row's items, if their placeholders are in proportion to `sizes` and every row has whole items."""
    row_ends, item_ends = tokens.cumsum() * sizes.sum(), sizes.cumsum() * tokens.sum()
    fits = tokens.any() and np.isin(row_ends, [0, *item_ends]).all()
    return np.diff(item_ends.searchsorted(row_ends, "right"), prepend=0) if fits else None


def _unbind(value: Any) -> Sequence[Any]:
    return value.split([1] * len(value)) if isinstance(value, Tensor) else [[part] for part in value]


def _filled_tiles(pixels: Tensor) -> Array:
    return to_host([pixels.flatten(2).any(2)])[0]


# For a batch without a model, or a model without an adapter of its own.
DEFAULT = MediaAdapter()
# The model sweep has tested each of these, which are named by their folders in transformers.
_LIKE_LLAVA = """
    aria aya_vision cohere2_vision deepseek_vl deepseek_vl_hybrid exaone4_5 got_ocr2 hyperclovax_vision_v2 internvl
    janus lfm2_vl lfm3_vl lighton_ocr llava llava_next llava_next_video llava_onevision llava_onevision1_5 minimax_m3_vl
    mistral3 mistral_large4 ovis2 qianfan_ocr video_llama_3 video_llava vipllava
"""
_GEMMA4 = MediaAdapter(bidirectional="images", token_types=TYPES, embedded_as="padding")
ADAPTERS = {
    **dict.fromkeys(_LIKE_LLAVA.split(), DEFAULT),
    **dict.fromkeys(("idefics2", "idefics3", "smolvlm"), MediaAdapter(padded_rows=True)),
    **dict.fromkeys(("kimi_k25", "muse_glimmer"), MediaAdapter(embedded_as="token 0")),
    "gemma3": MediaAdapter(bidirectional="images"),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "paligemma": MediaAdapter(bidirectional="prefix"),
}


def find(model: torch.nn.Module) -> tuple[Any, MediaAdapter | None]:
    """The part of a model that joins its tower to its text model, with its adapter. Both are None if there is none."""
    found = ((part, adapter_of(part)) for part in backbones.around_the_layers(model) if backbones.is_model(part))
    return next((pair for pair in found if pair[1] is not None), (None, None))


def adapter_of(part: Any) -> MediaAdapter | None:
    cls = type(part)
    if not (hasattr(cls, "get_image_features") or hasattr(cls, "get_rope_index")) or text_model_of(part) is None:
        return None
    modules, module = {base.__module__ for base in cls.__mro__}, backbones.own_class(part).__module__
    if family := next((family for family in all_families() if family.media and family.module in modules), None):
        return MediaAdapter(mrope=family.media)
    is_upstream = module.startswith("transformers.models.") and image_token(part) is not None
    return ADAPTERS.get(module.rpartition(".modeling_")[2]) if is_upstream else None


def text_model_of(joining: Any) -> Any:
    return next(filter(backbones.is_backbone, joining.children()), None)


def image_token(model: Any) -> Any:
    return placeholders.tokens_in(model.config).get("image")


def masks_follow_token_types() -> bool:
    """Earlier releases of PaliGemma choose their mask by the labels or the model's mode, whatever the types say."""
    return hasattr(sys.modules["transformers.masking_utils"], "blockwise_overlay")


def is_patched(model_class: Any) -> bool:
    """Whether the class that joins tower and text model has the plugin's forward wrapper."""
    return any(is_ours(layer) and layer._rope_patch_site.live for layer in layers(model_class.forward))
