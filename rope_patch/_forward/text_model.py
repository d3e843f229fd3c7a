"""The text model's forward wrapper: reads the batch, passes metadata down, and verifies that every layer used it."""

import functools
import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch import record
from rope_patch._batch.arguments import Arguments, has_plain_mask, tokens_of
from rope_patch._batch.host import Array, is_traced
from rope_patch._batch.record import Batch
from rope_patch._errors import RopePatchError
from rope_patch._forward import context, savings
from rope_patch._forward.backends import flash
from rope_patch._forward.backends.unpacked import run_unpacked
from rope_patch._forward.layout import scatter_outputs
from rope_patch._forward.metadata import KEYWORD, AttentionMetadata, build_metadata
from rope_patch._generation import recurrent_cache
from rope_patch._kernels import availability
from rope_patch._models import backbones, distributed, releases, third_party
from rope_patch._patching import Function, Ledger, argument_binder, origin
from rope_patch._patching.engine import engine
from rope_patch._reporting import notices, optimisations


def wrap_forward(ledger: Ledger, original: Function) -> Function:
    """Wrap a text model's forward. `ledger` already holds the mask and attention hooks that read the metadata."""
    bind, hooks = argument_binder(original), list(ledger.sites)
    # The models in which some layer was seen to ignore the metadata.
    models_ignoring_metadata: weakref.WeakSet[Any] = weakref.WeakSet()

    def hooks_are_in_place() -> bool:
        if torch.compiler.is_compiling():
            return all(getattr(site.owner, site.name) is site.ours for site in hooks)
        return all(site.in_effect() for site in hooks)

    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        arguments, run = bind(args, kwargs), functools.partial(original, model)
        if not (_may_need_metadata(model, arguments, ledger) and hooks_are_in_place()):
            return guard_backward(model, run(*args, **kwargs), used_metadata=False)
        batch, contents = read_batch(arguments)
        output = metadata = None
        while output is None:
            ignores_metadata = batch.is_on_host and model in models_ignoring_metadata
            if ignores_metadata and batch.packed and has_plain_mask(arguments):
                output = run_unpacked(model, run, arguments, batch)
                break
            may_save = not ignores_metadata and savings.are_requested(arguments)
            flat = savings.plan(model, arguments, batch, contents) if may_save else None
            if (metadata := build_metadata(model, arguments, batch, flat)) is None:
                output = run(*args, **kwargs)
            elif (output := _verify(model, run(**_with_metadata(arguments, batch, metadata)), metadata)) is None:
                models_ignoring_metadata.add(model)
                ledger.note(f"packed rows are unpacked, and no tokens are saved, because {_cause(model)}")
        if batch.is_on_host and backbones.has_linear_attention(model):
            recurrent_cache.note(model, releases.cache_of(output), batch)
        return guard_backward(model, output, used_metadata=metadata is not None or ignores_metadata)

    return forward


