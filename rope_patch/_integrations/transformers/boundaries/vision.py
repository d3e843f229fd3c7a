"""One varlen call for all the windows or images of a vision layer, where sdpa loops over them."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rope_patch._integrations.transformers.boundaries import upstream, varlen
from rope_patch._integrations.transformers.boundaries.batch import is_traced
from rope_patch._integrations.transformers.views import View
from rope_patch._patching import Ledger, Unsupported, require
from rope_patch._patching.ledger import Function
from rope_patch._positions.boundaries import Segments
from rope_patch._registry import Family

# Every layer of a pass is handed the same one or two tensors, so each is read from the device once.
_longest: Any = WeakIdKeyDictionary()


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    forward = upstream.Forward(module, family.class_name(family.vision_attention))
    if forward.parameters[:2] != ("hidden_states", "cu_seqlens"):
        raise Unsupported(f"{forward.label} no longer begins with hidden_states and cu_seqlens")
    for name in ("ALL_ATTENTION_FUNCTIONS", "_attn_implementation", "split"):
        forward.uses(name)
    kernel = varlen.Varlen()

    def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        return kernel.attend(layer.layout, query, key, value, options.get("scaling")), None

    # Upstream's forward runs as it is, told that there is one segment and that this function attends to it.
    implementation = f"rope_patch_tower_{id(module)}"
    table = require(module, "ALL_ATTENTION_FUNCTIONS")
    table[implementation] = attend
    ledger.on_undo(lambda: table.pop(implementation))

    def build(original: Function) -> Function:
        def one_call(layer: Any, hidden_states: Tensor, cu_seqlens: Tensor, *args: Any, **kwargs: Any) -> Any:
            # A single segment is one call already.
            if layer.config._attn_implementation == "sdpa" and cu_seqlens.shape[0] > 2:
                obstacle = _obstacle(layer, hidden_states, cu_seqlens, kwargs)
                if obstacle is None:
                    config = View(layer.config, _attn_implementation=implementation)
                    layer = View(
                        layer, config=config, layout=varlen.Layout(kernel, _segments(cu_seqlens), varlen.BOTH_WAYS)
                    )
                    cu_seqlens = torch.tensor([0, hidden_states.shape[0]], device="cpu")
                elif not torch.compiler.is_compiling():
                    ledger.note(f"sdpa is kept {obstacle}")
            return original(layer, hidden_states, cu_seqlens, *args, **kwargs)

        return one_call

    ledger.wrap(forward.owner, "forward", build)


def _obstacle(layer: Any, hidden_states: Tensor, cu_seqlens: Tensor, options: dict[str, Any]) -> str | None:
    if is_traced(hidden_states):
        return "under torch.compile"
    if options.get("output_attentions"):
        return "with output_attentions"
    hardware = varlen.hardware_obstacle(hidden_states.device, hidden_states.dtype)
    return hardware or varlen.layer_obstacle(layer, cu_seqlens.shape[0] - 1)


def _segments(cu_seqlens: Tensor) -> Segments:
    if cu_seqlens not in _longest:
        _longest[cu_seqlens] = int(cu_seqlens.diff().max())
    return Segments(cu_seqlens.int(), _longest[cu_seqlens])
