"""Syncs one call of a vision model to the host, and computes the M-RoPE position ids of its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch import record
from rope_patch._batch.arguments import TYPES, Arguments, has_grids, has_mrope_ids
from rope_patch._batch.media import AUDIO, IMAGE, VIDEO, Scheme
from rope_patch._batch.placement import types_agree, unfilled_run
from rope_patch._batch.positions import media_positions, text_positions
from rope_patch._batch.record import Batch
from rope_patch._forward import context
from rope_patch._forward.vision import lost_pixels
from rope_patch._generation import rope_deltas
from rope_patch._models import code_origin, distributed, releases
from rope_patch._models.rope_index_rules import POSITION_METHODS, RopeIndexRules
from rope_patch._patching.ledger import is_ours
from rope_patch._reporting import notices


@dataclass
class BatchPositions:
    batch: Batch
    # [4, rows, length], or the caller's own three or four rows.
    positions: Tensor
    # The RoPE deltas at the end of the cache, as `rope_deltas` keeps them.
    rope_delta: Tensor | None
    # Whether the model's `rope_deltas` is now this call's.
    published: bool


def is_left_to_us(model: Any) -> bool:
    """Whether the plugin computes this model's position ids. It does not if other code overrides that method."""
    if torch.compiler.is_compiling():
        own = [] if is_ours(type(model).get_rope_index) else ["get_rope_index"]
    else:
        own = [name for name in POSITION_METHODS if not code_origin.is_untouched(getattr(type(model), name, None))]
    if own := own + [name for name in POSITION_METHODS if name in vars(model)]:
        notices.say_once(
            "own_rope_index",
            f"{type(model).__name__} has its own {own[0]}, so rope_patch leaves its position ids alone.",
        )
    return not own


def read(model: Any, rules: RopeIndexRules, arguments: Arguments, media: bool = True) -> Batch:
    past = releases.past_length(arguments)
    if not media and not lost_pixels.is_free_to_check(arguments):
        if arguments.get("input_ids") is None and distributed.is_sharded(model.get_input_embeddings()):
            # A rank with media calls the embedding below, and every rank must take part in gathering its weight.
            _embeddings_of([0], model, arguments["inputs_embeds"].device)
        return record.read(arguments, past)
    scheme, ids = rules.spec.scheme(model.config), None
    if arguments.get("input_ids") is None:
        # Like transformers, recognise the vision tokens by their embeddings. All others get the id -1.
        embeddings, special = arguments["inputs_embeds"], scheme.special_tokens()
        ids = torch.full(embeddings.shape[:2], -1, device=embeddings.device)
        for token, vector in zip(special, _embeddings_of(special, model, embeddings.device), strict=True):
            ids.masked_fill_((embeddings == vector).all(-1), token)
    return record.read(arguments, past, scheme, ids)


def _embeddings_of(ids: Sequence[int], model: Any, device: torch.device) -> Tensor:
    with torch.no_grad():
        return model.get_input_embeddings()(torch.tensor(ids).to(device, non_blocking=True)).to(device)


