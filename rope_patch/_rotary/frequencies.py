"""Keeps a rotary embedding's `inv_freq` in fp32, fills it in where it was never set, and compares it with the config.

Frequencies that are rounded to 16 bits give wrong angles at distant positions. Checkpoints do not store them, so they
stay unset in a model that was built on the meta device.
"""

import copy
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.host import is_traced
from rope_patch._patching import Function
from rope_patch._reporting import notices
from rope_patch._rotary.merging import KEYS

_HALF = (torch.bfloat16, torch.float16)

checked_for_rounding: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()
# The config's settings when each embedding was last compared with them.
compared_settings: "weakref.WeakKeyDictionary[torch.nn.Module, list[Any]]" = weakref.WeakKeyDictionary()


def frequencies_of(rotary: Any) -> dict[str, Tensor]:
    """Return the ``inv_freq`` and ``original_inv_freq`` buffers of every layer type. Parameters are left out."""
    # Transformers 4 keeps the original as a plain attribute.
    found = {"original_inv_freq": vars(rotary).get("original_inv_freq"), **rotary._buffers}
    return {name: value for name, value in found.items() if name.endswith("inv_freq") and value is not None}


def rebuilt(rotary: Any) -> Any:
    """Build a new rotary embedding on the CPU with the same settings. Return None if they cannot be recovered."""
    rotary_class = type(rotary)
    parameters = inspect.signature(rotary_class.__init__).parameters
    by_layer_type = isinstance(getattr(rotary, "rope_type", None), dict)
    try:
        with torch.inference_mode(False), torch.device("cpu"):
            if set(parameters) - {"device"} == {"self", "config"} or by_layer_type:
                return rotary_class(rotary.config)
            if list(parameters)[1:] == ["dim", "theta"]:
                return rotary_class(2 * len(rotary.inv_freq), getattr(rotary, "theta", parameters["theta"].default))
    except Exception:  # the config has been edited into one that defines no frequencies
        pass
    return None


def undo_cast(rotary: Any, before: dict[str, Tensor]) -> None:
    """After a cast of the module to 16 bits, put back the fp32 frequencies that it had `before`."""
    for name, exact in before.items():
        if exact.dtype not in _HALF and (cast := rotary._buffers.get(name)) is not None and cast.dtype in _HALF:
            rotary._buffers[name] = cast.float() if exact.is_meta else exact.to(cast.device, torch.float32)
            notices.say_once(
                "fp32_frequencies",
                "the model was cast to 16 bits, but its inv_freq stays in fp32 so that distant positions stay exact.",
            )


def restore_fp32(rotary: Any, can_rebuild: bool) -> None:
    """Recompute frequencies that were rounded before the patch, or by FSDP, which casts buffers without `_apply`."""
    current = frequencies_of(rotary)
    if rotary in checked_for_rounding and not any(value.dtype in _HALF for value in current.values()):
        return
    # Transformers 4 leaves the original on the meta device when it moves the buffer.
    current = {name: value for name, value in current.items() if not (value.is_meta and name == "original_inv_freq")}
    if any(map(is_traced, current.values())):
        return
    checked_for_rounding.add(rotary)
    # The first call may come from `generate`, and the buffer must be usable for training afterwards.
    with torch.inference_mode(False):
        for name, value in current.items():
            if can_rebuild and (exact := _before_rounding(rotary, name, value.float().cpu())) is not None:
                setattr(rotary, name, exact.to(value.device))
                if not name.endswith("original_inv_freq"):
                    notices.repaired(
                        "fp32_frequencies", "inv_freq had been rounded to 16 bits and is restored to fp32."
                    )
            elif value.dtype in _HALF:
                setattr(rotary, name, value.float())


def _before_rounding(rotary: Any, name: str, value: Tensor) -> Tensor | None:
    """Return the config's frequencies if `value` is a rounded copy of them. Any other values were set on purpose."""
    formats = [torch.finfo(dtype) for dtype in _HALF if torch.equal(value, value.to(dtype).float())]
    if not formats or (exact := getattr(rebuilt(rotary), name, None)) is None:
        return None
    # Allow one step of the coarser format. fp16 also loses the lowest frequencies to underflow.
    step, underflow = max(info.eps for info in formats), max(info.eps * info.tiny for info in formats)
    rounded = value.shape == exact.shape and torch.allclose(value, exact, rtol=step, atol=underflow)
    return exact if rounded and not torch.equal(value, exact) else None


