"""A notice for trainers that generate with continuous batching, for which TRL casts the whole model to 16 bits."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from rope_patch._patching import Ledger, require
from rope_patch._reporting import notices

_OPTIONS = ("use_transformers_continuous_batching", "use_transformers_paged")


def install(module: ModuleType, ledger: Ledger) -> None:
    ledger.around(require(module, "Trainer"), "train", _warn_of_rounded_weights)


@contextlib.contextmanager
def _warn_of_rounded_weights(trainer: Any, arguments: dict[str, Any]) -> Iterator[None]:
    option = next((name for name in _OPTIONS if getattr(trainer, name, False)), None)
    casts = option and not getattr(trainer, "use_vllm", False) and (trainer.args.bf16 or trainer.args.fp16)
    if casts and any(weight.requires_grad and weight.dtype == torch.float32 for weight in trainer.model.parameters()):
        notices.say_once(
            "rounded_weights",
            f"with {option}=True, TRL casts the whole model to 16 bits to generate, and does not cast it back. That "
            "rounds the trained float32 weights, such as LoRA's, so small updates are lost. Turn that option off.",
        )
    yield
