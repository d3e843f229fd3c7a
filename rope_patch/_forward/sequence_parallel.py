"""Model calls under sequence parallelism, in which each rank is given one shard of every row.

The ranks first gather the rows' integer inputs, such as the position ids. Every decision is made from those whole
rows, so all ranks make the same one. A vision model embeds the whole rows, and its text model keeps its own shard.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rope_patch._batch import placeholders, record
from rope_patch._batch.arguments import Arguments, has_plain_mask, tokens_of
from rope_patch._batch.host import to_host
from rope_patch._batch.record import Batch
from rope_patch._batch.samples import has_later_samples
from rope_patch._errors import RopePatchError
from rope_patch._forward import context, text_model
from rope_patch._forward.backends.ulysses import UlyssesBackend
from rope_patch._forward.layout import ROW_ARGUMENTS, TokenLayout
from rope_patch._forward.metadata import AttentionMetadata
from rope_patch._models import adapters, backbones, releases
from rope_patch._patching import Function
from rope_patch._patching.engine import engine
from rope_patch._reporting import notices, optimisations
from rope_patch._rotary import sample_lengths

NAME = "sequence_parallel"
# Layers of these kinds mix tokens outside the attention function, which is the only place where ranks exchange them.
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv", "hybrid")


class Shard(NamedTuple):
    """This rank's place among the ranks that share a row."""

    group: Any
    rank: int
    ranks: int

    def of(self, rows: Tensor) -> Tensor:
        return rows.chunk(self.ranks, -1)[self.rank]


def has_media(arguments: Arguments) -> bool:
    return any(placeholders.modality_of(key) and placeholders.holds_data(key, part) for key, part in arguments.items())


def is_per_token(name: str, value: Any, shape: tuple[int, ...]) -> bool:
    """Whether this argument has a number for each token of a ``[rows, length]`` batch."""
    if not isinstance(value, Tensor):
        return False
    return name == "position_ids" or (value.shape == shape and placeholders.modality_of(name) is None)


def vision_model_call(model: Any, forward: Function, arguments: Arguments, shard: Shard) -> Function | None:
    """The call to make instead, for a model that joins a tower to a text model. None leaves the call as it is."""
    adapter = adapters.adapter_of(model)
    if adapter is not None and adapter.bidirectional is None and arguments.get("input_ids") is not None:
        return partial(_run_on_whole_rows, forward, _gather(arguments, shard), shard)
    if not has_media(arguments):
        builds_masks = adapter is not None and adapter.bidirectional is not None
        return _text_only_call(model, forward, arguments, shard, builds_masks)
    if adapter is None:
        cause = f"rope_patch does not know where {type(model).__name__} puts their features"
    elif adapter.bidirectional is not None:
        cause = f"{type(model).__name__} attends to them with a mask of its own, which Ulysses drops"
    else:
        cause = "the call has inputs_embeds, and their placeholders are found only from input_ids"
    raise RopePatchError(
        f"Images and other media cannot be split across ranks here, because {cause}. Train with sp_size=1."
    )


def text_model_call(model: Any, forward: Function, arguments: Arguments, shard: Shard) -> Function | None:
    """The call to make instead, for a text model. None means that Ulysses handles this one well as it is."""
    _refuse_recurrent_layers(model)
    _turn_savings_off()
    is_whole = context.current().shard is not None
    whole = arguments if is_whole else _gather(arguments, shard)
    if releases.past_length(arguments) or not record.shapes_fit(whole):
        return None
    batch = text_model.read_batch(whole)[0]
    _refuse_several_chunks(model, batch)
    lengths = sample_lengths.of(model, whole, is_sharded=True) if sample_lengths.follows_length(model) else None
    backend = _backend(model, whole, batch, shard)
    if not is_whole and backend is None and lengths is None and arguments.get("position_ids") is not None:
        return None

    inputs = dict(arguments)
    if is_whole:
        tokens = torch.arange(batch.rows * batch.length, device="cpu").view(batch.rows, -1)
        inputs = TokenLayout(batch, shard.of(tokens), None).gather_arguments(arguments)
    if inputs.get("position_ids") is None:
        inputs["position_ids"] = _positions_of_shard(batch, shard)
    if backend is not None:
        inputs = {name: value for name, value in inputs.items() if name not in ROW_ARGUMENTS}
        inputs["attention_mask"] = AttentionMetadata(backend, None, None, backend.usage)
    # A cache would hold only this shard's keys.
    inputs["use_cache"] = False
    return partial(_run_on_shard, model, forward, inputs, shard, backend, lengths)


