"""SFTTrainer's vision collator takes rows with no image."""

from types import ModuleType
from typing import Any

from rope_patch import _notices
from rope_patch._integrations.transformers.multimodal import processor
from rope_patch._integrations.trl.rows import images_of
from rope_patch._patching import Ledger, NotNeeded, require
from rope_patch._patching.ledger import Function


def install(module: ModuleType, ledger: Ledger) -> None:
    require(module, "SFTTrainer")
    collator = getattr(module, "DataCollatorForVisionLanguageModeling", None)
    if collator is None:
        raise NotNeeded("this TRL has no collator for images")
    require(collator, "torch_call")
    ledger.wrap(collator, "torch_call", _accept_rows_without_images)


def _accept_rows_without_images(original: Function) -> Function:
    def collate(self: Any, examples: list[dict[str, Any]]) -> Any:
        if not processor.is_patched(self.processor):
            return original(self, examples)
        if any(row.get("image", row.get("images")) is None for row in examples):
            _notices.repaired("text_only_rows", "some rows have None for their images. They are plain text.")
        others = [{key: value for key, value in row.items() if key != "image"} for row in examples]
        return original(self, [{**rest, "images": images_of(row)} for rest, row in zip(others, examples, strict=True)])

    return collate
