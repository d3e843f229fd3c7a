"""The forward wrapper of a vision model without M-RoPE: fixes its inputs, and runs each distinct image once."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch import placeholders, record
from rope_patch._batch.arguments import Arguments, has_plain_mask, tokens_of
from rope_patch._batch.host import Array, is_traced, to_host
from rope_patch._batch.media import IMAGE
from rope_patch._batch.record import Batch
from rope_patch._errors import RopePatchError
from rope_patch._forward import context, fallback, savings
from rope_patch._forward.context import SHARED_PREFIXES
from rope_patch._forward.vision import distinct_media, lost_pixels, token_types
from rope_patch._models import adapters, backbones, distributed, releases
from rope_patch._models.adapters import IMAGE_KEYS, Item, MediaAdapter
from rope_patch._patching import Function, argument_binder
from rope_patch._patching.engine import engine
from rope_patch._patching.views import shallow_copy
from rope_patch._reporting import notices, optimisations

_DENSE = ("sdpa", "eager")
_NOT_BY_ITEM = "this release of the model does not say which features belong to which image."
# The model classes that have turned out to have this limit.
_not_by_item: set[type] = set()


class Inputs(NamedTuple):
    """A call's tokens on the host, with their fixes. Each array is ``[rows, length]``."""

    # Placeholders that the policy generated are replaced here, because the model would take them for images.
    ids: Array
    # True where such a placeholder was.
    written: Array
    types: Array | None
    # The arguments that differ from the caller's.
    changes: dict[str, Tensor]


@dataclass
class AdaptedBatch:
    """Tells the text model, which is given only embeddings, which of its tokens are equal."""

    input_ids: Tensor
    attention_mask: Tensor | None
    # For each placeholder, an id that only equal pixels share. None if the pixels could not be compared.
    contents: Array | None
    # For each token, the index of its bidirectional span, or 0.
    spans: Array | None
    # Whether the vision model builds the attention masks itself, from the padding and the spans.
    builds_masks: bool

    def describes(self, arguments: Arguments) -> bool:
        return tokens_of(arguments).shape[:2] == self.input_ids.shape

    def read(self, arguments: Arguments) -> tuple[Batch, Array | None]:
        known = {"attention_mask": self.attention_mask} if self.builds_masks else {}
        batch = record.read({**arguments, **known, "input_ids": None if self.contents is None else self.input_ids})
        if self.contents is None or self.spans is None or batch.tokens is None:
            return batch, self.contents
        # A token depends on all of its span, so a shared prefix can never end inside one.
        contents, seen = self.contents.copy(), dict[bytes, int]()
        is_token = np.ones(contents.shape, bool) if batch.attention_mask is None else batch.attention_mask.numpy()
        positions = np.indices(contents.shape)[1] if batch.positions is None else batch.positions.numpy()
        tokens = np.stack([batch.tokens.ids, contents, positions, self.spans, is_token], -1)
        for row, spans in enumerate(self.spans * is_token):
            for span in np.unique(spans[spans > 0]):
                columns = np.flatnonzero(spans == span)
                whole = tokens[row, columns[0] : columns[-1] + 1].tobytes()
                contents[row, columns] = seen.setdefault(whole, -1 - len(seen))
        return batch, contents


def wrap_forward(adapter: MediaAdapter, original: Function) -> Function:
    bind = argument_binder(original, "input_ids", "attention_mask", IMAGE.pixels)

    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = bind(args, kwargs)
        ids, pixels = arguments.get("input_ids"), arguments.get(IMAGE.pixels)
        if ids is None or is_traced(ids) or ids.ndim != 2 or not ids.numel():
            return original(model, *args, **kwargs)
        lost_pixels.check_any_model(model, arguments)
        if releases.cache_of(arguments) is not None:
            return original(model, *args, **kwargs)
        if isinstance(pixels, Tensor) and not len(pixels):
            notices.repaired("empty_pixels", "a batch had empty pixel tensors, so it runs as text only.")
            arguments = {key: value for key, value in arguments.items() if key not in IMAGE_KEYS}
        may_save = has_plain_mask(arguments) and savings.are_requested(arguments)
        may_need_fixes = pixels is not None and (adapter.bidirectional or context.current().prompt_length is not None)
        if not (may_save or may_need_fixes):
            return original(model, **arguments)
        inputs = read_inputs(model, adapter, arguments)
        arguments.update(inputs.changes)
        if adapter.bidirectional and _will_be_unpacked(model, arguments):
            # Given no mask, transformers looks the spans of a packed row up by position instead of by column.
            if arguments.get("attention_mask") is None:
                arguments["attention_mask"] = torch.ones_like(ids)
            may_save = False
        with _embedding_written_placeholders(model, adapter, inputs.written):
            if may_save and _has_known_masks(model, adapter, arguments):
                return _run_with_savings(original, model, adapter, arguments, inputs, ids)
            return original(model, **arguments)

    return forward