def refuse_packed_rows(position_ids: Tensor, implementation: str) -> None:
    """For whole rows that get no backend. Only flash attention finds their samples by itself, and only in one row."""
    finds_samples = "flash" in implementation and len(position_ids) == 1
    if not finds_samples and "packing" not in engine.settings.skip and has_later_samples(position_ids):
        raise RopePatchError(
            "This batch packs several samples into a row. DeepSpeed's Ulysses drops the attention mask, and rope_patch "
            "cannot restore it for this model, so they would see each other. Use flash attention with one row in each "
            "batch, or turn packing and padding_free off."
        )


def _text_only_call(
    model: Any, forward: Function, arguments: Arguments, shard: Shard, builds_masks: bool
) -> Function | None:
    """For a vision model that gets only a shard, and may make its text model's positions and masks from that alone."""
    has_positions = arguments.get("position_ids") is not None
    if has_positions and not builds_masks:
        return None
    whole = _gather(arguments, shard)
    if releases.past_length(arguments) or not record.shapes_fit(whole):
        return None
    batch = record.read(whole)
    # In a single row, flash attention tells the padding from the sample by their position ids.
    finds_padding = "flash" in adapters.text_model_of(model).config._attn_implementation and batch.rows == 1
    if builds_masks and any(batch.padding()[:2]) and not finds_padding and "packing" not in engine.settings.skip:
        raise _lost_mask(model, "Pad on the right instead.")
    if has_positions:
        return None
    return partial(forward, **{**arguments, "position_ids": _positions_of_shard(batch, shard)})


def _positions_of_shard(batch: Batch, shard: Shard) -> Tensor:
    return batch.on_device(shard.of(batch.counted_positions()).contiguous())


def _run_on_whole_rows(forward: Function, arguments: Arguments, shard: Shard) -> Any:
    _turn_savings_off()
    with context.updated(shard=shard, savings=frozenset()):
        return forward(**arguments)


def _run_on_shard(
    model: Any, forward: Function, inputs: Arguments, shard: Shard, backend: UlyssesBackend | None, lengths: Any
) -> Any:
    lengths = None if lengths is None else shard.of(lengths)
    with context.updated(shard=shard, savings=frozenset(), sample_lengths=lengths):
        output = forward(**inputs)
    if backend is None:
        return output
    if not text_model.every_layer_used_metadata(model, backend.usage.events):
        raise RopePatchError(
            f"A layer of {type(model).__name__} was hooked or replaced, and did not pass its attention mask on to "
            "Ulysses, so tokens may see what they should not. Remove that hook or layer, or train with sp_size=1."
        )
    notices.repaired(
        "ulysses_mask",
        "DeepSpeed's Ulysses drops the attention mask, which this batch needs for its packed samples, its padding or "
        "its sliding window. Attention now follows the mask of the whole row.",
    )
    return text_model.guard_backward(model, output, used_metadata=True)


