"""Refuses what accelerate cannot split across ranks. Every rank raises the same error, so none is left waiting.

Ring context parallelism drops the attention mask and reorders the tokens, which rules out packed rows and images.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.arguments import Arguments
from rope_patch._batch.host import to_host
from rope_patch._batch.samples import has_later_samples
from rope_patch._errors import RopePatchError
from rope_patch._forward.sequence_parallel import has_media
from rope_patch._models import distributed, third_party
from rope_patch._patching import Function, Ledger, NotNeeded, origin, parameter_names, require

_PACKED_ROWS = (
    "This batch packs several samples into a row, but accelerate's context parallelism drops the attention mask, so "
    "they would see each other. Use DeepSpeed's Ulysses (sp_size instead of cp_size), turn packing and padding_free "
    'off, or pass skip=["packing"] to accept that.'
)
_MEDIA = (
    "This batch has images or other media, but accelerate's context parallelism splits their placeholders across "
    "ranks, so their features and positions cannot be placed. Use DeepSpeed's Ulysses (sp_size instead of cp_size)."
)

_is_splitting: ContextVar[bool] = ContextVar("context_parallel", default=False)


def install(module: ModuleType, ledger: Ledger) -> None:
    accelerator = require(module, "Accelerator")
    if not hasattr(accelerator, "maybe_context_parallel"):
        raise NotNeeded("this release has no context parallelism")
    ledger.wrap(accelerator, "maybe_context_parallel", functools.partial(_checking_whole_rows, ledger))


def install_for_trainers(module: ModuleType, ledger: Ledger) -> None:
    ledger.around(require(module, "Trainer"), "create_accelerator_and_postprocess", _refusing_rollouts)


def is_hooked(model: Any) -> bool:
    """Whether accelerate has prepared this text model for context parallelism."""
    if not distributed.several_ranks():
        return False
    layer = next((layer for name, layer in model.named_modules() if name.endswith("self_attn")), None)
    return layer is not None and "accelerate.big_modeling" in map(origin, layer._forward_pre_hooks.values())


def _checking_whole_rows(ledger: Ledger, original: Function) -> Function:
    parameter_names(original, "buffers")

    @functools.cache
    def watch_model_calls() -> None:
        """Done on first use, so that other runs' model calls are not touched."""
        third_party.leave_packing_to(_claims_rows, ledger)
        if (modeling := sys.modules.get("transformers.modeling_utils")) is not None:
            ledger.around(modeling.PreTrainedModel, "__call__", _refusing_media)

    @contextlib.contextmanager
    def splitting(manager: Any) -> Iterator[None]:
        token = _is_splitting.set(True)
        try:
            with manager:
                yield
        finally:
            _is_splitting.reset(token)

    def maybe_context_parallel(self: Any, buffers: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not getattr(self.parallelism_config, "cp_enabled", False):
            return original(self, buffers, *args, **kwargs)
        # Only here are the rows still whole: a sample may start exactly where two shards meet.
        for rows in to_host([buffer for buffer in buffers or () if buffer.ndim == 2 and buffer.dtype == torch.long]):
            # The buffers have no names. The position ids are those that only ever count up or go back to 0.
            are_positions = ((rows[:, 1:] == rows[:, :-1] + 1) | (rows[:, 1:] == 0)).all() and rows.max() > 1
            if are_positions and has_later_samples(torch.from_numpy(rows)):
                raise RopePatchError(_PACKED_ROWS)
        watch_model_calls()
        return splitting(original(self, buffers, *args, **kwargs))

    return maybe_context_parallel


@contextlib.contextmanager
def _refusing_media(model: Any, arguments: Arguments) -> Iterator[None]:
    # Pixels are not split, so every rank sees them, whether or not its shard has a placeholder.
    if _is_splitting.get() and has_media(arguments):
        raise RopePatchError(_MEDIA)
    yield


@contextlib.contextmanager
def _refusing_rollouts(trainer: Any, arguments: Arguments) -> Iterator[None]:
    """TRL has this check too, but does not see the sizes that come from an accelerate config file."""
    yield
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    sizes = [name for name in ("sp_size", "cp_size") if getattr(parallelism, name, 1) > 1]
    if sizes and hasattr(trainer, "reward_funcs"):
        raise RopePatchError(
            f"{type(trainer).__name__} generates its rows inside the training step, after the point at which sequence "
            f"and context parallelism split a batch across ranks. Set {sizes[0]} to 1."
        )


def _claims_rows(model: Any, arguments: Arguments) -> bool:
    if not is_hooked(model):
        return False
    positions, cu_seqlens = arguments.get("position_ids"), arguments.get("cu_seq_lens_q")
    if not torch.compiler.is_compiling():
        has_boundaries = cu_seqlens is not None and len(cu_seqlens) > 2 and positions is None
        if has_boundaries or (isinstance(positions, Tensor) and positions.ndim == 2 and has_later_samples(positions)):
            raise RopePatchError(_PACKED_ROWS)
    return True
