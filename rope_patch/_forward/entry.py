"""The text model's forward: reads the batch, hands it down, and checks that every layer used it."""

import functools
import inspect
import re
import sys
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch import record
from rope_patch._batch.arguments import tokens_of
from rope_patch._batch.host import is_traced
from rope_patch._errors import RopePatchError
from rope_patch._forward import attention, linear_attention, masks, once, routes, unpacking
from rope_patch._forward.handoff import KEYWORD, Handoff
from rope_patch._generation import recurrent_cache
from rope_patch._kernels import availability
from rope_patch._models import Family, releases, source, third_party
from rope_patch._patching import Ledger, Unsupported, UpstreamChanged, origin, require
from rope_patch._patching.engine import engine
from rope_patch._patching.ledger import Function
from rope_patch._reporting import notices


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    inputs = ("input_ids", "attention_mask", "position_ids", "inputs_embeds")
    forward = source.Forward(module, family.class_name(family.text_model), *inputs)
    forward.uses("create_causal_mask")
    forward.uses("layers")
    forward.must_pass_kwargs_to("layer")
    builders = {name for name in forward.names if re.fullmatch(r"(create|_update|_prepare)_\w*mask\w*", name)}
    # These get the plain mask. Should attention follow one of them, it does not sign, and the batch is unpacked.
    others = {name: module for name in builders if name == releases.RECURRENT_MASK_FUNCTION or "bidirectional" in name}
    others[releases.RECURRENT_MASK_METHOD] = forward.owner
    if unknown := builders.difference(masks.CAUSAL_BUILDERS, others):
        raise Unsupported(f"{forward.label} builds a mask with {', '.join(sorted(unknown))}")
    forward.must_only_pass_on("attention_mask", *builders, "layer", "mask_function")
    if not hasattr(sys.modules["transformers.masking_utils"], "TransformGetItemToIndex"):
        raise Unsupported(f"transformers cannot build a mask for packed samples on torch {torch.__version__}")

    for name in builders.intersection(masks.CAUSAL_BUILDERS):
        if not {"and_mask_function", "kwargs"}.intersection(inspect.signature(require(module, name)).parameters):
            raise UpstreamChanged(f"{name} no longer takes and_mask_function")
        ledger.wrap(module, name, functools.partial(masks.causal, sliding=masks.CAUSAL_BUILDERS[name]))
    for name in builders.intersection(others):
        ledger.wrap(others[name], name, masks.padding_only)
    table = attention.install(module, ledger)
    ledger.wrap(forward.owner, "forward", _Entry(module, table, forward.parameters, ledger).wrap)


def serves(model: Any) -> bool:
    """Whether this model's forward is an entry, with all that it needs still in place."""
    ledger = engine.active.get(("packing", origin(type(model).forward)))
    return ledger is not None and isinstance(model, ledger.sites[-1].owner) and not ledger.displaced()


