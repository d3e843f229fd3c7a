"""Lets TRL's collators tokenize completions for PaliGemma, whose processor needs an image in every call."""

from collections.abc import Sequence
from typing import Any

from rope_patch._errors import RopePatchError
from rope_patch._integrations.trl.rows import Row
from rope_patch._models import adapters
from rope_patch._patching.views import View, shallow_copy
from rope_patch._reporting import notices


def is_its_processor(processor: Any) -> bool:
    return any(base.__name__ == "PaliGemmaProcessor" for base in type(processor).__mro__)


def require_images(processor: Any, rows: Sequence[Row]) -> None:
    if is_its_processor(processor) and not all(row["images"] for row in rows):
        raise RopePatchError(
            "A row of the dataset has no image, and PaliGemma's processor needs one in every sample. Filter out the "
            "text-only rows."
        )


def with_end_tokens(processor: Any, rows: Sequence[Row]) -> list[dict[str, Any]]:
    """End each plain-string completion as the processor's `suffix` does. A chat template ends its own turns."""
    end, keys = processor.tokenizer.eos_token, ("completion", "chosen", "rejected")
    return [
        {**row, **{key: row[key].removesuffix(end) + end for key in keys if isinstance(row.get(key), str)}}
        for row in rows
    ]


def accepting_completions(collator: Any) -> Any:
    """Return the collator, or for PaliGemma a copy whose processor also takes text alone."""
    own = collator.processor
    return shallow_copy(collator, processor=_WithCompletions(own)) if is_its_processor(own) else collator


class _WithCompletions(View):
    """Every prompt has an image, so text alone is a completion. It gets the token type of the processor's `suffix`."""

    def __call__(self, images: Any = None, text: Any = None, **options: Any) -> Any:
        if images is not None:
            output = self._target(images=images, text=text, **options)
            # These labels cover only the prompts, and DPO and KTO would pass them to the model.
            output.pop("labels", None)
            return output
        if not adapters.masks_follow_token_types():
            raise RopePatchError(
                "PaliGemma cannot train on separate prompts and completions with this transformers release, whose "
                "attention mask may let it see its own answer. Upgrade transformers to 5.17 or later."
            )
        notices.repaired(
            "separate_completions",
            "PaliGemma's processor refuses text without an image, so its tokenizer encodes the completions. Attention "
            "is bidirectional in the prompt and causal in the completion.",
        )
        output = self.tokenizer(text, **options)
        output["token_type_ids"] = output["attention_mask"].clone()
        return output
