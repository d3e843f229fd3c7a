"""Restarts Qwen3.5's short convolution and recurrent state at each sample, whichever kernels compute them."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rope_patch import _notices
from rope_patch._integrations.transformers.boundaries import text_model, upstream
from rope_patch._integrations.transformers.boundaries.batch import KEYWORD, Boundaries, is_traced
from rope_patch._integrations.transformers.views import View
from rope_patch._patching import Ledger, NotNeeded, Unsupported, require
from rope_patch._patching.ledger import Function
from rope_patch._registry import Family

# The log of a forget gate that leaves 1e-13 of the state: nothing, in fp32. Kernels sum these logs over a chunk, so a
# larger one would only cost precision.
_FORGET_EVERYTHING = -30.0


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    assert family.linear_attention is not None
    mixer = upstream.Forward(module, family.class_name(family.linear_attention))
    decoder = upstream.Forward(module, family.class_name("{}DecoderLayer"))
    text_model.require_packing(module)
    if "chunk_gated_delta_rule" in mixer.names:
        # The layer keeps its kernels as attributes.
        mixer.uses("causal_conv1d_fn")
        site = ledger.wrap(mixer.owner, "forward", _with_restarting_attributes)
        if not decoder.passes_kwargs_to("linear_attn"):
            ledger.wrap(decoder.owner, "forward", functools.partial(_handing_on, receiver=site.ours))
        return
    decoder.must_pass_kwargs_to("linear_attn")
    mixer.must_pass_kwargs_to("torch_chunk_gated_delta_rule")
    if not mixer.passes_kwargs_to("causal_conv1d_forward"):
        mixer.must_pass_kwargs_to("causal_conv1d_fn")
    ledger.wrap(module, "causal_conv1d_fn", functools.partial(_when_told, restarting=_convolve))
    ledger.wrap(module, "torch_chunk_gated_delta_rule", functools.partial(_when_told, restarting=_recur))


def _when_told(original: Function, restarting: Function) -> Function:
    def function(*args: Any, **kwargs: Any) -> Any:
        boundaries = kwargs.pop(KEYWORD, None)
        return original(*args, **kwargs) if boundaries is None else restarting(original, boundaries, *args, **kwargs)

    return function


def _handing_on(original: Function, receiver: Function) -> Function:
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        boundaries, mixer = kwargs.get(KEYWORD), getattr(layer, "linear_attn", None)
        if boundaries is not None and mixer is not None and type(mixer).forward is receiver:
            layer = View(layer, linear_attn=functools.partial(mixer, **{KEYWORD: boundaries}))
        return original(layer, *args, **kwargs)

    return forward


def _with_restarting_attributes(original: Function) -> Function:
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        boundaries = kwargs.pop(KEYWORD, None)
        if boundaries is not None:
            convolution = layer.causal_conv1d_fn or functools.partial(_through_module, layer.conv1d)
            layer = View(
                layer,
                causal_conv1d_fn=functools.partial(_convolve, convolution, boundaries),
                chunk_gated_delta_rule=functools.partial(_recur, layer.chunk_gated_delta_rule, boundaries),
            )
        return original(layer, *args, **kwargs)

    return forward


def _through_module(conv1d: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # The module is called, and not only read, because offloading fetches its weight in a hook.
    return functional.silu(conv1d(x)[..., : x.shape[-1]])


def _convolve(
    kernel: Function, boundaries: Boundaries, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Any:
    """``x`` is ``[batch, channels, seq]``. A cache may have put earlier tokens in front of the batch's own."""
    options["seq_idx"] = None
    if not boundaries.packed:
        return kernel(x, weight, bias, **options)
    sample = functional.pad(boundaries.sample.to(x.device), (x.shape[-1] - boundaries.sample.shape[1], 0))
    # causal-conv1d keeps samples apart by itself, in this memory layout only.
    if "causal_conv1d" in sys.modules and x.is_cuda and x.stride(1) == 1 and not boundaries.traced:
        return kernel(x, weight, bias, **{**options, "seq_idx": sample.int()})
    reach = weight.shape[-1] - 1
    if boundaries.traced:
        return _masked_taps(x, weight, bias, sample, options["activation"])
    # Each sample gets the zeros in front of it that it would have alone.
    rows = torch.arange(x.shape[0], device=x.device)[:, None]
    columns = torch.arange(x.shape[-1], device=x.device) + reach * sample
    spread = x.new_zeros(x.shape[0], x.shape[-1] + reach * (boundaries.most_in_a_row - 1), x.shape[1])
    spread[rows, columns] = x.transpose(1, 2)
    return kernel(spread.transpose(1, 2), weight, bias, **options).transpose(1, 2)[rows, columns].transpose(1, 2)


