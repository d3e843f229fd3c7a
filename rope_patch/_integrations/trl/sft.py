"""SFTTrainer's vision collator takes rows with no image."""

from types import ModuleType
from typing import Any

from rope_patch._integrations.transformers.vision import processor
from rope_patch._integrations.trl.rows import images_of, note_rows_with_none
from rope_patch._patching import Ledger, NotNeeded, require
from rope_patch._patching.ledger import Function


def install(module: ModuleType, ledger: Ledger) -> None:
    trainer = require(module, "SFTTrainer")
    collator = getattr(module, "DataCollatorForVisionLanguageModeling", None)
    if collator is None:
        raise NotNeeded("this TRL has no collator for images")
    require(collator, "torch_call")
    ledger.wrap(collator, "torch_call", _accept_rows_without_images)
    require(trainer, "_set_signature_columns_if_needed")
    ledger.wrap(trainer, "_set_signature_columns_if_needed", _keep_the_image_column)


def _keep_the_image_column(original: Function) -> Function:
    """Older releases know a vision dataset by its `image` column, and then drop that column as unused."""

    def set_columns(self: Any) -> None:
        original(self)
        columns = self._signature_columns
        if "images" in columns and "image" not in columns and processor.is_patched(self.processing_class):
            self._signature_columns = [*columns, "image"]

    return set_columns


def _accept_rows_without_images(original: Function) -> Function:
    def collate(self: Any, examples: list[dict[str, Any]]) -> Any:
        if not processor.is_patched(self.processor) or ("image" in examples[0]) == ("images" in examples[0]):
            return original(self, examples)
        note_rows_with_none(examples)
        others = [{key: value for key, value in row.items() if key != "image"} for row in examples]
        return original(self, [{**rest, "images": images_of(row)} for rest, row in zip(others, examples, strict=True)])

    return collate