def fill_before_leaving_meta(rotary: Any, fn: Function) -> None:
    """Fill in frequencies that `load_state_dict(assign=True)` left on the meta device, where `to` would fail."""
    if not (unset := [name for name, value in frequencies_of(rotary).items() if value.is_meta]):
        return
    try:
        if fn(torch.empty(1, device="meta")).is_meta:
            return  # It is only a cast.
    except NotImplementedError:
        pass
    _fill(rotary, unset, fn(torch.empty(0, device="cpu")).device)


def undo_to_empty(rotary: Any, fn: Function, before: dict[str, Tensor]) -> None:
    """Copy the frequencies back after `to_empty` has replaced them with uninitialised memory."""
    if hasattr(fn, "__code__") and "empty_like" in fn.__code__.co_names:
        for name, value in frequencies_of(rotary).items():
            if value is not before[name] and not (value.is_meta or before[name].is_meta):
                value.copy_(before[name])
                _say_filled()


def compare_with_config(rotary: Any, inputs: tuple[Any, ...]) -> None:
    """Fill in unset frequencies and warn about any others that differ. It runs again only if the config is edited."""
    config = vars(rotary.config) if "config" in vars(rotary) else {}
    if compared_settings.get(rotary) == [config.get(key) for key in KEYS]:
        return
    tensor, current = next((value for value in inputs if isinstance(value, Tensor)), None), frequencies_of(rotary)
    if tensor is not None and is_traced(tensor):
        return
    if any(is_traced(value) and not value.is_meta for value in current.values()):
        return
    if (fresh := rebuilt(rotary)) is not None:
        device = torch.get_default_device() if tensor is None else tensor.device
        for name, value in current.items():
            if value.is_meta or _is_uninitialised(value):
                _fill(rotary, [name], device if value.is_meta else value.device)
        if not _agree(rotary, fresh):
            notices.say_once(
                "config_frequencies",
                f"the frequencies of {type(rotary).__name__} are not those that its config defines, and they are left "
                "as they are. An edit to the config does not reach a model that is built already: load the model "
                "again with from_pretrained(..., config=model.config). Frequencies that were set by hand are not "
                "saved with a model. If it was built with to_empty(), call rope_patch.apply() before that.",
            )
    compared_settings[rotary] = copy.deepcopy([config.get(key) for key in KEYS])


def _is_uninitialised(frequencies: Tensor) -> bool:
    """Whether these are values that nobody would choose. Zeros may be intended: they turn the rotation off."""
    values = frequencies.detach().float().cpu()
    sizes = values.abs()[values != 0]
    return not bool(((sizes > 1e-30) & (sizes < 1e10)).all()) or bool(values.min() < 0 < values.max())


def _agree(rotary: Any, fresh: Any) -> bool:
    names = [name for name in vars(fresh) if name.endswith(("rope_type", "attention_scaling", "mrope_section"))]
    if any(getattr(rotary, name, None) != getattr(fresh, name) for name in names):
        return False
    # Dynamic NTK and LongRoPE overwrite `inv_freq` as they run, so `original_inv_freq` is compared instead.
    overwrites = any(kind in str(getattr(rotary, "rope_type", "")) for kind in ("dynamic", "longrope"))
    current = frequencies_of(rotary)
    return all(
        # The tolerance allows for a cast to 16 bits.
        current[name].shape == right.shape and torch.allclose(current[name].float().cpu(), right.float(), 0.01, 1e-7)
        for name, right in frequencies_of(fresh).items()
        if name in current and name.endswith("original_inv_freq") == overwrites
    )


def _fill(rotary: Any, names: list[str], device: torch.device) -> None:
    if device.type == "meta" or (fresh := rebuilt(rotary)) is None:
        return
    with torch.inference_mode(False):
        for name, value in frequencies_of(fresh).items():
            if name in names:
                setattr(rotary, name, value.to(device, copy=True))
                if not name.endswith("original_inv_freq"):
                    _say_filled()


def _say_filled() -> None:
    notices.say_once(
        "unset_frequencies",
        "inv_freq was left unset, because checkpoints do not store it, so rope_patch filled it in. You must still set "
        "any other buffer that is not saved, such as Gemma's embedding scale.",
    )
