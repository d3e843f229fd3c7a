"""Gets a batch's boundaries and padding to the layers of the gated delta rule."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rope_patch._batch.arguments import Arguments
from rope_patch._batch.record import Batch
from rope_patch._errors import RopePatchError
from rope_patch._forward.convolution import convolve
from rope_patch._forward.handoff import KEYWORD, Handoff
from rope_patch._forward.recurrence import recur
from rope_patch._models import Family, releases, source
from rope_patch._patching import Ledger, NotNeeded, UpstreamChanged, require
from rope_patch._patching.engine import engine
from rope_patch._patching.ledger import Function
from rope_patch._patching.views import View


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    assert family.linear_attention is not None
    mixer = source.Forward(module, family.class_name(family.linear_attention))
    layers = (name for name, each in vars(module).items() if name.endswith("DecoderLayer") and isinstance(each, type))
    decoder = next(each for name in layers if "linear_attn" in (each := source.Forward(module, name)).names)
    if releases.keeps_kernels_on_the_layer(mixer.names):
        mixer.uses("causal_conv1d_fn")
        site = ledger.wrap(mixer.owner, "forward", _with_restarting_attributes)
        if not decoder.passes_kwargs_to("linear_attn"):
            ledger.wrap(decoder.owner, "forward", functools.partial(_handing_on, receiver=site.ours))
        return
    decoder.must_pass_kwargs_to("linear_attn")
    mixer.must_pass_kwargs_to("torch_chunk_gated_delta_rule")
    if not mixer.passes_kwargs_to("causal_conv1d_forward"):
        mixer.must_pass_kwargs_to("causal_conv1d_fn")
    ledger.wrap(module, "causal_conv1d_fn", functools.partial(_when_told, restarting=convolve))
    ledger.wrap(module, "torch_chunk_gated_delta_rule", functools.partial(_when_told, restarting=recur))


def is_in(model: Any) -> bool:
    return "linear_attention" in (getattr(model.config, "layer_types", None) or ())


def prepare(module: ModuleType, model: Any, arguments: Arguments, handoff: Handoff) -> bool:
    """Ready the handoff for these layers, and say whether they need it."""
    batch, restarts = handoff.batch, ("linear_attention_packing", module.__name__) in engine.active
    left, holes, _ = batch.padding() if batch.is_on_host else (False,) * 3
    if restarts and batch.is_on_host and batch.past:
        _refuse_where_the_state_is_lost(model)
        # Padding between the cached tokens and the new ones.
        holes = holes or (
            left
            and batch.attention_mask is not None
            and bool((~batch.attention_mask[:, :1] & (_cached_tokens(batch) > 0)).any())
        )
    if restarts and holes:
        handoff.repairing(
            "holes in linear attention",
            "transformers would have let the padding between a row's tokens into linear attention. It is passed over.",
        )
    elif left and batch.rows == 1 and not batch.past and ("linear_attention_padding", module.__name__) in engine.active:
        handoff.repairing(
            "padded linear attention",
            "at batch size 1 transformers would have fed left padding into linear attention. It is now masked.",
        )
    if holes or handoff.flat is not None:
        handoff.attention_mask = batch.on_device(batch.attention_mask)
    if batch.packed or handoff.attention_mask is not None:
        handoff.number_samples()
    # Without their packages, the layers refuse boundaries, even those of a single sample.
    return bool(handoff.repairs) or arguments.get("cu_seq_lens_q") is not None


def _cached_tokens(batch: Batch) -> Any:
    return batch.past - (0 if batch.past_padding is None else batch.past_padding)


def _refuse_where_the_state_is_lost(model: Any) -> None:
    mixer = next(layer.linear_attn for layer in model.layers if hasattr(layer, "linear_attn"))
    if releases.keeps_kernels_on_the_layer(frozenset(vars(mixer))):
        raise RopePatchError(
            "This call adds several tokens to a cache, and this transformers would restart linear attention at them. "
            "Feed them one at a time, start again with the whole conversation, or use transformers 5.17 or later."
        )


def _when_told(original: Function, restarting: Function) -> Function:
    def function(*args: Any, **kwargs: Any) -> Any:
        handoff = kwargs.pop(KEYWORD, None)
        return original(*args, **kwargs) if handoff is None else restarting(original, handoff, *args, **kwargs)

    return function


def _handing_on(original: Function, receiver: Function) -> Function:
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        handoff, mixer = kwargs.get(KEYWORD), getattr(layer, "linear_attn", None)
        if handoff is not None and mixer is not None and type(mixer).forward is receiver:
            layer = View(layer, linear_attn=functools.partial(mixer, **{KEYWORD: handoff}))
        return original(layer, *args, **kwargs)

    return forward


def _with_restarting_attributes(original: Function) -> Function:
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        handoff = kwargs.pop(KEYWORD, None)
        if handoff is not None:
            convolution = layer.causal_conv1d_fn or functools.partial(_through_module, layer.conv1d)
            layer = View(
                layer,
                causal_conv1d_fn=functools.partial(convolve, convolution, handoff),
                chunk_gated_delta_rule=functools.partial(recur, layer.chunk_gated_delta_rule, handoff),
            )
        return original(layer, *args, **kwargs)

    return forward


def _through_module(conv1d: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # The module is called, and not only read, because offloading fetches its weight in a hook.
    return functional.silu(conv1d(x)[..., : x.shape[-1]])


def install_padding(family: Family, module: ModuleType, ledger: Ledger) -> None:
    name = "apply_mask_to_padding_states"
    states = require(module, name)(torch.ones(1, 2, 1), torch.tensor([[0, 1]])).flatten().tolist()
    if states == [0, 1]:
        raise NotNeeded("this release masks the padding of a single row")
    if states != [1, 1]:
        raise UpstreamChanged(f"{name} no longer masks or keeps its input")
    ledger.wrap(module, name, _masking_a_single_row, checkpointed=True)


def _masking_a_single_row(original: Function) -> Function:
    def apply_mask(hidden_states: Tensor, attention_mask: Tensor | None) -> Any:
        if attention_mask is not None and attention_mask.shape == (1, hidden_states.shape[1]):
            return hidden_states * attention_mask[..., None].to(hidden_states.dtype)
        return original(hidden_states, attention_mask)

    return apply_mask