def packs_by_masks(model: Any) -> bool:
    """Whether this model's forward has the wrapper, and only layers of the kinds that it was tested with."""
    ledger = engine.active.get(("packing", origin(type(model).forward)))
    if ledger is None or not isinstance(model, ledger.sites[-1].owner) or ledger.displaced():
        return False
    kinds = set(getattr(model.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    return not kinds or (kinds == {"linear_attention"} and any(hasattr(layer, "linear_attn") for layer in model.layers))


def has_known_attention(model: Any) -> bool:
    implementation = model.config._attn_implementation or "eager"
    return implementation in ("sdpa", "eager", "flex_attention") or "flash" in implementation


def read_batch(arguments: Arguments) -> tuple[Batch, Array | None]:
    """The batch, and which placeholders hold equal images. A vision model has read both already, if there is one."""
    media = None if torch.compiler.is_compiling() else context.current().media
    if media is not None and media.describes(arguments):
        return media.read(arguments)
    return record.read(arguments, releases.past_length(arguments)), None


def _may_need_metadata(model: Any, arguments: Arguments, ledger: Ledger) -> bool:
    """Reading a batch costs one host sync, so it is skipped wherever the plugin would change nothing."""
    tokens, cache = tokens_of(arguments), releases.cache_of(arguments)
    if tokens is None or tokens.ndim < 2 or torch.jit.is_tracing() or tokens.numel() == 0:
        return False
    recurrent_cache.check(cache)
    has_boundaries, implementation = arguments.get("cu_seq_lens_q") is not None, model.config._attn_implementation or ""
    if (tokens.shape[1] == 1 and not has_boundaries) or not (cache is None or hasattr(cache, "get_seq_length")):
        return False
    if third_party.handles_packing(model, arguments) or not record.shapes_fit(arguments):
        return False
    if not has_known_attention(model) or ("flash" in implementation and _is_flash_replaced(implementation)):
        if not torch.compiler.is_compiling():
            ledger.note(f"left to other code under attn_implementation={implementation!r}")
            for name in context.current().savings:
                optimisations.record_off(name, f"attn_implementation={implementation!r} runs unknown code. Use sdpa.")
        return False
    may_be_packed, traced = has_boundaries or arguments.get("position_ids") is not None, is_traced(tokens)
    if not has_plain_mask(arguments):
        # Attention follows the caller's mask. Linear attention cannot, and still needs the boundaries.
        needs_boundaries = may_be_packed and cache is None and backbones.has_linear_attention(model)
        return needs_boundaries or savings.are_requested(arguments)
    # With a cache, cu_seq_lens describe the cached keys as well, so they go to the kernel as they are.
    if "flash" in implementation and cache is not None and (traced or (has_boundaries and cache.get_seq_length() > 0)):
        return False
    if may_be_packed or traced:
        return may_be_packed
    # Transformers syncs to the host for a mask anyway, so reading one adds no wait.
    has_state = cache is not None and backbones.has_linear_attention(model)
    return arguments.get("attention_mask") is not None or has_state or savings.are_requested(arguments)


def _is_flash_replaced(implementation: str) -> bool:
    table = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    return not torch.compiler.is_compiling() and not flash.is_unpatched(table.get(implementation))


def _with_metadata(arguments: Arguments, batch: Batch, metadata: AttentionMetadata) -> dict[str, Any]:
    """The arguments for the original forward, with the metadata, and in the flat layout if there is one."""
    inputs = dict(arguments)
    if inputs.get("position_ids") is None and batch.is_on_host:
        if batch.packed and not batch.past:
            inputs["position_ids"] = batch.on_device(batch.counted_positions())
        elif metadata.layout is not None:
            inputs["position_ids"] = torch.arange(batch.length, device=batch.device)[None]
    if metadata.layout is not None:
        inputs = {**metadata.layout.gather_arguments(inputs), "use_cache": False}
        # Gemma 4 would cut the flat row to these columns. The head cuts the original rows to them anyway.
        inputs.pop("logits_to_keep", None)
    mask = metadata if has_plain_mask(arguments) else metadata.backend.attention_mask
    return {**inputs, "attention_mask": mask, KEYWORD: metadata}


def _verify(model: Any, output: Any, metadata: AttentionMetadata) -> Any:
    """Return the output in the batch's own shape, or None if a layer ignored the metadata and the batch must rerun."""
    backend, usage = metadata.backend, metadata.usage
    if not (backend.batch.is_on_host and usage.is_required) or every_layer_used_metadata(model, usage.events):
        for kind, message in usage.repairs.items():
            notices.repaired(kind, message)
        return output if metadata.layout is None else scatter_outputs([output], [metadata.layout])
    # Attention that ignores the metadata may be sequence parallel, and have only a part of each row.
    has_whole_rows = usage.events.count("attention") >= len(backbones.attention_layers(model))
    can_run_again = not distributed.several_ranks() or (has_whole_rows and not distributed.ranks_run_in_step(model))
    if backend.mask_is_plain and can_run_again:
        return None
    if metadata.layout is not None:
        raise RopePatchError(f"In this run, {_cause(model)}. Pass skip={sorted(context.BOTH_SAVINGS)} for this model.")
    if not backend.masks_are_unpatched or "mask dropped" in usage.events:
        raise RopePatchError(
            f"This batch packs several samples into a row, but {_cause(model)}, so they may see each other. Turn "
            'packing and padding_free off, or take that hook or layer out. skip=["packing"] gives the unpatched result.'
        )
    message = f"it seems that {_cause(model)}. It was given transformers' own mask, so check that it applies that mask."
    notices.say_once("unverified", message)
    return output


def _cause(model: Any) -> str:
    return f"a layer of {type(model).__name__} was hooked or replaced, and did not use the batch's boundaries"


def every_layer_used_metadata(model: Any, events: list[str]) -> bool:
    """Whether each layer recorded that it applied the boundaries. Compiled layers cannot record, and are trusted."""
    layers = model.layers[: model.config.num_hidden_layers]
    # Pipeline parallelism puts a subclass of Identity in place of each layer that another rank holds.
    layers = [layer for layer in layers if not isinstance(layer, torch.nn.Identity)]
    if "linear_attention_packing" in engine.settings.skip:
        layers = [layer for layer in layers if not hasattr(layer, "linear_attn")]
    missing = len(layers) - events.count("attention") - min(events.count("convolution"), events.count("recurrence"))
    return "mask dropped" not in events and (missing <= 0 or missing <= sum(map(third_party.is_compiled, layers)))


def guard_backward(model: Any, output: Any, used_metadata: bool) -> Any:
    """Checkpointed layers run again in the backward pass, and must find the same patches in place."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return output
    hidden, removals = output[0], engine.removals

    def check(_: Tensor) -> None:
        if engine.removals != removals and third_party.is_checkpointed(model):
            raise RopePatchError(
                "Patches were taken out between this batch's forward and backward passes, so gradient checkpointing "
                "would recompute something else. Call backward() before revert() or apply(), or run the forward again."
            )

    if hidden.requires_grad and not is_traced(hidden) and (used_metadata or availability.use_triton(hidden)):
        hidden.register_hook(check)
    return output
