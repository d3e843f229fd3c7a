"""Hooks for the TRL trainers that take little or no media: Reward, OnlineDPO, GKD and GOLD.

They warn about media that the trainer ignores, and mark sampled tokens as text in case one is an image placeholder.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from rope_patch._batch.arguments import IGNORED_LABEL
from rope_patch._forward import context
from rope_patch._integrations.trl import scan
from rope_patch._patching import Ledger, require
from rope_patch._reporting import notices


def install_reward(module: ModuleType, ledger: Ledger) -> None:
    advice = "RewardTrainer leaves out the dataset's images and videos: the reward model learns from the text alone."
    ledger.around(require(module, "RewardTrainer"), "__init__", partial(_warn_of_ignored_media, advice, None))


def install_online_dpo(module: ModuleType, ledger: Ledger) -> None:
    trainer = require(module, "OnlineDPOTrainer")
    advice = (
        "OnlineDPOTrainer takes one image per row, from a column named 'image', and leaves out this dataset's media. "
        "Move them there, or use GRPOTrainer or RLOOTrainer."
    )
    ledger.around(trainer, "__init__", partial(_warn_of_ignored_media, advice, "image"))
    require(trainer, "_forward")
    ledger.around(trainer, "_forward", _completions_as_text, "prompt_ids", "completion_ids")


@contextlib.contextmanager
def _warn_of_ignored_media(advice: str, column: str | None, trainer: Any, arguments: dict[str, Any]) -> Iterator[None]:
    dataset = arguments.get("train_dataset")
    takes_images = dataset is not None and column in scan.first_row(dataset)
    if scan.holds([dataset], ["video"] if takes_images else ["image", "video"]):
        notices.say_once(advice, advice)
    yield


def _completions_as_text(trainer: Any, arguments: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Record where the prompt ends, so that a placeholder in the completion is not taken for an image."""
    prompt_length = arguments["prompt_ids"].shape[1]
    if not arguments.get("vision_inputs"):  # TRL then truncates the prompt to fit
        prompt_length = min(prompt_length, max(trainer.max_length - arguments["completion_ids"].shape[1], 0))
    return context.updated(prompt_length=prompt_length)


def install_distillation(name: str, module: ModuleType, ledger: Ledger) -> None:
    ledger.around(require(module, name), "compute_loss", _labelled_tokens_as_text, "inputs")


def _labelled_tokens_as_text(trainer: Any, arguments: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Treat the labelled tokens as text: on-policy, the student generated them and may have sampled a placeholder."""
    labels = arguments["inputs"].get("labels")
    if labels is None or not getattr(trainer.model.config, "sub_configs", None):
        return contextlib.nullcontext()
    return context.updated(prompt_length=int((labels != IGNORED_LABEL).any(0).int().argmax()))
