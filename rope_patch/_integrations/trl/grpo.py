"""GRPOTrainer on vision data. Positions are the model's business; this gives it what only the trainer knows."""

from types import ModuleType
from typing import Any

from rope_patch import _hints
from rope_patch._batch.arguments import TYPES
from rope_patch._integrations.transformers.vision import processor
from rope_patch._integrations.trl.rows import images_of, note_rows_with_none
from rope_patch._patching import Ledger, parameter_names, require
from rope_patch._patching.ledger import Function


def install(module: ModuleType, ledger: Ledger) -> None:
    trainer = require(module, "GRPOTrainer")
    require(trainer, "_generate_and_score_completions")
    require(trainer, "_get_per_token_logps_and_entropies")
    ledger.wrap(trainer, "_generate_and_score_completions", accept_rows_without_images)
    ledger.wrap(trainer, "_get_per_token_logps_and_entropies", score_completions_as_text)
    # Older releases compute Liger's loss from here.
    if hasattr(trainer, "_get_last_hidden_state"):
        ledger.wrap(trainer, "_get_last_hidden_state", score_completions_as_text)


def accept_rows_without_images(original: Function) -> Function:
    def generate_and_score(self: Any, inputs: list[dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
        if processor.is_patched(self.processing_class):
            inputs = _with_image_lists(inputs, distributed=self.accelerator.num_processes > 1)
        return original(self, inputs, *args, **kwargs)

    return generate_and_score


def _with_image_lists(rows: list[dict[str, Any]], distributed: bool) -> list[dict[str, Any]]:
    from accelerate.utils import gather_object

    images = [images_of(row) for row in rows]
    here = any(images) or any(_shows_an_image(row.get("prompt")) for row in rows)
    if distributed and any(gather_object([here])) and not here:
        # TRL gathers images only on ranks where some row's list is not `[]`, and those then wait for the rest.
        return [{**row, "images": ()} for row in rows]
    if note_rows_with_none(rows):
        return [{**row, "images": own} for row, own in zip(rows, images, strict=True)]
    return rows


def _shows_an_image(prompt: Any) -> bool:
    contents = (message.get("content") for message in prompt) if isinstance(prompt, list) else ()
    return any(part.get("type") == "image" for content in contents if isinstance(content, list) for part in content)


def score_completions_as_text(original: Function) -> Function:
    names = parameter_names(original, "input_ids", "logits_to_keep")

    def score(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(names, args, strict=False), **kwargs)
        if TYPES in kwargs and TYPES not in names and _derives_token_types(self.model):
            del kwargs[TYPES]
        with _hints.given(prompt_columns=inputs["input_ids"].shape[1] - inputs["logits_to_keep"]):
            return original(self, *args, **kwargs)

    return score


def _derives_token_types(model: Any) -> bool:
    return any(hasattr(getattr(type(module), "get_rope_index", None), "_rope_patch_site") for module in model.modules())
