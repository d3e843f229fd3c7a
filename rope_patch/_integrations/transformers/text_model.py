"""Hooks into one family's text model: its forward, its mask builders and its table of attention functions."""

import functools
import inspect
import re
import sys
from collections.abc import Iterator, MutableMapping
from types import ModuleType
from typing import Any

import torch

from rope_patch._forward.backends import flash
from rope_patch._forward.backends.varlen import VarlenMask
from rope_patch._forward.metadata import KEYWORD, AttentionMetadata
from rope_patch._forward.text_model import wrap_forward
from rope_patch._models import Family, releases, source
from rope_patch._patching import Function, Ledger, NotNeeded, Unsupported, UpstreamChanged, require
from rope_patch.ops import _varlen

TABLE = "ALL_ATTENTION_FUNCTIONS"
# Each causal mask builder, and whether it has a sliding window.
_CAUSAL_BUILDERS = {"create_causal_mask": False, "create_sliding_window_causal_mask": True}
# A soft cap is looked for in each layer, since most configs leave it off.
_OPTIONS_OF_PLAIN_ATTENTION = frozenset(
    {"attention_mask", "dropout", "scaling", "sliding_window", "position_ids", "output_attentions", "softcap"}
)


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    inputs = ("input_ids", "attention_mask", "position_ids", "inputs_embeds")
    forward = source.Forward(module, family.class_name(family.text_model), *inputs)
    forward.uses("create_causal_mask")
    forward.uses("layers")
    forward.must_pass_kwargs_to("layer")
    builders = {name for name in forward.names if re.fullmatch(r"(create|_update|_prepare)_\w*mask\w*", name)}
    # These get the plain padding mask. If attention follows one of them, it records nothing, and the batch is unpacked.
    padding_builders = {
        name: module for name in builders if name == releases.RECURRENT_MASK_FUNCTION or "bidirectional" in name
    }
    padding_builders[releases.RECURRENT_MASK_METHOD] = forward.owner
    if unknown := builders.difference(_CAUSAL_BUILDERS, padding_builders):
        raise Unsupported(f"{forward.label} builds a mask with {', '.join(sorted(unknown))}")
    forward.must_only_pass_on("attention_mask", *builders, "layer", "mask_function")
    if not hasattr(sys.modules["transformers.masking_utils"], "TransformGetItemToIndex"):
        raise Unsupported(f"transformers cannot build a mask for packed samples on torch {torch.__version__}")

    for name in builders.intersection(_CAUSAL_BUILDERS):
        if not {"and_mask_function", "kwargs"}.intersection(inspect.signature(require(module, name)).parameters):
            raise UpstreamChanged(f"{name} no longer takes and_mask_function")
        ledger.wrap(module, name, functools.partial(_causal_mask_builder, sliding=_CAUSAL_BUILDERS[name]))
    for name in builders.intersection(padding_builders):
        ledger.wrap(padding_builders[name], name, _padding_mask_builder)
    table = require(module, TABLE)
    ledger.replace(module, TABLE, _Table(table))
    if not releases.looks_up_eager(table):
        ledger.wrap(module, "eager_attention_forward", lambda eager: functools.partial(_attend, "eager", eager))
    ledger.wrap(forward.owner, "forward", functools.partial(wrap_forward, ledger))


def check_varlen(family: Family, module: ModuleType, ledger: Ledger) -> None:
    """The varlen backend is used only for a family that passes these checks."""
    forward = source.Forward(module, family.class_name(family.attention))
    forward.uses(TABLE)
    forward.must_only_pass_on("attention_mask", "attention_interface")
    if unknown := forward.keywords_to("attention_interface") - _OPTIONS_OF_PLAIN_ATTENTION:
        raise Unsupported(f"{forward.label} gives its attention {', '.join(sorted(unknown))}, which the kernel lacks")
    if not _varlen.find_kernel():
        raise NotNeeded(f"torch {torch.__version__} has no usable varlen attention, so sdpa is kept")


def _causal_mask_builder(build: Function, sliding: bool) -> Function:
    def build_mask(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(metadata := kwargs.get("attention_mask"), AttentionMetadata):
            return build(*args, **kwargs)
        return metadata.backend.create_mask(functools.partial(build, *args), kwargs, sliding)

    return build_mask


def _padding_mask_builder(build: Function) -> Function:
    def plain(argument: Any) -> Any:
        if not isinstance(argument, AttentionMetadata):
            return argument
        return argument.backend.attention_mask if argument.layout is None else None

    return lambda *args, **kwargs: build(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})


def _attend(implementation: str, function: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Dispatch to the batch's backend. The arguments begin with query, key and value."""
    metadata, mask = kwargs.pop(KEYWORD, None), args[3] if args[3:] else kwargs.get("attention_mask")
    if isinstance(mask, VarlenMask):
        return mask.backend.run_kernel(args[0], args[1], args[2], mask, kwargs.get("scaling")), None
    if metadata is None:
        if "flash" in implementation:
            flash.hide_mrope_ids(function, args[0], mask, kwargs)
        return function(module, *args, **kwargs)
    if (layout := metadata.layout) is None:
        return metadata.backend.attend(function, module, *args, **kwargs)
    # Only the varlen kernel takes a flat row. Every other backend gets the batch's own rows back.
    states = [layout.scatter(tensor.transpose(1, 2)).transpose(1, 2) for tensor in args[:3]]
    return layout.gather(metadata.backend.attend(function, module, *states, *args[3:], **kwargs)[0]), None


class _Table(MutableMapping[str, Function]):
    """A live view of transformers' table, in which every function goes through `_attend`."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def get_interface(self, name: str, default: Function) -> Function:
        return functools.partial(_attend, name or "eager", self._table.get_interface(name, default))

    def __getitem__(self, name: str) -> Function:
        return functools.partial(_attend, name, self._table[name])

    def __setitem__(self, name: str, function: Function) -> None:
        self._table[name] = function

    def __delitem__(self, name: str) -> None:
        del self._table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)
