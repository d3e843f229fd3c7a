"""A stand-in for CUDA graphs on a CPU, which replays the recorded operators on the recorded tensors.

Like the real thing, it freezes Python values and addresses, leaves all state as it was, and refuses to read a tensor on
the host. It says nothing about streams, memory pools or speed.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rope_patch._generation import cuda_graph

_HOST_READS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select", "_unique2"}


def install(monkeypatch):
    monkeypatch.setattr(cuda_graph, "is_available", lambda device: True)
    monkeypatch.setattr(cuda_graph, "capture", _capture)
    for name in ("on_capture_stream", "beside", "join", "release_memory"):
        monkeypatch.setattr(cuda_graph, name, lambda *_: contextlib.nullcontext())


def _refuse(*_):
    raise RuntimeError("operation not permitted when stream is capturing")


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in _HOST_READS:
            _refuse()
        for parameter, value in zip(operator._schema.arguments, args, strict=False):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                self.overwritten.append((value, value.clone()))
        result = operator(*args, **(kwargs or {}))
        # An alias keeps the shape that the tensor has now.
        self.calls.append((operator, args, kwargs or {}, [leaf.detach() for leaf in _tensors(result)]))
        return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _capture(step, device, draws_random_numbers):
    recording = _Recording()
    try:
        # On a CPU, `tolist` reads the tensor without an operator.
        with torch.random.fork_rng(devices=[]), mock.patch.object(torch.Tensor, "tolist", _refuse), recording:
            output = step()
    finally:
        for tensor, before in reversed(recording.overwritten):
            tensor.copy_(before)

    def replay():
        for operator, args, kwargs, results in recording.calls:
            for recorded, fresh in zip(results, _tensors(operator(*args, **kwargs)), strict=True):
                if recorded.data_ptr() != fresh.data_ptr():
                    recorded.copy_(fresh)
        return output

    return replay
