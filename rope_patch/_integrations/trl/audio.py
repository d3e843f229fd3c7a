"""Refuses a dataset with audio in the trainers that would fail on it, or train without it."""

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from torch.utils.data import IterableDataset

from rope_patch._errors import RopePatchError
from rope_patch._integrations.trl import rows
from rope_patch._patching import Ledger, NotNeeded, require
from rope_patch._reporting import notices


def install(name: str, module: ModuleType, ledger: Ledger) -> None:
    if (trainer := require(module, name)).__name__ != name:
        raise NotNeeded("Unsloth has its own copy of this trainer")
    if "audio" in inspect.getsource(module):
        raise NotNeeded(f"this release's {name} handles audio itself")
    ledger.around(trainer, "__init__", partial(_refuse_audio, trainer))


@contextlib.contextmanager
def _refuse_audio(trl_class: type, trainer: Any, arguments: dict[str, Any]) -> Iterator[None]:
    # A subclass, a collator or a formatting function may load the audio by itself.
    is_left_to_trl = type(trainer) is trl_class and not any(map(arguments.get, ("data_collator", "formatting_func")))
    takes_audio = hasattr(arguments.get("processing_class"), "audio_token") or hasattr(
        getattr(arguments.get("model"), "config", None), "audio_config"
    )
    if is_left_to_trl and takes_audio and (dataset := arguments.get("train_dataset")) is not None:
        _look_at_first_row(trl_class.__name__, dataset)
    yield


def _look_at_first_row(name: str, dataset: Any) -> None:
    advice = (
        "Use SFTTrainer with a data_collator that returns the audio features, "
        'and dataset_kwargs={"skip_prepare_dataset": True}.'
    )
    # Reading a stream could use up a row.
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        notices.say_once(
            "audio_in_stream",
            f"this release's {name} does not pass audio to the model, and a streamed dataset is not searched for it. "
            f"Without audio, you can ignore this. {advice}",
        )
        return
    first: rows.Row = next(iter(dataset), {})
    # The trainers that generate give every other column only to their reward functions.
    columns = ("messages", "prompt", "completion") if name == "SFTTrainer" else ("prompt",)
    if "input_ids" not in first and rows.has_audio(first, columns):
        raise RopePatchError(
            f"The dataset's messages have audio, and this release's {name} does not pass it to the model in "
            f"training. {advice}"
        )
