"""Refuses a dataset with audio in the trainers that would fail on it, or train without it."""

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from rope_patch._errors import RopePatchError
from rope_patch._integrations.trl import rows
from rope_patch._patching import Ledger, NotNeeded, require


def install(name: str, module: ModuleType, ledger: Ledger) -> None:
    if (trainer := require(module, name)).__name__ != name:
        raise NotNeeded("Unsloth has its own copy of this trainer")
    if "audio" in inspect.getsource(module):
        raise NotNeeded(f"this release's {name} knows of audio")
    ledger.around(trainer, "__init__", partial(_refuse_audio, trainer))


@contextlib.contextmanager
def _refuse_audio(trls_class: type, trainer: Any, arguments: dict[str, Any]) -> Iterator[None]:
    # A subclass, a collator or a formatting function may load the audio by itself.
    is_left_to_trl = type(trainer) is trls_class and not any(map(arguments.get, ("data_collator", "formatting_func")))
    takes_audio = hasattr(arguments.get("processing_class"), "audio_token") or hasattr(
        getattr(arguments.get("model"), "config", None), "audio_config"
    )
    if is_left_to_trl and takes_audio and arguments.get("train_dataset") is not None:
        first: rows.Row = next(iter(arguments["train_dataset"]), {})
        if "input_ids" not in first and rows.has_audio(first):
            raise RopePatchError(
                f"The dataset's messages have audio, and this release's {trls_class.__name__} does not pass it "
                "to the model in training. Use SFTTrainer with a data_collator that returns the audio features, "
                'and dataset_kwargs={"skip_prepare_dataset": True}.'
            )
    yield
