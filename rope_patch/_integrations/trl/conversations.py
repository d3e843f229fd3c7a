"""Makes SFTTrainer batch whole conversations, where `expand_turns` has written them as one row for each turn."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from rope_patch._batch.arguments import Arguments
from rope_patch._integrations.trl.models import replaced_by_unsloth
from rope_patch._integrations.trl.packing import Packs
from rope_patch._patching import Ledger, NotNeeded, require
from rope_patch._reporting import notices

# The column that names a row's conversation.
COLUMN = "rope_patch_conversation"


def install(module: ModuleType, ledger: Ledger) -> None:
    if reason := replaced_by_unsloth("SFTTrainer", module):
        raise NotNeeded(reason)
    trainer = require(module, "SFTTrainer")
    ledger.around(trainer, "__init__", _noticing_packing, "args", "train_dataset")
    # Evaluation reads the rows in order, so they share their prefixes as they are, and its metrics count rows.
    ledger.around(trainer, "get_train_dataloader", _batching_conversations)


@dataclass
class WholeConversations:
    """Gives a collator the rows of several conversations."""

    collator: Any

    def __call__(self, conversations: list[list[Any]]) -> Any:
        return self.collator([row for conversation in conversations for row in conversation])


@contextlib.contextmanager
def _noticing_packing(trainer: Any, arguments: Arguments) -> Iterator[None]:
    if getattr(arguments.get("args"), "packing", False) and _has_conversations(arguments.get("train_dataset")):
        _say_rows_are_scattered("packing=True", "Use padding_free=True instead")
    yield


@contextlib.contextmanager
def _batching_conversations(trainer: Any, arguments: Arguments) -> Iterator[None]:
    """Only the dataloader sees the conversations. The trainer keeps its dataset of rows and its collator."""
    dataset, collator = trainer.train_dataset, trainer.data_collator
    if _has_conversations(dataset) and _samples_any_dataset(trainer.args):
        conversations: dict[Any, list[int]] = {}
        # The column is read after TRL has shuffled the rows, and dropped those that max_length leaves without labels.
        for row, name in enumerate(dataset.with_format("arrow")[COLUMN].to_pylist()):
            conversations.setdefault(row if name is None else name, []).append(row)
        rows = trainer._remove_unused_columns(dataset, description="Training")
        trainer.train_dataset = Packs(rows, list(conversations.values()))
        trainer.data_collator = WholeConversations(collator)
    try:
        yield
    finally:
        trainer.train_dataset, trainer.data_collator = dataset, collator


def _has_conversations(dataset: Any) -> bool:
    from datasets import Dataset

    return isinstance(dataset, Dataset) and COLUMN in dataset.column_names


def _samples_any_dataset(settings: Any) -> bool:
    """The other samplers measure each item of the dataset, and expect a row."""
    by_length = getattr(settings, "group_by_length", False)
    strategy = getattr(settings, "train_sampling_strategy", "group_by_length" if by_length else "random")
    if not (is_usable := strategy in ("random", "sequential")):
        _say_rows_are_scattered(f"the sampling strategy {strategy!r}", "Use the default strategy")
    return is_usable


def _say_rows_are_scattered(setting: str, advice: str) -> None:
    notices.say_once(
        "scattered_turns",
        f"{setting} arranges rows by their length, so a conversation's turns land in different micro-batches, and its "
        f"history is computed again in each. {advice} to keep them together.",
    )
