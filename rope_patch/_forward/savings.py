"""Decides whether a batch runs as one flat row, in which shared prefixes appear once and padding not at all."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from rope_patch._batch.arguments import Arguments, has_plain_mask, tokens_of
from rope_patch._batch.host import Array, is_traced
from rope_patch._batch.record import Batch, Segments
from rope_patch._forward import context, support
from rope_patch._forward.context import DROPPED_PADDING, SHARED_PREFIXES
from rope_patch._forward.layout import TokenLayout
from rope_patch._models import backbones, releases
from rope_patch._patching import origin
from rope_patch._patching.engine import engine
from rope_patch._reporting import optimisations

# Below this share of the estimated cost, moving the tokens takes about as long as is saved.
WORTH_SAVING = 1 / 16


class FlatBatch(NamedTuple):
    layout: TokenLayout
    # Each sample's own tokens, and all the slots that it attends to. They differ by the prefix that it shares.
    queries: Segments
    keys: Segments


def are_requested(arguments: Arguments) -> bool:
    if torch.compiler.is_compiling() or not context.current().savings:
        return False
    # A caller's own mask may show a token anything. What a vision model's mask shows it is known.
    media = context.current().media
    is_known = has_plain_mask(arguments) or (media is not None and media.builds_masks and media.describes(arguments))
    return is_known and releases.cache_of(arguments) is None and not is_traced(tokens_of(arguments))


def allowed(text_model: Any) -> frozenset[str]:
    """The requested savings that are safe for the model being called. The report gets the reason for the others."""
    current, module = context.current(), origin(type(text_model).forward)
    if current.approved:
        return current.savings
    names = {name for name in current.savings if (name, module) in engine.active}
    for name in current.savings - names:
        optimisations.record_off(name, f"the layers of {type(text_model).__name__} are not known to take a flat row.")
    models = [current.trainer_model, text_model if current.model is None else current.model]
    # A tower is given fewer images when they are shared, but it never sees the padding.
    for name in (SHARED_PREFIXES, DROPPED_PADDING):
        if name in names:
            if (reason := support.unknown_code(*models, towers=name == SHARED_PREFIXES)) is None:
                break
            names.remove(name)
            optimisations.record_off(name, reason)
    return frozenset(names)


def estimated_cost(text_model: Any, computed: int, padded: int) -> float:
    """The cost of a flat row of `computed` tokens, in units of one token of the unoptimised path.

    Some work still gets the padded rows back: about half of each linear attention layer, and dense attention.
    """
    kinds = getattr(text_model.config, "layer_types", None) or ["full_attention"]
    in_rows = max(0.5 * list(kinds).count("linear_attention") / len(kinds), 0.05)
    return (1 - in_rows) * computed + in_rows * padded


def plan(model: Any, arguments: Arguments, batch: Batch, contents: Array | None) -> FlatBatch | None:
    """The flat layout for this call of a text model, or None for the unoptimised path.

    Args:
        contents: ``[rows, length]``. Tells apart tokens whose ids are equal, such as the placeholders of two images.
    """
    if not batch.is_on_host or (batch.attention_mask is not None and not batch.attention_mask.any()):
        return None
    given, current = batch.rows * batch.length, context.current()
    # The allowlist takes milliseconds. Once the report has its answer, a batch with nothing to save does not ask again.
    is_reported = all(map(optimisations.is_recorded, current.savings))
    if is_reported and batch.attention_mask is None and not current.approved and _shares_too_little(model, batch):
        for name in filter(optimisations.is_on, current.savings):
            optimisations.record_saving(name, given=given, computed=given)
        _count_tokens(given, saved=0)
        return None
    names = set(allowed(model))

    def turn_off(reason: str | None, *affected: str) -> None:
        for name in names.intersection(affected) if reason else ():
            names.remove(name)
            optimisations.record_off(name, str(reason))

    turn_off(_unsupported_call(model, arguments, batch), SHARED_PREFIXES, DROPPED_PADDING)
    if not batch.comparable:
        reason = (
            "the text model is given embeddings or M-RoPE ids, so equal prefixes cannot be told from the token ids."
        )
        turn_off(reason, SHARED_PREFIXES)
    if batch.attention_mask is not None:
        turn_off(_why_padding_is_scored(batch), DROPPED_PADDING)
        if DROPPED_PADDING not in names and backbones.has_linear_attention(model):
            turn_off(f"linear attention shares prefixes only where {DROPPED_PADDING} is on.", SHARED_PREFIXES)

    keeps_padding = DROPPED_PADDING not in names
    padding = 0 if batch.attention_mask is None or keeps_padding else given - int(batch.attention_mask.sum())
    flat = None
    if SHARED_PREFIXES in names or padding or (names and context.current().always_flatten):
        identities = _identities(batch, contents) if SHARED_PREFIXES in names else None
        flat = _flatten(batch, identities, keeps_padding, model)
    saved = 0 if flat is None else given - flat.layout.shape[1]
    for name in names:
        own = 0 if flat is None else padding if name == DROPPED_PADDING else saved - padding
        optimisations.record_saving(name, given=given, computed=given - own)
    _count_tokens(given, saved)
    return flat


def _count_tokens(given: int, saved: int) -> None:
    if not context.current().savings <= engine.settings.skip:
        optimisations.tokens.update(given=given, run=given - saved)


def _shares_too_little(model: Any, batch: Batch) -> bool:
    if not batch.comparable or batch.media:
        return not (batch.media or context.current().always_flatten)
    return _flatten(batch, _identities(batch, None), True, model) is None


def _unsupported_call(model: Any, arguments: Arguments, batch: Batch) -> str | None:
    if context.current().sample_lengths is not None:
        return "the samples' lengths give them different rotary frequencies under dynamic NTK or LongRoPE."
    if batch.unclear is not None:
        return "the position ids do not mark clear sample boundaries. Pass cu_seq_lens_q, or leave them out."
    if arguments.get("output_attentions") or model.config.output_attentions:
        return "output_attentions=True needs the original rows. Turn it off for training."
    if has_plain_mask(arguments) and not backbones.attends_causally(model, arguments):
        return "the model's attention is not causal, so a prefix depends on what follows it."
    restarts = ("linear_attention_packing", origin(type(model).forward)) in engine.active
    if backbones.has_linear_attention(model) and not restarts:
        return "linear attention needs the patch 'linear_attention_packing', which is not active."
    return None


def _why_padding_is_scored(batch: Batch) -> str | None:
    """A loss reads the output at a padding token if that output predicts a labelled token."""
    current, mask = context.current(), batch.attention_mask
    assert mask is not None
    if batch.scored is not None:
        is_read = bool((batch.scored & ~mask).any())
    elif current.labels is not None:
        return "the labels do not have the shape of the tokens, so it is not known which outputs the loss reads."
    else:
        predicts_a_token = ~mask[:, :-1] & mask[:, 1:]
        start = batch.length if current.prompt_length is None else max(current.prompt_length - 1, 0)
        is_read = batch.padding()[1] or bool(predicts_a_token[:, start:].any())
    advice = "Pad on the right, and give the padding the label -100."
    return f"the loss may read the output at a padding token, as after left padding. {advice}" if is_read else None


def _identities(batch: Batch, contents: Array | None) -> Array:
    """For each token: its id, its position, and its contents."""
    assert batch.tokens is not None
    identities = np.zeros((batch.rows, batch.length, 3), np.float64)
    identities[..., 0] = batch.tokens.ids
    # M-RoPE positions follow from the earlier tokens, whichever columns those are in.
    if batch.positions is not None or not batch.media:
        identities[..., 1] = np.arange(batch.length) if batch.positions is None else batch.positions.numpy()
    identities[..., 2] = 0 if contents is None else contents
    return identities.reshape(-1, 3)


def _flatten(batch: Batch, identities: Array | None, keeps_padding: bool, model: Any) -> FlatBatch | None:
    """Lay the samples' prefix tree out in one row, if that pays. Without identities, nothing is shared."""
    segments, given = batch.segments(), batch.rows * batch.length
    assert segments is not None
    tokens = np.arange(given) if segments.indices is None else segments.indices.numpy()
    samples = np.split(tokens, segments.cu_seqlens[1:-1].tolist())
    if identities is not None:
        # In sorted order, a sample shares its longest prefix with the one just before it.
        samples.sort(key=lambda sample: identities[sample].tobytes())
    slots, queries, keys = np.full(given, -1), [], []
    previous, count = tokens[:0], 0
    for sample in samples:
        shared = 0 if identities is None else _common_prefix_length(identities[previous], identities[sample])
        slots[sample[:shared]] = slots[previous[:shared]]
        slots[sample[shared:]] = np.arange(count, count + len(sample) - shared)
        if shared < len(sample):
            queries.append(sample[shared:])
            keys.append(slots[sample])
        previous, count = sample, count + len(sample) - shared
    padding = np.flatnonzero(slots < 0) if keeps_padding else tokens[:0]
    slots[padding] = np.arange(count, count + len(padding))
    pays = estimated_cost(model, count + len(padding), given) <= (1 - WORTH_SAVING) * given
    if not (pays or context.current().always_flatten):
        return None
    gather_indices = torch.from_numpy(np.concatenate([*queries, padding]))[None]
    key_slots = None if count == len(tokens) else torch.from_numpy(np.concatenate(keys))
    layout = TokenLayout(batch, gather_indices, None, torch.from_numpy(slots))
    return FlatBatch(layout, _segments(queries, None), _segments(keys, key_slots))


def _common_prefix_length(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differ = (first[:length] != second[:length]).any(1)
    return int(differ.argmax()) if differ.any() else length


def _segments(parts: list[Array], indices: torch.Tensor | None) -> Segments:
    lengths = list(map(len, parts))
    return Segments(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu"), max(lengths), indices)
