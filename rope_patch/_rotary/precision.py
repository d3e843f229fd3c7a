"""Keeps `inv_freq` in fp32. Rounded to 16 bits, it turns the angles at long range into noise."""

import weakref
from types import ModuleType
from typing import Any

import torch

from rope_patch._batch.host import is_traced
from rope_patch._models import Family
from rope_patch._patching import Ledger
from rope_patch._patching.ledger import Function
from rope_patch._reporting import notices
from rope_patch._rotary import buffers

_NARROW = (torch.bfloat16, torch.float16)

_guarded: set[type] = set()
_inspected: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    for rotary in buffers.rotary_classes(family, module):
        ledger.wrap(rotary, "_apply", _keep_through_casts)
        ledger.wrap(rotary, "forward", _restore_first)
        _guarded.add(rotary)
        ledger.on_undo(lambda rotary=rotary: _guarded.discard(rotary))  # type: ignore[misc]
    ledger.on_undo(_inspected.clear)


def restore_all(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) in _guarded:
            _restore(module)


def _keep_through_casts(apply: Function) -> Function:
    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        before = {name: value for name, value in self._buffers.items() if name.endswith("inv_freq")}
        result = apply(self, *args, **kwargs)
        for name, exact in before.items():
            if exact is not None and exact.dtype not in _NARROW and (cast := self._buffers[name]).dtype in _NARROW:
                self._buffers[name] = cast.float() if exact.is_meta else exact.to(cast.device, torch.float32)
                notices.say_once("fp32_frequencies", "the model was cast to 16 bits; its inv_freq stays in fp32.")
        return result

    return _apply


def _restore_first(forward: Function) -> Function:
    def restored(self: Any, *args: Any, **kwargs: Any) -> Any:
        # FSDP's mixed precision casts buffers behind `_apply`, so the dtype is looked at on every call.
        if not torch.compiler.is_compiling() and (self not in _inspected or _has_narrow_frequencies(self)):
            _restore(self)
        return forward(self, *args, **kwargs)

    return restored


def _has_narrow_frequencies(rotary: Any) -> bool:
    return any(value.dtype in _NARROW for value in buffers.frequencies_of(rotary).values())


def _restore(rotary: Any) -> None:
    held = buffers.frequencies_of(rotary)
    # Transformers 4 leaves the original on the meta device when it moves the buffer.
    held = {name: kept for name, kept in held.items() if not (kept.is_meta and name == "original_inv_freq")}
    if any(map(is_traced, held.values())):
        return
    _inspected.add(rotary)
    # The first call may come from `generate`, and the buffer must be fit for training afterwards.
    with torch.inference_mode(False):
        for name, kept in held.items():
            exact = _exact_before_rounding(rotary, name, kept.float().cpu())
            if exact is not None:
                setattr(rotary, name, exact.to(kept.device))
                if not name.endswith("original_inv_freq"):
                    notices.repaired("fp32_frequencies", "inv_freq had been rounded to 16 bits and is restored.")
            elif kept.dtype in _NARROW:
                setattr(rotary, name, kept.float())


def _exact_before_rounding(rotary: Any, name: str, kept: torch.Tensor) -> torch.Tensor | None:
    """The model's own frequencies if `kept` is those, rounded. Any other values were put there on purpose."""
    narrow = [torch.finfo(dtype) for dtype in _NARROW if torch.equal(kept, kept.to(dtype).float())]
    if not narrow or type(rotary) not in _guarded:  # a subclass may be built from other arguments
        return None
    if (exact := getattr(buffers.built_anew(rotary), name, None)) is None:
        return None
    # One step of the coarser format; fp16 loses the lowest frequencies to underflow as well.
    step, underflow = max(info.eps for info in narrow), max(info.eps * info.tiny for info in narrow)
    rounded = kept.shape == exact.shape and torch.allclose(kept, exact, rtol=step, atol=underflow)
    return exact if rounded and not torch.equal(kept, exact) else None
