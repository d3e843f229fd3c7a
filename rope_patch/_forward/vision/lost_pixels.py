"""Catches a call that has image, video or audio placeholders, and no data to fill them."""

from typing import Any

import torch
from torch import Tensor

from rope_patch._batch import placeholders
from rope_patch._batch.arguments import TYPES, Arguments, has_media, has_mrope_ids
from rope_patch._batch.host import is_traced
from rope_patch._batch.media import Modality
from rope_patch._errors import RopePatchError
from rope_patch._forward import context
from rope_patch._models import releases
from rope_patch._patching.engine import engine
from rope_patch._reporting import notices

NAME = "missing_media"


def is_free_to_check(arguments: Arguments) -> bool:
    """Whether the ids of a call with no media can be copied to the host in a sync that happens anyway."""
    ids = arguments.get("input_ids")
    if ids is None or is_traced(ids) or ids.shape[1] == 1 or has_media(arguments):
        return False
    read = [arguments.get(key) for key in ("attention_mask", "position_ids", "cu_seq_lens_q")]
    return ids.is_cpu or any(isinstance(value, Tensor) and value.device == ids.device for value in read)


def report(arguments: Arguments, training: bool, modality: Modality, row: int, column: int) -> None:
    """Raise in training, and give a notice otherwise, for the run of placeholders that `unfilled_run` has found."""
    # Without a cache, `generate` passes what it has written so far as if it were a prompt.
    if not training and has_mrope_ids(arguments) and arguments.get("use_cache") is False:
        return
    problem = (
        f"{modality.name} placeholders between their markers from column {column}, but the call has no "
        f"{modality.pixels}, so the model is not given the {modality.name}. Give the processor the "
        f"{modality.name}s, and pass on everything that it returns. If the placeholders are meant as text, pass "
        f"{TYPES} with zeros there."
    )
    if training:
        raise RopePatchError(f"Row {row} has {problem}")
    notices.say_once("lost_pixels", f"row {row} has {problem}")


def check_any_model(model: Any, arguments: Arguments) -> None:
    """Raise if a training batch of any model lacks its media. Costs a host sync for each modality that is absent."""
    ids, is_training = arguments.get("input_ids"), model.training and torch.is_grad_enabled()
    if not is_training or (NAME, "transformers.modeling_utils") not in engine.active:
        return
    if not isinstance(ids, Tensor) or is_traced(ids) or releases.past_length(arguments):
        return
    for kind, row in placeholders.unfilled(model.config, arguments, context.current().prompt_length):
        raise RopePatchError(
            f"Row {row} has {kind} placeholders, but the call has no {kind} data, so the model would "
            f"train without it. Give the processor the {kind}, and have the collator pass on everything that it "
            "returns. TRL's trainers take images from a column named 'images'. If the placeholders are meant as text, "
            f'call rope_patch.apply(skip=["{NAME}"]).'
        )
