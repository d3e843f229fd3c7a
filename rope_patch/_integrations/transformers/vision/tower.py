"""One varlen call for all the windows or images of a vision layer, where sdpa loops over them."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rope_patch._batch.segments import Segments
from rope_patch._integrations.transformers import source
from rope_patch._integrations.transformers.handoff import KEYWORD, Handoff
from rope_patch._integrations.transformers.text import attention
from rope_patch._integrations.transformers.vision import likeness
from rope_patch._patching import Ledger, NotNeeded, Unsupported, require
from rope_patch._patching.ledger import Function
from rope_patch._patching.views import View
from rope_patch._registry import Family
from rope_patch._tracing import is_traced
from rope_patch.ops import _varlen

# Every layer of a pass is handed the same one or two tensors, so each is measured once.
_max_seqlen: Any = WeakIdKeyDictionary()


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    assert family.media is not None
    # A look-alike's windows may be of another size, so they are measured.
    window_patches = family.media.window_patches if family.source != "user" else lambda _: None
    forward = source.Forward(module, family.class_name(family.vision_attention))
    if forward.parameters[:2] != ("hidden_states", "cu_seqlens"):
        raise Unsupported(f"{forward.label} no longer begins with hidden_states and cu_seqlens")
    for name in (attention.TABLE, "_attn_implementation", "split"):
        forward.uses(name)
    if family.source != "built in":
        likeness.check_tower(forward)
    if not _varlen.find_kernel():
        raise NotNeeded(f"torch {torch.__version__} has no usable varlen attention, so sdpa is kept")

    def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        return _varlen.attend(query, key, value, options.get("scaling"), layer.work, _varlen.BOTH_WAYS), None

    # Upstream's forward runs as it is, told that there is one segment and that this function attends to it.
    implementation = f"rope_patch_tower_{id(module)}"
    table = require(module, attention.TABLE)
    table[implementation] = attend
    ledger.on_undo(lambda: table.__delitem__(implementation))

    def build(original: Function) -> Function:
        def one_call(layer: Any, hidden_states: Tensor, cu_seqlens: Tensor, *args: Any, **kwargs: Any) -> Any:
            # A single segment is one call already.
            if layer.config._attn_implementation == "sdpa" and cu_seqlens.shape[0] > 2:
                if (obstacle := _obstacle(layer, hidden_states, len(cu_seqlens) - 1, kwargs)) is None:
                    if cu_seqlens not in _max_seqlen:
                        bound = _bound(
                            kwargs.get(KEYWORD), len(hidden_states), cu_seqlens, window_patches(layer.config)
                        )
                        _max_seqlen[cu_seqlens] = bound or int(cu_seqlens.diff().max())
                    work = _varlen.Work(Segments(cu_seqlens.int(), _max_seqlen[cu_seqlens]))
                    layer = View(layer, config=View(layer.config, _attn_implementation=implementation), work=work)
                    cu_seqlens = torch.tensor([0, hidden_states.shape[0]], device="cpu")
                elif not torch.compiler.is_compiling():
                    ledger.note(f"sdpa is kept {obstacle}")
            return original(layer, hidden_states, cu_seqlens, *args, **kwargs)

        return one_call

    ledger.wrap(forward.owner, "forward", build, checkpointed=True)


def _obstacle(layer: Any, hidden_states: Tensor, segments: int, options: dict[str, Any]) -> str | None:
    if is_traced(hidden_states):
        return "under torch.compile and other tracers"
    if options.get("output_attentions"):
        return "with output_attentions"
    if not _varlen.one_call_takes(len(hidden_states), segments, layer.num_heads, layer.head_dim):
        return "for more patches than one call can index"
    return _varlen.hardware_obstacle(hidden_states.device, hidden_states.dtype) or attention.varlen_obstacle(layer)


def _bound(handoff: Handoff | None, patches: int, cu_seqlens: Tensor, window: int | None) -> int | None:
    """The longest segment, from the batch's grids. None for a tower that is run apart from them."""
    bounds = []
    for grids in (handoff.batch.grids or {}).values() if handoff else ():
        if grids.prod(1).sum() == patches:
            whole_frames = grids[:, 0].sum() == len(cu_seqlens) - 1
            bounds.append(int((grids[:, 1] * grids[:, 2]).max()) if whole_frames else window)
    return bounds[0] if len(bounds) == 1 else None
