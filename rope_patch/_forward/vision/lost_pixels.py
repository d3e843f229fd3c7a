"""Catches a call that has the placeholders of an image, a video or an audio, and nothing to put in them."""

from torch import Tensor

from rope_patch._batch.arguments import TYPES, Arguments, has_features, has_media, has_mrope_ids
from rope_patch._batch.host import is_traced
from rope_patch._batch.media import Scheme
from rope_patch._batch.record import Batch
from rope_patch._batch.slots import marked_run
from rope_patch._errors import RopePatchError
from rope_patch._reporting import notices


def is_free_to_check(arguments: Arguments) -> bool:
    """Whether the ids of a call with no media can come to the host in a read that is made anyway."""
    ids = arguments.get("input_ids")
    if ids is None or is_traced(ids) or ids.shape[1] == 1 or has_media(arguments):
        return False
    read = [arguments.get(key) for key in ("attention_mask", "position_ids", "cu_seq_lens_q")]
    return ids.is_cpu or any(isinstance(each, Tensor) and each.device == ids.device for each in read)


def check(arguments: Arguments, batch: Batch, scheme: Scheme, training: bool) -> None:
    # Without a cache, `generate` passes what it has written so far as if it were a prompt.
    regenerating = not training and has_mrope_ids(arguments) and arguments.get("use_cache") is False
    if batch.tokens is None or batch.past or regenerating or arguments.get("inputs_embeds") is not None:
        return
    for modality in scheme.modalities:
        if has_features(arguments, modality) or (found := marked_run(batch.tokens, modality, scheme)) is None:
            continue
        row, column = found
        problem = (
            f"{modality.name} placeholders between their markers from column {column}, but the call has no "
            f"{modality.pixels}, so the model is not given the {modality.name}. Give the processor the "
            f"{modality.name}s, and pass on everything that it returns. If the placeholders are meant as text, pass "
            f"{TYPES} with zeros there."
        )
        if training:
            raise RopePatchError(f"Row {row} has {problem}")
        notices.say_once("lost_pixels", f"row {row} has {problem}")
