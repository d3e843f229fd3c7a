"""Attends to consecutive short images or windows of a vision layer in one varlen call, where sdpa would loop."""

from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rope_patch._batch.host import Array, is_traced, to_host
from rope_patch._batch.record import Segments
from rope_patch._forward.backends.varlen import layer_limit
from rope_patch._integrations.transformers.text_model import TABLE
from rope_patch._models import Family, compatibility, source
from rope_patch._patching import Ledger, NotNeeded, UpstreamChanged, require
from rope_patch._patching.ledger import Function
from rope_patch._patching.views import View
from rope_patch.ops import _varlen

# From this many patches on, sdpa's faster kernel saves more than a separate call costs. See benchmarks/routes.py.
LONG = 2048

# Every layer of a pass gets the same one or two `cu_seqlens` tensors, so each is analysed only once.
_on_host: Any = WeakIdKeyDictionary()
_runs: Any = WeakIdKeyDictionary()


def boundaries(lengths: Array, device: torch.device) -> Tensor:
    """Return ``cu_seqlens`` on the device, and keep a host copy so that the layers need no sync."""
    edges = np.concatenate([[0], lengths.cumsum()])
    cu_seqlens = torch.from_numpy(edges).int().to(device, non_blocking=True)
    _on_host[cu_seqlens] = edges
    return cu_seqlens


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    forward = source.Forward(module, family.class_name(family.vision_attention))
    if forward.parameters[:2] != ("hidden_states", "cu_seqlens"):
        raise UpstreamChanged(f"{forward.label} no longer begins with hidden_states and cu_seqlens")
    for name in (TABLE, "_attn_implementation", "split"):
        forward.uses(name)
    if family.source != "built in":
        compatibility.check_tower(forward)
    if not _varlen.find_kernel():
        raise NotNeeded(f"torch {torch.__version__} has no usable varlen attention, so sdpa is kept")

    def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        if (metadata := next(layer.runs_metadata)) is None:
            return table["sdpa"](layer._target, query, key, value, **options)
        return _varlen.attend(query, key, value, options.get("scaling"), metadata, _varlen.BOTH_WAYS), None

    # The unpatched forward sees each run of segments as one segment, and calls this attention implementation on it.
    implementation = f"rope_patch_tower_{id(module)}"
    table = require(module, TABLE)
    table[implementation] = attend
    ledger.on_undo(lambda: table.__delitem__(implementation))

    def build(original: Function) -> Function:
        def in_runs(layer: Any, hidden_states: Tensor, cu_seqlens: Tensor, *args: Any, **kwargs: Any) -> Any:
            if layer.config._attn_implementation == "sdpa":
                if cu_seqlens.shape[0] == 2 and not is_traced(hidden_states):
                    # Upstream would sync these to the host, three times in every layer.
                    cu_seqlens = torch.tensor([0, len(hidden_states)], device="cpu")
                elif (obstacle := _obstacle(layer, hidden_states, cu_seqlens.shape[0] - 1, kwargs)) is None:
                    if cu_seqlens not in _runs:
                        _runs[cu_seqlens] = _group_into_runs(cu_seqlens)
                    cu_seqlens, runs_metadata = _runs[cu_seqlens]
                    config = View(layer.config, _attn_implementation=implementation)
                    layer = View(layer, config=config, runs_metadata=iter(runs_metadata))
                elif not torch.compiler.is_compiling():
                    ledger.note(f"sdpa is kept {obstacle}")
            return original(layer, hidden_states, cu_seqlens, *args, **kwargs)

        return in_runs

    ledger.wrap(forward.owner, "forward", build, checkpointed=True)


def _obstacle(layer: Any, hidden_states: Tensor, segments: int, options: dict[str, Any]) -> str | None:
    if is_traced(hidden_states):
        return "under torch.compile and other tracers"
    if options.get("output_attentions"):
        return "with output_attentions"
    if not _varlen.one_call_takes(len(hidden_states), segments, layer.num_heads, layer.head_dim):
        return "for more patches than one call can index"
    return _varlen.hardware_obstacle(hidden_states.device, hidden_states.dtype) or layer_limit(layer)


def _group_into_runs(cu_seqlens: Tensor) -> tuple[Tensor, list[_varlen.VarlenMetadata | None]]:
    """Return the runs' boundaries on the host, and each run's varlen metadata. A long segment is a run of its own."""
    edges = _on_host[cu_seqlens] if cu_seqlens in _on_host else to_host([cu_seqlens])[0]
    long = np.flatnonzero(np.diff(edges) >= LONG)
    splits = np.unique(np.concatenate([[0, len(edges) - 1], long, long + 1]))

    def metadata(within: Array) -> _varlen.VarlenMetadata:
        segments = Segments(torch.from_numpy(within - within[0]).int(), int(np.diff(within).max()))
        return _varlen.VarlenMetadata(segments.to(cu_seqlens.device))

    runs_metadata = [
        metadata(edges[first : last + 1]) if last - first > 1 else None for first, last in pairwise(splits)
    ]
    return torch.from_numpy(edges[splits]), runs_metadata
