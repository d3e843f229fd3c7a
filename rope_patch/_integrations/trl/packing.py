"""Implements SFT's `packing` and `padding_free` for vision data, by concatenating the samples of TRL's collator."""

import bisect
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import pad

from rope_patch._batch.arguments import TYPES
from rope_patch._errors import RopePatchError
from rope_patch._forward import context
from rope_patch._integrations.transformers.vision import processor
from rope_patch._integrations.trl import lengths
from rope_patch._integrations.trl.models import adapter_of, multimodal_model, takes_only_images
from rope_patch._patching import origin
from rope_patch._patching.engine import engine

# Samples are packed this many at a time, which keeps the time linear and wastes at most one pack among them.
_WINDOW = 4096
_NEEDS_PATCHES = (
    "Packing images needs the patches 'packing' and either 'vision_adapters' or both 'multimodal_positions' and "
    "'vision_processor', and one is not active for this model in this process. print(rope_patch.status()) says whether "
    "the model is covered. Set packing=False and padding_free=False, or let rope_patch.apply() install them."
)


def is_asked_for(settings: Any) -> bool:
    return bool(getattr(settings, "packing", False) or getattr(settings, "padding_free", False))


@contextlib.contextmanager
def hidden_from_trl(settings: Any) -> Iterator[None]:
    """TRL refuses both settings for vision data. Without them it builds the collator that `set_up` starts from."""
    if settings.packing and settings.max_length is None:
        raise RopePatchError("packing=True fills rows up to max_length, which is None. Set SFTConfig's max_length.")
    if settings.packing and settings.packing_strategy == "wrapped":
        raise RopePatchError("packing_strategy='wrapped' would cut samples inside their images. Use 'bfd'.")
    asked = settings.packing, settings.padding_free
    settings.packing = settings.padding_free = False
    try:
        yield
    finally:
        settings.packing, settings.padding_free = asked


def set_up(trainer: Any) -> None:
    from datasets import Dataset

    settings = trainer.args
    adapter = adapter_of(trainer.model)
    if adapter is None or not _keeps_samples_apart(trainer.model):
        raise RopePatchError(_NEEDS_PATCHES)
    whole = replace(trainer.data_collator, max_length=None, pad_to_multiple_of=None)
    types = adapter.token_types if adapter.bidirectional else None
    trainer.data_collator = PaddingFreeCollator(whole, settings.max_length, settings.pad_to_multiple_of, types)
    trainer.padding_free = True

    def prepare(dataset: Any, name: str, pack: bool) -> Any:
        if isinstance(dataset, Mapping):
            return {key: prepare(split, key, pack) for key, split in dataset.items()}
        if dataset is not None and pack and not isinstance(dataset, Dataset):
            raise RopePatchError(
                f"Packing images needs the length of every sample, and the {name} dataset is a "
                f"{type(dataset).__name__}. Load it as a datasets.Dataset, or set padding_free=True instead."
            )
        if not isinstance(dataset, Dataset) or settings.max_length is None:
            return dataset
        samples = trainer._remove_unused_columns(dataset)
        with settings.main_process_first(desc="measuring samples"):
            sizes = lengths.measure(samples, whole, name, settings.dataset_num_proc)
        if too_long := [row for row, size in enumerate(sizes) if size > settings.max_length]:
            raise RopePatchError(
                f"Row {too_long[0]} of the {name} dataset has {sizes[too_long[0]]} tokens, and max_length is "
                f"{settings.max_length}. Samples with images are not truncated: raise SFTConfig's max_length to "
                f"{max(sizes)}, use smaller images, or filter out the rows that are too long ({len(too_long)} in all)."
            )
        order = list(range(len(sizes)))
        if getattr(settings, "shuffle_dataset", False):
            order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(settings.seed)).tolist()
        return Packs(samples, best_fit(sizes, order, settings.max_length)) if pack else dataset

    trainer.train_dataset = prepare(trainer.train_dataset, "train", settings.packing)
    pack_eval = settings.packing if settings.eval_packing is None else settings.eval_packing
    trainer.eval_dataset = prepare(trainer.eval_dataset, "eval", pack_eval and settings.max_length is not None)


def marking_packed_batches(trainer: Any, arguments: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    return context.updated(packed_by_plugin=isinstance(trainer.data_collator, PaddingFreeCollator))


def _keeps_samples_apart(model: torch.nn.Module) -> bool:
    """Whether the family's own packing patch is active, or the one for every architecture."""
    modules = (origin(type(multimodal_model(model)).forward), "transformers.modeling_utils")
    return any(("packing", module) in engine.active for module in modules)


def best_fit(sizes: Sequence[int], order: Sequence[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing: each row, the longest first, goes to the fullest pack that has room for it."""
    packs: list[list[int]] = []
    for start in range(0, len(order), _WINDOW):
        free_space: list[tuple[int, int]] = []
        for row in sorted(order[start : start + _WINDOW], key=lambda row: -sizes[row]):
            if (index := bisect.bisect_left(free_space, (sizes[row], 0))) == len(free_space):
                free_space.append((capacity, len(packs)))
                packs.append([])
            space, pack = free_space.pop(index)
            packs[pack].append(row)
            bisect.insort(free_space, (space - sizes[row], pack))
    return packs


class Packs(torch.utils.data.Dataset[list[Any]]):
    """Each item is a list of the dataset's rows, which are loaded only when it is accessed."""

    def __init__(self, samples: Any, packs: list[list[int]]) -> None:
        self.samples, self.packs = samples, packs

    def __len__(self) -> int:
        return len(self.packs)

    def __getitem__(self, index: int) -> list[Any]:
        return [self.samples[row] for row in self.packs[index]]


@dataclass
class PaddingFreeCollator:
    """Collates rows or packs into a single row, with position ids that restart at each sample."""

    padded: Any
    max_length: int | None
    pad_to_multiple_of: int | None
    # The argument that marks bidirectional spans. Any other model finds its images by their ids.
    token_types: str | None = None

    def __call__(self, examples: list[Any]) -> dict[str, Any]:
        if not (processor.is_patched(self.padded.processor) or takes_only_images(self.padded.processor)):
            raise RopePatchError(_NEEDS_PATCHES)
        batch = dict(self.padded([row for pack in examples for row in (pack if isinstance(pack, list) else [pack])]))
        attention_mask = batch.pop("attention_mask").bool()
        if self.max_length is not None and (longest := attention_mask.sum(1).max(0)).values > self.max_length:
            raise RopePatchError(
                f"Row {int(longest.indices)} of a batch has {int(longest.values)} tokens, and max_length is "
                f"{self.max_length}. Images cannot be truncated, so raise SFTConfig's max_length or set it to None."
            )
        types = batch.get(self.token_types or "")
        batch = {key: value for key, value in batch.items() if key not in (TYPES, "token_type_ids")}
        positions = (attention_mask.cumsum(1) - 1)[attention_mask]
        # Padding becomes one more sample. A sample's first token must not be predicted from the previous sample.
        extra = -len(positions) % (self.pad_to_multiple_of or 1)
        flat = {
            "input_ids": pad(
                batch["input_ids"][attention_mask], (0, extra), value=self.padded.processor.tokenizer.pad_token_id
            ),
            "labels": pad(batch["labels"][attention_mask].masked_fill(positions == 0, -100), (0, extra), value=-100),
            "position_ids": torch.cat([positions, torch.arange(extra)]),
        }
        if self.token_types is not None and types is not None:
            flat[self.token_types] = pad(types[attention_mask], (0, extra))
        return batch | {key: row[None] for key, row in flat.items()}
