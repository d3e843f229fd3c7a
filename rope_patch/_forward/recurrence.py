"""The gated delta rule, which begins anew at each sample and passes over padding."""

from typing import Any

import torch
from torch import Tensor

from rope_patch._forward.handoff import Handoff
from rope_patch._models import releases
from rope_patch._patching.ledger import Function

# The log of a forget gate that leaves 1e-13 of the state: nothing, in fp32. Kernels sum these logs over a chunk, so a
# larger one would only cost precision.
_FORGET_EVERYTHING = -30.0


def recur(kernel: Function, handoff: Handoff, *states: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    stock_is_told = [options.pop(name, None) is not None for name in ("cu_seqlens", "seq_idx")]
    batch, inputs = handoff.batch, [*states, g, beta]
    handoff.sign("recurrence")
    if handoff.flat is not None:
        inputs = list(map(handoff.flat.to_rows, inputs))
    if handoff.attention_mask is not None:
        inputs = _passing_over(~handoff.attention_mask, inputs)

    def run(inputs: list[Tensor], **more: Any) -> Any:
        return kernel(*inputs[:-2], g=inputs[-2], beta=inputs[-1], **options, **more)

    if not batch.packed or handoff.starts is None:
        output, state = run(inputs)
    else:
        route = _route(kernel, handoff, inputs[0], options)
        output, state = route(run, handoff, inputs)
        both_listen = route is _by_segments and "own boundaries" in handoff.receipts
        if not (both_listen and all(stock_is_told) and batch.rows == 1 and batch.attention_mask is None):
            handoff.repairing(
                "packed linear attention",
                "transformers would have carried linear attention's convolution and state from one packed sample into "
                "the next, or refused the batch. Both now restart at each sample.",
            )
    return output if handoff.flat is None else handoff.flat.from_rows(output), state


def _route(kernel: Function, handoff: Handoff, query: Tensor, options: dict[str, Any]) -> Function:
    batch = handoff.batch
    if not batch.is_on_host or torch.compiler.is_compiling():
        return _by_gates
    # Only in the batch's own rows does each row begin with one state, and end with one.
    states_by_row = options.get("initial_state") is not None or (options.get("output_final_state") and batch.rows > 1)
    if states_by_row or query.shape[1] != batch.length:
        return _by_gates
    if (bound := releases.bound_kernel(kernel, query.device)) is None:
        return _by_gates if handoff.lanes is None else _side_by_side
    return _by_segments if releases.takes(bound, "cu_seqlens") else _by_gates


def _by_gates(run: Function, handoff: Handoff, inputs: list[Tensor]) -> Any:
    return run(_restarting(handoff, inputs))


def _by_segments(run: Function, handoff: Handoff, inputs: list[Tensor]) -> Any:
    """The kernel's own boundaries, which it takes for one row."""
    cu_seqlens = handoff.cu_seqlens.to(inputs[0].device)
    output, states = run([each.flatten(0, 1)[None] for each in inputs], cu_seqlens=cu_seqlens)
    return output.squeeze(0).unflatten(0, inputs[0].shape[:2]), None if states is None else states[-1:]


def _side_by_side(run: Function, handoff: Handoff, inputs: list[Tensor]) -> Any:
    """PyTorch's version goes through a row's chunks one after another, so the samples are dealt into shorter rows."""
    assert handoff.lanes is not None
    lanes, unused, last = handoff.lanes
    dealt = [lanes.to_rows(each.flatten(0, 1)[None]) for each in _restarting(handoff, inputs)]
    output, states = run(_passing_over(unused, dealt))
    output = lanes.from_rows(output).squeeze(0).unflatten(0, inputs[0].shape[:2])
    return output, None if states is None else states[last : last + 1]


def _restarting(handoff: Handoff, inputs: list[Tensor]) -> list[Tensor]:
    """A sample's first gate only scales the state before it, so shutting it is a restart."""
    assert handoff.starts is not None and handoff.sample is not None
    *states, g, beta = inputs
    restarts = (handoff.starts & (handoff.sample > 0)).to(g.device)
    return [*states, g.masked_fill(restarts[:, : g.shape[1], None], _FORGET_EVERYTHING), beta]


def _passing_over(padding: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    """Padding neither fades the state nor writes to it."""
    *states, g, beta = inputs
    padding = padding.to(g.device)[:, : g.shape[1], None]
    return [*states, g.masked_fill(padding, 0), beta.masked_fill(padding, 0)]