def _gather(arguments: Arguments, shard: Shard) -> dict[str, Any]:
    """The arguments with whole rows. Labels stay as they are, since each rank computes the loss of its own shard."""
    tokens = tokens_of(arguments)
    names = [name for name, value in arguments.items() if is_per_token(name, value, tokens.shape[:2])]
    names = [name for name in names if name not in ("labels", "shift_labels")]
    shapes = {name: list(value.shape) for name, value in arguments.items() if isinstance(value, Tensor)}
    gathered: list[Any] = [None] * shard.ranks
    own = dict(zip(names, to_host([arguments[name] for name in names]), strict=True))
    dist.all_gather_object(gathered, (shapes, own), shard.group)
    if any(other != shapes for other, _ in gathered):
        raise RopePatchError(
            f"The ranks that share a row were given inputs of different shapes: {[other for other, _ in gathered]}. "
            "Each needs an equal shard of the same rows, and all of their images, as DeepSpeed's "
            "UlyssesSPDataLoaderAdapter provides. Trainer does not split evaluation data, so keep "
            "sp_disable_in_eval on."
        )
    whole = dict(arguments)
    for name in names:
        whole[name] = torch.from_numpy(np.concatenate([part[name] for _, part in gathered], -1)).to(arguments[name])
    if "input_ids" not in names:
        # Only the shape of the embeddings is read, so they are not gathered.
        whole["inputs_embeds"] = tokens[:, :1].expand(-1, tokens.shape[1] * shard.ranks, -1)
    if isinstance(arguments.get("attention_mask"), dict):
        # A vision model has built these masks for one shard, so they say nothing about the whole rows.
        whole["attention_mask"] = {}
    return whole


def _backend(model: Any, whole: Arguments, batch: Batch, shard: Shard) -> UlyssesBackend | None:
    """The backend for rows that need more than the plain causal attention that Ulysses gives them."""
    config, implementation = model.config, model.config._attn_implementation
    has_sliding_layers = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if has_sliding_layers else None
    # Flash attention is told its window by a keyword, which Ulysses passes on.
    loses_window = "flash" not in implementation and (window or batch.length) < batch.length
    # No token sees the padding to its right anyway.
    loses_padding = any(batch.padding()[:2])
    if not (batch.packed or loses_window or loses_padding) or "packing" in engine.settings.skip:
        return None
    is_known = text_model.packs_by_masks(model) and has_plain_mask(whole) and backbones.attends_causally(model, whole)
    if is_known and (implementation == "sdpa" or "flash" in implementation):
        return UlyssesBackend(model, batch, whole, shard.ranks)
    if loses_window or loses_padding:
        way_out = "Its sliding window needs flash attention." if loses_window else "Pad on the right instead."
        raise _lost_mask(model, way_out)
    refuse_packed_rows(batch.counted_positions(), implementation)
    return None


def _lost_mask(model: Any, way_out: str) -> RopePatchError:
    return RopePatchError(
        "DeepSpeed's Ulysses drops the attention mask, and rope_patch cannot restore it for this call of "
        f"{type(model).__name__}. {way_out}"
    )


def _refuse_several_chunks(model: Any, batch: Batch) -> None:
    has_chunks = "chunked_attention" in (getattr(model.config, "layer_types", None) or ())
    size = getattr(model.config, "attention_chunk_size", None)
    if has_chunks and size is not None and batch.length > size:
        raise _lost_mask(model, f"It attends within chunks of {size} tokens, so train longer rows with sp_size=1.")


def _refuse_recurrent_layers(model: Any) -> None:
    kinds = getattr(model.config, "layer_types", None) or ()
    if kind := next((kind for kind in kinds if any(word in kind for word in _RECURRENT_LAYERS)), None):
        raise RopePatchError(
            f"{type(model).__name__} has {kind} layers, whose state Ulysses does not pass from one rank's shard to the "
            "next, so the results would be wrong. Train with sp_size=1. If your own code passes that state on, call "
            f'rope_patch.apply(skip=["{NAME}", "packing"]).'
        )


def _turn_savings_off() -> None:
    for name in context.current().savings:
        optimisations.record_off(name, "sequence parallelism needs the same number of tokens on every rank.")
