"""Chooses how attention will honour a batch's boundaries: by a dense mask, the varlen kernel or flash attention."""

from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from rope_patch._batch.arguments import Arguments, has_plain_mask, tokens_of
from rope_patch._batch.distinct import Distinct
from rope_patch._batch.host import is_traced
from rope_patch._batch.segments import Segments
from rope_patch._errors import RopePatchError
from rope_patch._forward import attention, linear_attention, once
from rope_patch._forward.handoff import Flat, Handoff
from rope_patch._models import Family, releases, source, third_party
from rope_patch._patching import Ledger, NotNeeded, Unsupported, origin
from rope_patch._patching.engine import engine
from rope_patch._reporting import notices
from rope_patch.ops import _varlen
from rope_patch.ops._gather import Repeat

# A soft cap is looked for in each layer, since most configs leave it off.
_OPTIONS_OF_PLAIN_ATTENTION = frozenset(
    {"attention_mask", "dropout", "scaling", "sliding_window", "position_ids", "output_attentions", "softcap"}
)


def install_varlen(family: Family, module: ModuleType, ledger: Ledger) -> None:
    """Changes nothing: that the patch is active is what lets `choose` take the kernel."""
    forward = source.Forward(module, family.class_name(family.attention))
    forward.uses(attention.TABLE)
    forward.must_only_pass_on("attention_mask", "attention_interface")
    if unknown := forward.keywords_to("attention_interface") - _OPTIONS_OF_PLAIN_ATTENTION:
        raise Unsupported(f"{forward.label} gives its attention {', '.join(sorted(unknown))}, which the kernel lacks")
    if not _varlen.find_kernel():
        raise NotNeeded(f"torch {torch.__version__} has no usable varlen attention, so sdpa is kept")


def worth_reading(model: Any, arguments: Arguments) -> bool:
    tokens, mask, cache = tokens_of(arguments), arguments.get("attention_mask"), releases.cache_of(arguments)
    told, traced = arguments.get("cu_seq_lens_q") is not None, is_traced(tokens)
    may_be_packed = told or arguments.get("position_ids") is not None
    if not has_plain_mask(arguments):
        # Attention follows the user's mask. Linear attention cannot, and still needs the boundaries.
        return may_be_packed and cache is None and linear_attention.is_in(model)
    # With a cache, cu_seq_lens describe the cached keys as well: the caller is steering the kernel.
    if (
        "flash" in model.config._attn_implementation
        and cache is not None
        and (traced or (told and cache.get_seq_length() > 0))
    ):
        return False
    if may_be_packed or traced:
        return may_be_packed
    # Stock reads a mask too, so that costs no further wait.
    return mask is not None or once.is_asked_for(arguments) or (cache is not None and linear_attention.is_in(model))


def choose(
    module: ModuleType, table: Any, model: Any, arguments: Arguments, handoff: Handoff, distinct: Distinct | None
) -> bool:
    """Fill the handoff in, and say whether the batch needs anything of ours."""
    batch, implementation = handoff.batch, model.config._attn_implementation
    handoff.routed = True
    if distinct is not None:
        handoff.flat = Flat(distinct.places.view(batch.rows, batch.length) - 1, distinct.sources, batch.device)
    if batch.numbered:
        handoff.mask = (arguments["attention_mask"] != 0).long()
    if batch.is_on_host and batch.unclear is not None:
        notices.say_once(
            "unclear_positions",
            "some position ids fall or repeat, but do not read as packed samples, so transformers' own reading of "
            "them stands. If they are meant as packing, pass cu_seq_lens_q, which marks the boundaries for certain.",
        )
    hybrid = linear_attention.is_in(model) and linear_attention.prepare(module, model, arguments, handoff)
    if not handoff.mask_is_plain:
        return batch.packed
    needed = handoff.needs_receipts or hybrid or batch.numbered
    if "flash" in implementation:
        if batch.packed and batch.past > 0:
            raise RopePatchError(
                f"The position ids restart within a row, and the cache already holds {int(batch.past)} tokens. Flash "
                "attention cannot keep packed samples apart behind a cache or a tuned prefix. Use "
                'attn_implementation="sdpa", or one sample to a row.'
            )
        handoff.flash = _flash_segments(handoff) if batch.packed else None
        return needed or batch.unclear is None
    # Generation brings a cache, and keeps sdpa.
    if implementation == "sdpa" and releases.cache_of(arguments) is None:
        _try_varlen(module, table, model, arguments, handoff, distinct)
    mrope_rows = batch.positions is None and handoff.position_ids is not None
    may_be_cut = handoff.mask is None and (batch.jumps is not None or mrope_rows or bool(batch.media))
    return needed or may_be_cut or handoff.varlen is not None


