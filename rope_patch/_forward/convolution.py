"""Linear attention's short convolution, which begins anew at each sample and passes over padding."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rope_patch._forward.handoff import Handoff
from rope_patch._models import releases
from rope_patch._patching.ledger import Function


def convolve(
    kernel: Function, handoff: Handoff, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Any:
    """``x`` is ``[batch, channels, seq]``. A cache may have put earlier tokens in front of the batch's own."""
    options["seq_idx"] = None
    handoff.sign("convolution")
    on_rows = functools.partial(_convolve_rows, functools.partial(kernel, **options), kernel, handoff, weight, bias)
    if handoff.flat is None:
        return on_rows(x, options["activation"])
    rows = handoff.flat.to_rows(x.transpose(1, 2)).transpose(1, 2)
    return handoff.flat.from_rows(on_rows(rows, options["activation"]).transpose(1, 2)).transpose(1, 2)


def _convolve_rows(
    run: Function, kernel: Function, handoff: Handoff, weight: Tensor, bias: Tensor | None, x: Tensor, activation: Any
) -> Any:
    batch, cached = handoff.batch, x.shape[-1] - handoff.batch.length
    if handoff.sample is None:
        return run(x, weight, bias)
    sample = functional.pad(handoff.sample.to(x.device), (cached, 0))
    if handoff.attention_mask is None:
        if not batch.is_on_host or torch.compiler.is_compiling():
            return _masked_taps(x, weight, bias, sample, activation)
        # causal-conv1d keeps samples apart by itself, in this memory layout only.
        if x.stride(1) == 1 and releases.takes(releases.bound_kernel(kernel, x.device), "seq_idx"):
            handoff.sign("own boundaries")
            return run(x, weight, bias, seq_idx=sample.int())
    # Each sample gets the zeros in front of it that it would have alone. Padding goes to a column of its own.
    reach = weight.shape[-1] - 1
    width = x.shape[-1] + reach * (handoff.most_in_a_row - 1) + 1
    rows, columns = torch.arange(x.shape[0], device=x.device)[:, None], torch.arange(x.shape[-1], device=x.device)
    if handoff.attention_mask is not None:
        attention_mask = functional.pad(handoff.attention_mask.to(x.device), (cached, 0), value=True)
        columns = torch.where(attention_mask, attention_mask.cumsum(1) - 1 + reach * sample, width - 1)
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
