"""Dispatches the convolution and recurrence of gated delta rule layers to a backend that separates packed samples."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._forward.metadata import KEYWORD
from rope_patch._models import Family, releases, source
from rope_patch._patching import Function, Ledger, NotNeeded, UpstreamChanged, require
from rope_patch._patching.views import View


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    mixer = source.Forward(module, family.class_name(family.linear_attention))
    layers = (name for name, value in vars(module).items() if name.endswith("DecoderLayer") and isinstance(value, type))
    decoder = next(forward for name in layers if "linear_attn" in (forward := source.Forward(module, name)).names)
    if releases.keeps_kernels_on_the_layer(mixer.names):
        mixer.uses("causal_conv1d_fn")
        site = ledger.wrap(mixer.owner, "forward", _swapping_the_layers_kernels)
        if not decoder.passes_kwargs_to("linear_attn"):
            ledger.wrap(decoder.owner, "forward", partial(_passing_metadata_on, receiver=site.ours))
        return
    decoder.must_pass_kwargs_to("linear_attn")
    mixer.must_pass_kwargs_to("torch_chunk_gated_delta_rule")
    if not mixer.passes_kwargs_to("causal_conv1d_forward"):
        mixer.must_pass_kwargs_to("causal_conv1d_fn")
    ledger.wrap(module, "causal_conv1d_fn", partial(_through_backend, "convolve"))
    ledger.wrap(module, "torch_chunk_gated_delta_rule", partial(_through_backend, "recur"))


def _through_backend(method: str, kernel: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        if (metadata := kwargs.pop(KEYWORD, None)) is None:
            return kernel(*args, **kwargs)
        return getattr(metadata.linear_attention, method)(kernel, *args, **kwargs)

    return run


def _passing_metadata_on(original: Function, receiver: Function) -> Function:
    """Pass the attention metadata to `linear_attn`, in releases whose decoder layer drops keyword arguments."""

    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        metadata, mixer = kwargs.get(KEYWORD), getattr(layer, "linear_attn", None)
        if metadata is not None and mixer is not None and type(mixer).forward is receiver:
            layer = View(layer, linear_attn=partial(mixer, **{KEYWORD: metadata}))
        return original(layer, *args, **kwargs)

    return forward


def _swapping_the_layers_kernels(original: Function) -> Function:
    """Dispatch to the backend in releases that keep the kernels as attributes of the layer."""

    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if (metadata := kwargs.pop(KEYWORD, None)) is not None:
            backend, convolution = metadata.linear_attention, layer.causal_conv1d_fn
            layer = View(
                layer,
                causal_conv1d_fn=partial(backend.convolve, convolution or partial(_call_conv1d, layer.conv1d)),
                chunk_gated_delta_rule=partial(backend.recur, layer.chunk_gated_delta_rule),
            )
        return original(layer, *args, **kwargs)

    return forward


def _call_conv1d(conv1d: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # Call the module instead of reading its weight, because offloading loads the weight in a forward hook.
    return torch.nn.functional.silu(conv1d(x)[..., : x.shape[-1]])


def install_padding(family: Family, module: ModuleType, ledger: Ledger) -> None:
    """Mask the padding in a batch of one row too, which some releases skip."""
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