def _masked_taps(x: Tensor, weight: Tensor, bias: Tensor | None, sample: Tensor, activation: str | None) -> Any:
    """The same convolution in shapes that do not depend on the number of samples, for a compiler to fuse."""
    reach, length = weight.shape[-1] - 1, x.shape[-1]
    earlier, earlier_sample = functional.pad(x.float(), (reach, 0)), functional.pad(sample, (reach, 0))
    total: Any = 0 if bias is None else bias[:, None]
    for tap in range(reach + 1):
        same = earlier_sample[:, None, tap : tap + length] == sample[:, None]
        total = total + weight[:, tap, None] * earlier[..., tap : tap + length] * same
    if activation is not None:
        total = sys.modules["transformers.activations"].ACT2FN[activation](total)
    return total.to(x.dtype)


def _recur(kernel: Function, boundaries: Boundaries, query: Tensor, *args: Any, g: Tensor, **options: Any) -> Any:
    """The gated delta rule. A sample's first gate only scales the state before it, so shutting it is a restart."""
    offsets, token_samples = options.pop("cu_seqlens", None), options.pop("seq_idx", None)
    has_fla = "fla" in sys.modules and query.is_cuda
    if offsets is not None and has_fla and query.shape[0] == 1 and not options.get("output_final_state"):
        # Stock is right here, and so is its convolution if that was told too.
        if boundaries.packed and (token_samples is None or "causal_conv1d" not in sys.modules):
            _report(boundaries)
        return kernel(query, *args, g=g, cu_seqlens=offsets, **options)
    if boundaries.packed:
        _report(boundaries)
        restarts = (boundaries.starts & (boundaries.sample > 0)).to(g.device)
        g = g.masked_fill(restarts[:, : g.shape[1], None], _FORGET_EVERYTHING)
    return kernel(query, *args, g=g, **options)


def _report(boundaries: Boundaries) -> None:
    boundaries.repaired(
        "packed linear attention",
        "transformers would have carried linear attention's convolution and state from one packed sample into the "
        "next, or refused the batch. Both now restart at each sample.",
    )


def install_padding(family: Family, module: ModuleType, ledger: Ledger) -> None:
    name = "apply_mask_to_padding_states"
    states = require(module, name)(torch.ones(1, 2, 1), torch.tensor([[0, 1]])).flatten().tolist()
    if states == [0, 1]:
        raise NotNeeded("this release masks the padding of a single row")
    if states != [1, 1]:
        raise Unsupported(f"{name} no longer masks or keeps its input")
    ledger.wrap(module, name, _masking_a_single_row)
    ledger.wrap(require(module, family.class_name(family.text_model)), "_update_linear_attn_mask", _reporting_padding)


def _masking_a_single_row(original: Function) -> Function:
    def apply_mask(hidden_states: Tensor, attention_mask: Tensor | None) -> Any:
        if attention_mask is not None and attention_mask.shape == (1, hidden_states.shape[1]):
            return hidden_states * attention_mask[..., None].to(hidden_states.dtype)
        return original(hidden_states, attention_mask)

    return apply_mask


def _reporting_padding(original: Function) -> Function:
    def update_mask(*args: Any, **kwargs: Any) -> Any:
        mask = original(*args, **kwargs)
        single_row = isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[0] == 1
        if single_row and not is_traced(mask) and (mask[0, 1:] > mask[0, :-1]).any():
            _notices.repaired(
                "padded linear attention",
                "at batch size 1 transformers would have fed left padding into linear attention. It is now masked.",
            )
        return mask

    return update_mask