def compute(
    model: Any, rules: RopeIndexRules, arguments: Arguments, media: bool, for_generate: bool = False
) -> BatchPositions:
    batch, given = read(model, rules, arguments, media), arguments.get("position_ids")
    own_cache, scheme = releases.cache_of(arguments), None if batch.grids is None else rules.spec.scheme(model.config)
    tokens = None if scheme is None or for_generate or batch.past else batch.tokens
    if scheme is not None and tokens is not None and (unfilled := unfilled_run(arguments, tokens, scheme)):
        lost_pixels.report(arguments, model.training and torch.is_grad_enabled(), *unfilled)
    rope_delta = recalled = rope_deltas.recall(own_cache, batch, for_generate)
    if has_mrope_ids(arguments):
        return BatchPositions(batch, arguments["position_ids"], rope_delta, True)
    if rope_delta is None and own_cache is not None and given is None:
        rope_delta = rope_deltas.for_foreign_cache(model, rules, batch)
    added, skip_padding = None, for_generate or rules.text_skips_padding or (has_grids(arguments) and not batch.past)
    if batch.media and scheme is not None:
        _count_repairs(rules, scheme, arguments, batch)
        positions, added = media_positions(batch, scheme, rope_delta, rules.pad, given)
    else:
        positions = text_positions(batch, rope_delta, rules.pad, skip_padding, given)
        # In later releases, the unpatched forward also adds stored RoPE deltas to embeddings that have no cache.
        in_forward = rules.computes_positions_apart and not for_generate
        takes_deltas = recalled is not None or (in_forward and arguments.get("input_ids") is None)
        if takes_deltas and given is None and not torch.compiler.is_compiling():
            # Given a mask, it computes position ids for every column of it, the cached ones too.
            would_crash = recalled is not None and in_forward and arguments.get("attention_mask") is not None
            rope_deltas.count_if_stale(model, own_cache, batch, would_crash)
    published = batch.is_on_host and (bool(batch.media) or (skip_padding and given is None))
    if published:
        rope_deltas.publish(model, rules, batch, positions, added)
    return BatchPositions(batch, positions, rope_delta, published)


def _count_repairs(rules: RopeIndexRules, scheme: Scheme, arguments: Arguments, batch: Batch) -> None:
    # The position ids of the plugin's own packing collator are meant to be completed here.
    is_intended = not torch.compiler.is_compiling() and context.current().packed_by_plugin
    if is_intended or all(placed.blocks.modality is AUDIO for placed in batch.media):
        return
    if batch.positions is not None:
        cause = "2-D position_ids"
    elif arguments.get("input_ids") is None:
        cause = "inputs_embeds"
    elif scheme.audio is not None and arguments.get("attention_mask") is None:
        cause = "no attention_mask"
    else:
        count_rope_index_faults(rules, scheme, arguments, batch)
        return
    notices.repaired(
        "flat_positions", f"with {cause}, images would get the position ids of text. They now get M-RoPE position ids."
    )
    if batch.unclear is not None:
        notices.say_once(
            "unclear_images",
            "the position ids decrease within a row that has images. rope_patch assumes that each image shifts all "
            "later tokens, which is right for a shared prefix. If the images are in separate branches, pass "
            "position_ids of shape [4, batch, seq].",
        )


def count_rope_index_faults(rules: RopeIndexRules, scheme: Scheme, arguments: Arguments, batch: Batch) -> None:
    """Count the ways in which the unpatched `get_rope_index` would have failed on this batch."""
    assert batch.tokens is not None
    if scheme.audio is not None:
        use_audio = bool(arguments.get("use_audio_in_video"))
        if any(((item.interleaved() > 0) != use_audio).any() for item in batch.media if item.blocks.modality is VIDEO):
            notices.repaired(
                "audio_in_video",
                f"use_audio_in_video={use_audio} did not fit every video, so the ids say which ones have a soundtrack.",
            )
        return
    if rules.reads_types and not all(types_agree(batch.tokens, placed) for placed in batch.media):
        notices.repaired(
            "token_types",
            f"{TYPES} was missing or did not line up with input_ids, so the positions come from the ids and grids.",
        )
    for blocks in (placed.blocks for placed in batch.media):
        if not len(blocks.sizes) or (blocks.modality is IMAGE and scheme.tokens_per_second == 1):
            continue
        # Test transformers on one item: any image, or the longest video, which shows a wrong time step best.
        grid, seconds = (1, 2, 2), 1.0
        if blocks.modality is not IMAGE:
            item = blocks.grids[:, 0].argmax()
            frames, height, width = blocks.grids[item].tolist()
            frames = min(frames, 2) if scheme.video_time == "timestamps" else frames
            grid = (frames, 2, 2 * max(height, width) // scheme.merge)
            seconds = 1.0 if blocks.intervals is None else float(blocks.intervals[item]) / scheme.tokens_per_second
        if rules.misplaces(blocks.modality, grid, seconds, scheme.tokens_per_second):
            notices.repaired(
                f"{blocks.modality.name}_time",
                f"this transformers release gives {blocks.modality.name}s wrong time positions. They are fixed.",
            )