def _flash_segments(handoff: Handoff) -> Segments:
    batch = handoff.batch
    if (segments := batch.segments()) is None:
        assert batch.starts is not None
        segments = Segments.of(batch.starts, batch.attention_mask, batch.length)
    return segments.to(batch.device)


def _try_varlen(
    module: ModuleType, table: Any, model: Any, arguments: Arguments, handoff: Handoff, distinct: Distinct | None
) -> None:
    batch = handoff.batch
    by_samples = batch.packed or distinct is not None
    ledger = engine.active.get(("varlen_packing" if by_samples else "varlen_padding", module.__name__))
    if ledger is None or batch.unclear is not None or not (batch.is_on_host or batch.collated is not None):
        return
    _, holes, right_padded = (False,) * 3 if batch.packed else batch.padding()
    if not by_samples and (
        batch.attention_mask is None or not _varlen.pays_for_padding(batch.rows, batch.length, right_padded)
    ):
        return
    # A window counts the columns, so it is only without holes that it counts the tokens.
    if holes or (batch.attention_mask is not None and not batch.attention_mask.any()):
        return
    if distinct is not None and len(distinct.sources) != distinct.queries.cu_seqlens[-1]:
        return  # Its padding is kept.
    if not (layers := [layer.self_attn for layer in model.layers if getattr(layer, "self_attn", None) is not None]):
        return
    obstacles = [_obstacle(module, model, arguments, layers) or _replaced(table, distinct)] * len(layers)
    obstacles = obstacles if any(obstacles) else [attention.varlen_obstacle(layer) for layer in layers]
    for obstacle in dict.fromkeys(filter(None, obstacles)) if batch.is_on_host else ():
        ledger.note(f"sdpa is kept {obstacle}")
    if any(obstacles):
        # Layers of one kind share a mask. Gemma 4's sliding layers fit the kernel, and its wide global ones do not.
        kinds = getattr(model.config, "layer_types", None) or ()
        sliding = [each for kind, each in zip(kinds, obstacles, strict=False) if kind == "sliding_attention"]
        if len(kinds) != len(layers) or not sliding or any(sliding):
            return
        handoff.varlen_needs_window = True
    shape = model.config.num_attention_heads, max(map(attention.head_dim, layers)), batch.device
    if distinct is not None:
        handoff.varlen = _varlen.VarlenMetadata.of(distinct.queries, replace(distinct.keys, indices=None), *shape)
        if handoff.varlen is not None and distinct.keys.indices is not None:
            handoff.varlen.repeat = Repeat(distinct.keys.indices, len(distinct.sources), batch.device)
        return
    samples = batch.segments()
    assert samples is not None
    if not batch.is_on_host:
        fits = _varlen.one_call_takes(batch.rows * batch.length, len(samples.cu_seqlens) - 1, *shape[:2])
        handoff.varlen = _varlen.VarlenMetadata(samples) if fits else None
        return
    if right_padded and batch.attention_mask is not None:
        handoff.row_ends = _varlen.VarlenMetadata.of(Segments.of_row_ends(batch.attention_mask), samples, *shape)
    handoff.varlen = (
        None if right_padded and handoff.row_ends is None else _varlen.VarlenMetadata.of(samples, samples, *shape)
    )


def _replaced(table: Any, distinct: Distinct | None) -> str | None:
    # Unsloth's only chooses among kernels, and none of them takes a flat row.
    plain = source.is_from_transformers(table["sdpa"]) or (
        distinct is not None and origin(table["sdpa"]).startswith("unsloth")
    )
    return None if plain else "where another library has replaced it"


def _obstacle(module: ModuleType, model: Any, arguments: Arguments, layers: list[Any]) -> str | None:
    tokens = tokens_of(arguments)
    if obstacle := _varlen.hardware_obstacle(
        tokens.device, tokens.dtype if tokens.is_floating_point() else model.dtype
    ):
        return obstacle
    if arguments.get("output_attentions") or model.config.output_attentions:
        return "with output_attentions"
    if third_party.may_read_the_mask([*model.layers, *layers], module):
        return "where other code sees the attention mask"
    causal = all(getattr(owner, "is_causal", True) for owner in (model.config, *layers))
    if not causal or arguments.get("is_causal") is False:
        return "for attention that is not causal"
    return None
