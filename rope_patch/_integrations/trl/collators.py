"""Gives the collators of SFTTrainer, DPOTrainer and KTOTrainer each row's images and videos."""

import contextlib
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

from rope_patch._errors import RopePatchError
from rope_patch._integrations.transformers.vision import processor
from rope_patch._integrations.trl import packing, paligemma, rows, scan, videos
from rope_patch._integrations.trl.models import replaced_by_unsloth, takes_only_images
from rope_patch._models import FAMILIES, with_vision
from rope_patch._models.adapters import ADAPTERS
from rope_patch._patching import Function, Ledger, NotNeeded, argument_binder, require
from rope_patch._patching.engine import engine
from rope_patch._reporting import notices

_COLLATORS = {
    "SFTTrainer": "DataCollatorForVisionLanguageModeling",
    "DPOTrainer": "DataCollatorForVisionPreference",
    "KTOTrainer": "DataCollatorForVisionUnpairedPreference",
}


def install(name: str, module: ModuleType, ledger: Ledger) -> None:
    trainer, collator = require(module, name), getattr(module, _COLLATORS[name], None)
    if trainer.__base__.__name__ == name:
        raise NotNeeded(f"this class only passes its arguments on to the one in {trainer.__base__.__module__}")
    if collator is not None:
        require(collator, "torch_call")
        ledger.wrap(collator, "torch_call", _collate_with_media)
        require(trainer, "_set_signature_columns_if_needed")
        ledger.wrap(trainer, "_set_signature_columns_if_needed", keep_media_columns)
    if reason := replaced_by_unsloth(name, module):
        ledger.note(f"{reason}, so the dataset's media are left to it")
    else:
        ledger.wrap(trainer, "__init__", partial(_init_for_media, name, collator is not None))
        if name == "SFTTrainer":
            ledger.around(trainer, "compute_loss", packing.marking_packed_batches)
        if collator is None:
            ledger.note("this release has no collator for images, so they are refused")


def keep_media_columns(original: Function) -> Function:
    def set_columns(self: Any) -> None:
        original(self)
        if "images" in (columns := self._signature_columns) and processor.is_patched(self.processing_class):
            self._signature_columns = list(dict.fromkeys([*columns, *rows.MEDIA_COLUMNS]))

    return set_columns


def can_gather_media(own: Any, examples: list[dict[str, Any]]) -> bool:
    """Whether the plugin gathers these rows' media. Outside the M-RoPE families, rows with videos are left to TRL."""
    if processor.is_patched(own):
        return True
    return takes_only_images(own) and not any("video" in rows.kinds_in(example) for example in examples)


def _collate_with_media(original: Function) -> Function:
    def collate(self: Any, examples: list[dict[str, Any]]) -> Any:
        if not can_gather_media(self.processor, examples):
            return original(self, examples)
        normal = rows.normalise([rows.with_preferred_images(self, example) for example in examples])
        paligemma.require_images(self.processor, normal)
        if (collator := paligemma.accepting_completions(self)) is not self:
            normal = paligemma.with_end_tokens(self.processor, normal)
        with processor.with_videos(self.processor, videos.decode(self.processor, normal)):
            batch = original(collator, [{key: row[key] for key in row if key != "image"} for row in normal])
        # The Idefics3 processor of transformers 5.5 drops the text-only rows at the end of a batch.
        if len(batch.get("input_ids", examples)) < len(examples):
            raise RopePatchError(
                f"{type(self.processor).__name__} returned {len(batch['input_ids'])} rows for {len(examples)} samples. "
                "Upgrade transformers, or take the rows with no image out of the dataset."
            )
        return batch

    return collate


def _init_for_media(name: str, has_collator: bool, original: Function) -> Function:
    bind = argument_binder(original, "model", "args", "train_dataset", "data_collator", "processing_class")

    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        given = bind(args, kwargs)
        dataset, settings = given.get("train_dataset"), given.get("args")
        kinds = _kinds_to_gather(given, has_collator)
        first = scan.first_row(dataset) if kinds else {}
        has_image_column = "image" in first or "images" in first
        # Token ids and a formatting function both say that the user has made the samples' text.
        is_text = not first or "input_ids" in first or given.get("formatting_func") is not None
        if not (has_image_column and has_collator) and (
            is_text or not scan.holds([dataset, given.get("eval_dataset")], kinds)
        ):
            return original(self, *args, **kwargs)
        if not has_collator:
            raise RopePatchError(
                f"The dataset has images or videos, and this release's {name} would train without their pixels. "
                "Upgrade TRL: 1.15 takes both."
            )
        if not has_image_column:
            also = "videos, and those in messages" if "video" in kinds else "images in messages too"
            message = f"{name} looks for media only in an image column. It now takes {also}."
            notices.repaired("unseen_media", message)
            given["train_dataset"] = _example_dataset(dataset, first)
        flat = name == "SFTTrainer" and packing.is_asked_for(settings)
        with packing.hidden_from_trl(settings) if flat else contextlib.nullcontext():
            original(self, **given)
        if not has_image_column:
            self.train_dataset = dataset
        if flat:
            packing.set_up(self)

    return init


def _kinds_to_gather(given: Mapping[str, Any], has_collator: bool) -> tuple[str, ...]:
    """The kinds of media that the plugin gives to TRL's own collator, if the trainer is going to use it."""
    if given.get("train_dataset") is None or given.get("data_collator") is not None:
        return ()
    # The older DPOTrainer has no such collator, and takes the images of models like LLaVA in its own way.
    images = ("image",) if has_collator else ()
    if (own := given.get("processing_class")) is not None:
        return rows.KINDS if processor.is_patched(own) else images if takes_only_images(own) else ()
    if isinstance(model := given.get("model"), str):
        from transformers import PretrainedConfig

        options = getattr(given.get("args"), "model_init_kwargs", None) or {}
        model_type = PretrainedConfig.get_config_dict(model, **options)[0].get("model_type")
    else:
        model_type = getattr(getattr(model, "config", None), "model_type", None)
    served = with_vision(
        family for family in FAMILIES.values() if family.name in (engine.settings.families or FAMILIES)
    )
    if model_type in served:
        return () if "vision_processor" in engine.settings.skip else rows.KINDS
    return images if model_type in ADAPTERS and engine.settings.families is None else ()


def _example_dataset(dataset: Any, first: Mapping[str, Any]) -> Any:
    """A one-row dataset with an `images` column. TRL recognises a vision dataset by its first row alone."""
    from datasets import Dataset, IterableDataset

    message = {"role": "user", "content": ""}
    row = {key: [message] if isinstance(first[key], list) else "" for key in rows.MESSAGE_COLUMNS if key in first}
    example = Dataset.from_list([{**dict.fromkeys(first), **row, "images": []}])
    return example.to_iterable_dataset() if isinstance(dataset, IterableDataset) else example
