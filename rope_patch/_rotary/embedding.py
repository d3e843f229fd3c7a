"""Wraps a rotary embedding's `forward` and `_apply`. Four patches share these two wrappers, to keep calls cheap."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from rope_patch._forward import context
from rope_patch._models import Family
from rope_patch._patching import Function, Ledger, UpstreamChanged, require
from rope_patch._patching.ledger import Site
from rope_patch._rotary import frequencies, length, sample_lengths

DYNAMIC_NTK, FP32, CONFIG, LENGTH = "dynamic_ntk", "fp32_frequencies", "config_frequencies", "length_warning"

# For each wrapped class and method: the wrapper, and the names of the patches that use it.
_wrappers: dict[tuple[type, str], tuple[Site, list[str]]] = {}


def install(patch: str, family: Family, module: ModuleType, ledger: Ledger) -> None:
    text_rotary = require(module, family.class_name(family.rotary))
    state = {"rope_type", "max_seq_len_cached", "original_max_seq_len"}
    if patch == DYNAMIC_NTK and (missing := state.difference(_names_set_by(text_rotary))):
        raise UpstreamChanged(f"{text_rotary.__name__} no longer keeps {', '.join(sorted(missing))}")
    if patch in (DYNAMIC_NTK, LENGTH):
        _share(patch, text_rotary, "forward", _wrap_forward, ledger)
    elif not _has_inv_freq(text_rotary):
        raise UpstreamChanged(f"{text_rotary.__name__} no longer keeps inv_freq")
    else:
        # The vision towers' embeddings too, whose names change between releases.
        others = [value for name, value in vars(module).items() if name.endswith("RotaryEmbedding")]
        for rotary_class in filter(_has_inv_freq, dict.fromkeys([text_rotary, *others])):
            _share(patch, rotary_class, "forward", _wrap_forward, ledger)
            _share(patch, rotary_class, "_apply", _wrap_apply, ledger)
    caches: dict[str, Any] = {
        DYNAMIC_NTK: sample_lengths.unpatched_lengths,
        FP32: frequencies.checked_for_rounding,
        CONFIG: frequencies.compared_settings,
        LENGTH: length.extended_models,
    }
    ledger.on_undo(caches[patch].clear)


def prepare(model: torch.nn.Module, *, yarn: bool) -> None:
    """For a model that was passed to `apply`, do now what would otherwise wait for its first forward pass."""
    for module in model.modules():
        if (key := (type(module), "forward")) in _wrappers and FP32 in _wrappers[key][1]:
            frequencies.restore_fp32(module, can_rebuild=True)
    length.cover_max_seq_length(model, yarn=yarn)


def _wrap_forward(rotary_class: type, patches: list[str], original: Function) -> Function:
    for_this_call = torch.compiler.disable(sample_lengths.for_this_call)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            # A subclass may be built from other arguments, so its frequencies cannot be recomputed.
            can_rebuild = type(self) is rotary_class
            if LENGTH in patches:
                length.warn_if_uncovered(self.config)
            if CONFIG in patches and can_rebuild:
                frequencies.compare_with_config(self, (*args, *kwargs.values()))
            if FP32 in patches:
                frequencies.restore_fp32(self, can_rebuild)
            by_sample = DYNAMIC_NTK in patches and context.current().sample_lengths is not None
            if by_sample and (tables := sample_lengths.rotate_by_sample(original, self, *args, **kwargs)) is not None:
                return tables
        if DYNAMIC_NTK in patches and (call := sample_lengths.dynamic_call(self, *args, **kwargs)) is not None:
            self = for_this_call(self, *call)
        return original(self, *args, **kwargs)

    return forward


def _wrap_apply(rotary_class: type, patches: list[str], original: Function) -> Function:
    """`Module._apply` is behind `to`, `half`, `cuda` and `to_empty`."""

    def _apply(self: Any, fn: Function, *args: Any, **kwargs: Any) -> Any:
        fills_in_frequencies = CONFIG in patches and type(self) is rotary_class
        if fills_in_frequencies:
            frequencies.fill_before_leaving_meta(self, fn)
        before = frequencies.frequencies_of(self)
        result = original(self, fn, *args, **kwargs)
        if FP32 in patches:
            frequencies.undo_cast(self, before)
        if fills_in_frequencies:
            frequencies.undo_to_empty(self, fn, before)
        return result

    return _apply


def _share(patch: str, owner: type, method: str, build: Callable[..., Function], ledger: Ledger) -> None:
    """Enable a patch in a method's wrapper. The first patch installs the wrapper, and the last to go removes it."""
    site, patches = _wrappers.get((owner, method), (None, []))
    if site is None or not site.in_effect():
        patches = []
        site = ledger.wrap(owner, method, lambda original: build(owner, patches, original))
        _wrappers[owner, method] = site, patches
    else:
        # Every ledger lists the site, so that each patch reports it if other code replaces the wrapper.
        ledger.sites.append(site)
    patches.append(patch)

    def disable() -> None:
        patches.remove(patch)
        if patches:
            ledger.sites.remove(site)
        elif _wrappers.get((owner, method), (None,))[0] is site:
            del _wrappers[owner, method]

    ledger.on_undo(disable)


def _names_set_by(rotary_class: Any) -> set[str]:
    """The attribute names and strings that the class's constructor mentions."""
    code = getattr(inspect.unwrap(rotary_class.__init__), "__code__", None)
    return set() if code is None else set(map(str, code.co_names + code.co_consts))


def _has_inv_freq(rotary_class: Any) -> bool:
    return isinstance(rotary_class, type) and any(name.endswith("inv_freq") for name in _names_set_by(rotary_class))
