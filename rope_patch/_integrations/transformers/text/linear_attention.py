"""Restarts the gated delta rule and its short convolution at each sample, and takes them past padding."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rope_patch._batch.arguments import Arguments
from rope_patch._batch.record import Batch
from rope_patch._errors import RopePatchError
from rope_patch._integrations.transformers import releases, source
from rope_patch._integrations.transformers.handoff import KEYWORD, Handoff
from rope_patch._patching import Ledger, NotNeeded, Unsupported, require
from rope_patch._patching.engine import engine
from rope_patch._patching.ledger import Function
from rope_patch._patching.views import View
from rope_patch._registry import Family

# The log of a forget gate that leaves 1e-13 of the state: nothing, in fp32. Kernels sum these logs over a chunk, so a
# larger one would only cost precision.
_FORGET_EVERYTHING = -30.0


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
    ledger.wrap(module, "causal_conv1d_fn", functools.partial(_when_told, restarting=_convolve))
    ledger.wrap(module, "torch_chunk_gated_delta_rule", functools.partial(_when_told, restarting=_recur))


def is_in(model: Any) -> bool:
    return "linear_attention" in (getattr(model.config, "layer_types", None) or ())


def prepare(module: ModuleType, model: Any, arguments: Arguments, handoff: Handoff) -> bool:
    """Ready the handoff for these layers, and say whether they need it."""
    batch, restarts = handoff.batch, ("linear_attention_packing", module.__name__) in engine.active
    left, holes, _ = batch.padding() if batch.was_read else (False,) * 3
    if restarts and batch.was_read and batch.past:
        _refuse_where_the_state_is_lost(model)
        # Padding between the cached tokens and the new ones.
        holes = holes or (
            left and batch.real is not None and bool((~batch.real[:, :1] & (_cached_tokens(batch) > 0)).any())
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
        handoff.real = batch.on_device(batch.real)
    if batch.packed or handoff.real is not None:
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
                causal_conv1d_fn=functools.partial(_convolve, convolution, handoff),
                chunk_gated_delta_rule=functools.partial(_recur, layer.chunk_gated_delta_rule, handoff),
            )
        return original(layer, *args, **kwargs)

    return forward


def _through_module(conv1d: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # The module is called, and not only read, because offloading fetches its weight in a hook.
    return functional.silu(conv1d(x)[..., : x.shape[-1]])


def _convolve(
    kernel: Function, handoff: Handoff, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Any:
    """``x`` is ``[batch, channels, seq]``. A cache may have put earlier tokens in front of the batch's own."""
    options["seq_idx"] = None
    handoff.sign("convolution")
    convolve = functools.partial(_convolve_rows, functools.partial(kernel, **options), kernel, handoff, weight, bias)
    if handoff.flat is None:
        return convolve(x, options["activation"])
    rows = handoff.flat.to_rows(x.transpose(1, 2)).transpose(1, 2)
    return handoff.flat.from_rows(convolve(rows, options["activation"]).transpose(1, 2)).transpose(1, 2)


def _convolve_rows(
    run: Function, kernel: Function, handoff: Handoff, weight: Tensor, bias: Tensor | None, x: Tensor, activation: Any
) -> Any:
    batch, cached = handoff.batch, x.shape[-1] - handoff.batch.length
    if handoff.sample is None:
        return run(x, weight, bias)
    sample = functional.pad(handoff.sample.to(x.device), (cached, 0))
    if handoff.real is None:
        if not batch.was_read or torch.compiler.is_compiling():
            return _masked_taps(x, weight, bias, sample, activation)
        # causal-conv1d keeps samples apart by itself, in this memory layout only.
        if x.stride(1) == 1 and releases.kernel_takes(kernel, "seq_idx", x.device):
            handoff.sign("own boundaries")
            return run(x, weight, bias, seq_idx=sample.int())
    # Each sample gets the zeros in front of it that it would have alone. Padding goes to a column of its own.
    reach = weight.shape[-1] - 1
    width = x.shape[-1] + reach * (handoff.most_in_a_row - 1) + 1
    rows, columns = torch.arange(x.shape[0], device=x.device)[:, None], torch.arange(x.shape[-1], device=x.device)
    if handoff.real is not None:
        real = functional.pad(handoff.real.to(x.device), (cached, 0), value=True)
        columns = torch.where(real, real.cumsum(1) - 1 + reach * sample, width - 1)
    else:
        columns = columns + reach * sample
    spread = x.new_zeros(x.shape[0], width, x.shape[1])
    spread[rows, columns] = x.transpose(1, 2)
    return run(spread.transpose(1, 2), weight, bias).transpose(1, 2)[rows, columns].transpose(1, 2)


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


def _recur(kernel: Function, handoff: Handoff, *states: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    """The gated delta rule. A sample's first gate only scales the state before it, so shutting it is a restart."""
    cu_seqlens, token_samples, batch = options.pop("cu_seqlens", None), options.pop("seq_idx", None), handoff.batch
    handoff.sign("recurrence")
    if handoff.flat is not None:
        *rows, g, beta = map(handoff.flat.to_rows, (*states, g, beta))
        states = tuple(rows)
    if handoff.real is not None:
        # Padding neither fades the state nor writes to it.
        padding = ~handoff.real.to(g.device)[:, : g.shape[1], None]
        g, beta = g.masked_fill(padding, 0), beta.masked_fill(padding, 0)
    if batch.packed and handoff.starts is not None and handoff.sample is not None:
        whole_row = batch.rows == 1 and batch.real is None and not options.get("output_final_state")
        told = cu_seqlens is not None and whole_row and not torch.compiler.is_compiling()
        if told and releases.kernel_takes(kernel, "cu_seqlens", g.device):
            options["cu_seqlens"] = cu_seqlens
        else:
            restarts = (handoff.starts & (handoff.sample > 0)).to(g.device)
            g = g.masked_fill(restarts[:, : g.shape[1], None], _FORGET_EVERYTHING)
        # Stock is right if it told both kernels, and both can listen.
        if "cu_seqlens" not in options or token_samples is None or "own boundaries" not in handoff.receipts:
            _report(handoff)
    output, state = kernel(*states, g=g, beta=beta, **options)
    return output if handoff.flat is None else handoff.flat.from_rows(output), state


def _report(handoff: Handoff) -> None:
    handoff.repairing(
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
    ledger.wrap(module, name, _masking_a_single_row, checkpointed=True)


def _masking_a_single_row(original: Function) -> Function:
    def apply_mask(hidden_states: Tensor, attention_mask: Tensor | None) -> Any:
        if attention_mask is not None and attention_mask.shape == (1, hidden_states.shape[1]):
            return hidden_states * attention_mask[..., None].to(hidden_states.dtype)
        return original(hidden_states, attention_mask)

    return apply_mask