class _Entry:
    def __init__(self, module: ModuleType, table: Any, parameters: tuple[str, ...], ledger: Ledger) -> None:
        self.module, self.table, self.parameters, self.ledger = module, table, parameters, ledger
        self.helpers = [site for site in ledger.sites if site.owner is module]
        # Models in which some layer has been seen not to use what it was handed.
        self.unproven: weakref.WeakSet[Any] = weakref.WeakSet()

    def wrap(self, original: Function) -> Function:
        def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
            from_above = kwargs.pop(KEYWORD, None)
            arguments = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
            handoff = self._read(model, arguments, from_above)
            output: Any = (
                None if handoff is None else self._run(functools.partial(original, model), model, arguments, handoff)
            )
            handed_down = output is not None
            output = output if handed_down else original(model, *args, **kwargs)
            if handoff is not None and handoff.batch.is_on_host and linear_attention.is_in(model):
                recurrent_cache.note(model, releases.cache_of(output), handoff.batch)
            if not torch.compiler.is_compiling() and torch.is_grad_enabled():
                _guard_backward(model, output, handed_down)
            return output

        return forward

    def _read(self, model: Any, arguments: dict[str, Any], from_above: Handoff | None) -> Handoff | None:
        tokens = tokens_of(arguments)
        if tokens is None or tokens.ndim < 2 or torch.jit.is_tracing() or tokens.numel() == 0:
            return None
        recurrent_cache.check(releases.cache_of(arguments))
        if tokens.shape[1] == 1 and arguments.get("cu_seq_lens_q") is None:
            return None
        if not (
            self._is_ours(model, arguments) and record.shapes_fit(arguments) and routes.worth_reading(model, arguments)
        ):
            return None
        if from_above is not None and from_above.describes(arguments):
            return from_above.for_a_pass()
        return Handoff(record.read(arguments, releases.past_length(arguments)), arguments)

    def _is_ours(self, model: Any, arguments: dict[str, Any]) -> bool:
        """False where other code decides what the positions mean, or would be handed a record that it cannot read."""
        implementation = model.config._attn_implementation or ""
        cache = releases.cache_of(arguments)
        if unpacking.is_packed_by_others(model, arguments) or not (cache is None or hasattr(cache, "get_seq_length")):
            return False
        known = attention.is_known(implementation)
        if torch.compiler.is_compiling():
            return known and all(getattr(self.module, site.name) is site.ours for site in self.helpers)
        if not known or (
            "flash" in implementation and not attention.is_unpatched_flash(self.table.get(implementation))
        ):
            self.ledger.note(f"left to other code under attn_implementation={implementation!r}")
            return False
        return all(site.in_effect() for site in self.helpers)

    def _run(self, run: Function, model: Any, arguments: dict[str, Any], handoff: Handoff) -> Any:
        """None if the batch needs nothing of ours."""
        batch = handoff.batch
        unproven = batch.is_on_host and model in self.unproven
        if unproven and batch.packed and handoff.mask_is_plain:
            return unpacking.run(model, run, arguments, batch)
        saves = not unproven and once.is_asked_for(arguments)
        distinct = once.plan(self.module, model, arguments, handoff) if saves else None
        if not routes.choose(self.module, self.table, model, arguments, handoff, distinct):
            return None
        inputs = arguments
        if batch.packed and batch.is_on_host and handoff.position_ids is None and not batch.past:
            inputs = {**inputs, "position_ids": batch.on_device(batch.counted_positions())}
        inputs = inputs if distinct is None else once.flat_arguments(inputs, handoff, distinct)
        output = run(
            **{**inputs, "attention_mask": handoff if handoff.mask_is_plain else handoff.mask, KEYWORD: handoff}
        )
        if batch.is_on_host and handoff.needs_receipts and not _all_signed(model, handoff):
            cause = f"a layer of {type(model).__name__} was hooked or replaced, and did not use the batch's boundaries"
            if not _may_run_again(model, handoff):
                return _unproven(output, handoff, cause)
            self.ledger.note(f"packed rows are unpacked, and no token is saved, where {cause}")
            self.unproven.add(model)
            del output
            return self._run(run, model, arguments, handoff.for_a_pass())
        for kind, message in handoff.repairs.items():
            notices.repaired(kind, message)
        return output if distinct is None else once.restore(output, handoff, distinct)


def _may_run_again(model: Any, handoff: Handoff) -> bool:
    # Attention that goes its own way may be sequence parallel, and have only a part of each row.
    attended = handoff.receipts.count("attention") >= sum(hasattr(layer, "self_attn") for layer in model.layers)
    alone = not third_party.several_ranks() or (attended and not third_party.ranks_run_in_step(model))
    return handoff.mask_is_plain and alone


def _all_signed(model: Any, handoff: Handoff) -> bool:
    """Whether each layer has shown that it used the boundaries. Compiled ones cannot, and are trusted."""
    count = handoff.receipts.count
    layers = [layer for layer in model.layers[: model.config.num_hidden_layers] if type(layer) is not torch.nn.Identity]
    if "linear_attention_packing" in engine.settings.skip:
        layers = [layer for layer in layers if not hasattr(layer, "linear_attn")]
    missing = len(layers) - count("attention") - min(count("convolution"), count("recurrence"))
    return not count("dropped") and (missing <= 0 or missing <= sum(map(third_party.is_compiled, layers)))


def _unproven(output: Any, handoff: Handoff, cause: str) -> Any:
    """For a call that cannot be run again, since other ranks would not follow or the mask is the caller's own."""
    if handoff.flat is not None:
        raise RopePatchError(f"{cause.capitalize()}. Pass skip=[{once.SHARING!r}, {once.DROPPING!r}] for this model.")
    if not handoff.as_stock or "dropped" in handoff.receipts:
        raise RopePatchError(
            f"This batch packs several samples into a row, but {cause}, so they may see each other. Turn packing and "
            'padding_free off, or take that hook or layer out. Pass skip=["packing"] to go on as stock would.'
        )
    notices.say_once("unproven", f"{cause}, as far as can be seen. It was given stock's own mask; check that it obeys.")
    return output


def _guard_backward(model: Any, output: Any, was_handed_down: bool) -> None:
    """Checkpointed layers run again in the backward pass, and must find the patches that they had."""
    hidden, removals = output[0], engine.removals
    if not hidden.requires_grad or is_traced(hidden) or not (was_handed_down or availability.use_triton(hidden)):
        return

    def check(_: Tensor) -> None:
        if engine.removals != removals and third_party.is_checkpointed(model):
            raise RopePatchError(
                "Patches were taken out between this batch's forward and backward passes, so gradient checkpointing "
                "would recompute something else. Call backward() before revert() or apply(), or run the forward again."
            )

    hidden.register_hook(check)