def read_inputs(model: Any, adapter: MediaAdapter, arguments: Arguments) -> Inputs:
    """Sync the tokens to the host, and fix what the unpatched model would get wrong."""
    current, input_ids, token = context.current(), arguments["input_ids"], adapters.image_token(model)
    wanted = [input_ids, arguments.get(adapter.token_types) if adapter.bidirectional else None]
    if adapter.bidirectional == "prefix":
        mask = arguments.get("attention_mask") if has_plain_mask(arguments) else None
        wanted += [mask, current.labels, arguments.get("position_ids")]
    ids, types, *more = to_host(wanted)
    written, fixed, changes = np.zeros(ids.shape, bool), None, {}
    if arguments.get(IMAGE.pixels) is None:
        return Inputs(ids, written, types, {})
    if current.prompt_length is not None and not current.tools_return_images:
        written[:, current.prompt_length :] = ids[:, current.prompt_length :] == token
    if written.any():
        notices.repaired("written_placeholders", "a completion had image placeholders. They are treated as text.")
        padding = model.config.get_text_config().pad_token_id
        ids = changes["input_ids"] = np.where(written, padding if adapter.embedded_as == "padding" else 0, ids)
    if adapter.bidirectional == "images":
        fixed = token_types.fix_image_types(model.config, ids, types)
    elif adapter.bidirectional == "prefix":
        mask, labels, positions = more
        starts = np.diff(np.indices(ids.shape)[1] if positions is None else positions, prepend=np.inf) < 0
        is_text = (ids != token) & (mask is None or mask.shape != ids.shape or mask != 0)
        fixed = token_types.fix_prefix_types(is_text, types, labels, starts)
    if fixed is not None:
        types = changes[adapter.token_types] = fixed
    return Inputs(ids, written, types, {key: torch.from_numpy(value).to(input_ids) for key, value in changes.items()})


def embeds_placeholders(model: Any, adapter: MediaAdapter) -> bool:
    """Whether a placeholder has an embedding of its own. Gemma 3 embeds one outside its vocabulary as token 0."""
    is_in_vocabulary = adapters.image_token(model) < model.config.get_text_config().vocab_size
    return adapter.embedded_as == "itself" and is_in_vocabulary


def _will_be_unpacked(model: Any, arguments: Arguments) -> bool:
    """Whether the fallback will split this model's own masks, and run each packed sample in a row of its own."""
    text_model = adapters.text_model_of(model)
    if ("packing", "transformers.modeling_utils") not in engine.active:
        return False
    if text_model.config._attn_implementation not in _DENSE or not has_plain_mask(arguments):
        return False
    text = {key: value for key, value in arguments.items() if placeholders.modality_of(key) is None}
    return fallback.packed_batch(text_model, {**text, "attention_mask": {}}) is not None


@contextlib.contextmanager
def _embedding_written_placeholders(model: Any, adapter: MediaAdapter, written: Array) -> Iterator[None]:
    """Give generated placeholders the embedding that they had during generation."""
    if not written.any() or not embeds_placeholders(model, adapter):
        yield
        return
    token = adapters.image_token(model)

    def restore(_: Any, inputs: tuple[Tensor, ...]) -> Tensor | None:
        is_the_batch = inputs[0].shape == written.shape
        return inputs[0].masked_fill(torch.from_numpy(written).to(inputs[0].device), token) if is_the_batch else None

    with model.get_input_embeddings().register_forward_pre_hook(restore):
        yield


