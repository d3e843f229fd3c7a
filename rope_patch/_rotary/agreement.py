"""Keeps a built model's frequencies and its config together: fills those that were never set, and names an edit."""

import copy
import weakref
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.host import is_traced
from rope_patch._models import Family
from rope_patch._patching import Ledger
from rope_patch._patching.ledger import Function
from rope_patch._reporting import notices
from rope_patch._rotary import buffers
from rope_patch._rotary.merging import KEYS

# The config's settings when each embedding was last compared with them.
_compared: "weakref.WeakKeyDictionary[torch.nn.Module, list[Any]]" = weakref.WeakKeyDictionary()


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    for rotary in buffers.rotary_classes(family, module):
        ledger.wrap(rotary, "_apply", partial(_fill_when_placed, rotary))
        ledger.wrap(rotary, "forward", partial(_compare_first, rotary))
    ledger.on_undo(_compared.clear)


def _fill_when_placed(rotary: type, apply: Function) -> Function:
    def _apply(self: Any, fn: Function, *args: Any, **kwargs: Any) -> Any:
        if type(self) is not rotary:  # a subclass may be built from other arguments
            return apply(self, fn, *args, **kwargs)
        before = buffers.frequencies_of(self)
        if unset := [name for name, value in before.items() if value.is_meta]:
            # After `load_state_dict(assign=True)` too, where `to` would fail on them.
            _fill(self, unset, fn(torch.empty(0, device="cpu")).device if _moves(fn) else torch.device("meta"))
            before = buffers.frequencies_of(self)
        result = apply(self, fn, *args, **kwargs)
        if "empty_like" in _names_in(fn):  # `to_empty`
            for name, value in buffers.frequencies_of(self).items():
                if value is not before[name] and not (value.is_meta or before[name].is_meta):
                    value.copy_(before[name])
                    _say_filled()
        return result

    return _apply


def _names_in(fn: Function) -> tuple[str, ...]:
    return fn.__code__.co_names if hasattr(fn, "__code__") else ()


def _moves(fn: Function) -> bool:
    """Whether this takes a tensor off the meta device, as a cast does not."""
    try:
        return not fn(torch.empty(1, device="meta")).is_meta
    except NotImplementedError:
        return True


def _compare_first(rotary: type, forward: Function) -> Function:
    def compared(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and _compared.get(self) != _settings(self) and type(self) is rotary:
            given = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
            if given is None or not is_traced(given):
                _compare(self, torch.get_default_device() if given is None else given.device)
        return forward(self, *args, **kwargs)

    return compared


def _settings(rotary: Any) -> list[Any]:
    held = vars(rotary.config) if "config" in vars(rotary) else {}
    return [held.get(key) for key in KEYS]


def _compare(rotary: Any, device: torch.device) -> None:
    held = buffers.frequencies_of(rotary)
    if any(is_traced(value) and not value.is_meta for value in held.values()):
        return
    if (fresh := buffers.built_anew(rotary)) is not None:
        for name, value in held.items():
            if value.is_meta or _is_leftover_memory(value):
                _fill(rotary, [name], device if value.is_meta else value.device)
        if not _agree(rotary, fresh):
            notices.say_once(
                "config_frequencies",
                f"the frequencies of {type(rotary).__name__} are not those that its config defines, and they are left "
                "as they are. An edit to the config does not reach a model that is built already: load the model "
                "again with from_pretrained(..., config=model.config). Frequencies that were set by hand are not "
                "saved with a model. If it was built with to_empty(), call rope_patch.apply() before that.",
            )
    _compared[rotary] = copy.deepcopy(_settings(rotary))


def _is_leftover_memory(frequencies: Tensor) -> bool:
    """Values that nobody would choose. Zeros may be meant: they turn the rotation off."""
    values = frequencies.detach().float().cpu()
    sizes = values.abs()[values != 0]
    return not bool(((sizes > 1e-30) & (sizes < 1e10)).all()) or bool(values.min() < 0 < values.max())


def _agree(rotary: Any, fresh: Any) -> bool:
    names = [name for name in vars(fresh) if name.endswith(("rope_type", "attention_scaling", "mrope_section"))]
    if any(getattr(rotary, name, None) != getattr(fresh, name) for name in names):
        return False
    # These two put other frequencies in the place of the original ones as they go.
    changes = any(kind in str(getattr(rotary, "rope_type", "")) for kind in ("dynamic", "longrope"))
    held = buffers.frequencies_of(rotary)
    return all(
        # As loose as a cast to 16 bits needs.
        held[name].shape == right.shape and torch.allclose(held[name].float().cpu(), right.float(), 0.01, 1e-7)
        for name, right in buffers.frequencies_of(fresh).items()
        if name in held and name.endswith("original_inv_freq") == changes
    )


def _fill(rotary: Any, names: list[str], device: torch.device) -> None:
    if device.type == "meta" or (fresh := buffers.built_anew(rotary)) is None:
        return
    with torch.inference_mode(False):
        for name, value in buffers.frequencies_of(fresh).items():
            if name in names:
                setattr(rotary, name, value.to(device, copy=True))
                if not name.endswith("original_inv_freq"):
                    _say_filled()


def _say_filled() -> None:
    notices.say_once(
        "unset_frequencies",
        "no checkpoint holds inv_freq, which was left unset. It is filled in. Any other buffer that is not saved, such "
        "as Gemma's embedding scale, is still yours to set.",
    )