def _has_known_masks(model: Any, adapter: MediaAdapter, arguments: Arguments) -> bool:
    """Whether the model's own masks let a token attend only to earlier tokens and to its bidirectional span."""
    text_model, types = adapters.text_model_of(model), arguments.get(adapter.token_types)
    if adapter.bidirectional is None:
        return True
    reason = None
    if text_model.config._attn_implementation not in _DENSE:
        reason = f"{type(model).__name__} builds its own attention masks, which are known only under sdpa and eager."
    elif types is not None and types.shape != arguments["input_ids"].shape:
        reason = f"{adapter.token_types} does not have one value for each token."
    elif not (
        adapter.bidirectional == "prefix" and types is not None and getattr(text_model.config, "is_causal", True)
    ):
        is_causal = backbones.attends_causally(text_model, arguments)
        reason = None if is_causal else "the model's attention is not causal, so a prefix depends on what follows it."
    for name in context.current().savings if reason else ():
        optimisations.record_off(name, str(reason))
    return reason is None


def _run_with_savings(
    original: Function, model: Any, adapter: MediaAdapter, arguments: dict[str, Any], inputs: Inputs, ids: Tensor
) -> Any:
    # The tower runs before the text model, so the allowlist is checked here already.
    allowed, kind = savings.allowed(adapters.text_model_of(model)), adapter.bidirectional
    found = _comparable_items(model, adapter, arguments) if SHARED_PREFIXES in allowed else None
    spans = None if kind is None or inputs.types is None else token_types.spans(kind, inputs.types)
    slots = inputs.ids == adapters.image_token(model)
    # Until equal images are found, every placeholder differs from all others.
    contents = None if found is None else slots * slots.cumsum().reshape(slots.shape)
    media = AdaptedBatch(ids, arguments.get("attention_mask"), contents, spans, kind is not None)
    if found is None:
        allowed -= {SHARED_PREFIXES}
    if allowed and adapter.padded_rows and arguments.get("use_cache") is None:
        arguments["use_cache"] = False  # Idefics3 would make a cache, with which no tokens are saved.
    with context.updated(media=media, savings=allowed, approved=True):
        if contents is None or (distinct := distinct_media.without_duplicates(arguments, found or [])) is None:
            return original(model, **arguments)
        distinct_arguments, order = distinct

        def features_of_all(*args: Any, **kwargs: Any) -> Any:
            output, sizes = distinct_media.repeat_items(model.get_image_features(*args, **kwargs), order)
            if sum(sizes) == slots.sum():  # Otherwise the model raises its own error.
                contents[slots] = 1 + order.repeat(sizes)
            return output

        with contextlib.suppress(distinct_media.FeaturesNotByItem):
            return original(shallow_copy(model, get_image_features=features_of_all), **distinct_arguments)
        _not_by_item.add(type(model))
        if distributed.ranks_run_in_step(model):
            raise RopePatchError(f'{_NOT_BY_ITEM.capitalize()} Call rope_patch.apply(skip=["{SHARED_PREFIXES}"]).')
        optimisations.record_off(SHARED_PREFIXES, _NOT_BY_ITEM)
        return original(model, **arguments)


def _comparable_items(model: Any, adapter: MediaAdapter, arguments: Arguments) -> list[Item] | None:
    """Return the call's images, or None if the embeddings may depend on more than the images and the ids."""
    others = [key for key, value in arguments.items() if key not in IMAGE_KEYS and placeholders.holds_data(key, value)]
    found = [] if arguments.get(IMAGE.pixels) is None else adapter.split(arguments)
    if others:
        reason = f"only images are compared in this model, and the call has {others[0]}."
    elif found and type(model) in _not_by_item:
        reason = _NOT_BY_ITEM
    elif found is None or any(value.requires_grad for item in found for value in item.values()):
        reason = "the pixel tensors need gradients, or cannot be taken apart by image."
    else:
        return found
    optimisations.record_off(SHARED_PREFIXES, reason)
    return None
