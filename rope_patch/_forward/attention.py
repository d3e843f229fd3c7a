"""The attention functions that one family's layers look up. Each takes the batch's route, and signs for it."""

import functools
import sys
from collections.abc import Iterator, MutableMapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rope_patch._forward import masks
from rope_patch._forward.handoff import KEYWORD, Handoff
from rope_patch._models import releases, source
from rope_patch._patching import Ledger, require
from rope_patch._patching.ledger import Function
from rope_patch._reporting import notices
from rope_patch.ops import _varlen
from rope_patch.ops._gather import pad, unpad

TABLE = "ALL_ATTENTION_FUNCTIONS"
_READ_AS_PACKED = (
    "transformers would have read the rows of M-RoPE as packed samples and sent flash attention past the end of the "
    "batch. It now gets the true boundaries."
)


def install(module: ModuleType, ledger: Ledger) -> Any:
    """Returns transformers' own table."""
    table = require(module, TABLE)
    ledger.replace(module, TABLE, _Table(table))
    if not releases.looks_up_eager(table):
        ledger.wrap(module, "eager_attention_forward", functools.partial(_routed, "eager"))
    return table


class _Table(MutableMapping[str, Function]):
    """A live view of transformers' table."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def get_interface(self, name: str, default: Function) -> Function:
        return _routed(name or "eager", self._table.get_interface(name, default))

    def __getitem__(self, name: str) -> Function:
        return _routed(name, self._table[name])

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


def _routed(name: str, function: Function) -> Function:
    return functools.partial(_in_rows, _flash if "flash" in name else _masked, function, name)


def _in_rows(route: Function, original: Function, name: str, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Where the model runs on one flat row and has no varlen kernel, attention gets the batch's own rows back."""
    handoff: Handoff | None = kwargs.pop(KEYWORD, None)
    handoff = handoff if handoff is not None and handoff.routed else None
    if (
        handoff is None
        or handoff.flat is None
        or isinstance(args[3] if args[3:] else kwargs.get("attention_mask"), masks.VarlenMask)
    ):
        return route(handoff, original, name, module, *args, **kwargs)
    states = [handoff.flat.to_rows(each.transpose(1, 2)).transpose(1, 2) for each in args[:3]]
    return handoff.flat.from_rows(route(handoff, original, name, module, *states, *args[3:], **kwargs)[0]), None


def is_known(implementation: str) -> bool:
    return implementation in ("sdpa", "eager", "flex_attention") or "flash" in implementation


def head_dim(layer: Any) -> int:
    return getattr(layer, "qk_head_dim", None) or layer.head_dim


def varlen_obstacle(layer: Any) -> str | None:
    if layer.training and getattr(layer, "attention_dropout", getattr(layer.config, "attention_dropout", 1)):
        return "with attention dropout"
    if getattr(layer, "attn_logit_softcapping", None):
        return "with a soft cap on the attention scores"
    return _varlen.head_obstacle(head_dim(layer), getattr(layer, "v_head_dim", 0))


def is_unpatched_flash(function: Function) -> bool:
    """Sequence parallelism swaps one of these for a function that gathers the position ids of every rank."""
    inner = sys.modules["transformers.integrations.flash_attention"]._flash_attention_forward
    return source.is_from_transformers(function) and source.is_from_transformers(inner)


def _masked(
    handoff: Handoff | None, original: Function, name: str, module: Any, query: Tensor, key: Tensor, value: Tensor,
    *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    mask = args[0] if args else kwargs.get("attention_mask")
    if isinstance(mask, masks.VarlenMask):
        handoff = mask.handoff
        assert handoff.varlen is not None
        handoff.sign("attention")
        return _varlen.attend(
            query, key, value, kwargs.get("scaling"), handoff.varlen, mask.window, handoff.row_ends
        ), None
    if handoff is None or not handoff.needs_receipts or torch.compiler.is_compiling():
        return original(module, query, key, value, *args, **kwargs)
    if handoff.mask_is_plain and not _hides_as_much(mask, handoff.built_masks):
        handoff.sign("dropped")
    elif name == "sdpa" and not source.is_from_transformers(original):
        with _SignsForMaskedSdpa(handoff):
            return original(module, query, key, value, *args, **kwargs)
    else:
        handoff.sign("attention")
    return original(module, query, key, value, *args, **kwargs)


def _hides_as_much(mask: Any, built: list[Any]) -> bool:
    """Whether the mask that arrives is one of ours. Only one that a hook has edited costs a read."""
    if mask is None or any(mask is each for each in built):
        return any(mask is each for each in built)

    def hidden(each: Tensor) -> Tensor:
        return each < -1e3 if each.is_floating_point() else each == 0

    alike = [each for each in built if isinstance(each, Tensor) and each.shape[-2:] == mask.shape[-2:]]
    # On another device it is a copy that `device_map` made.
    return any(each.device != mask.device or bool((hidden(mask) | ~hidden(each)).all()) for each in alike)


class _SignsForMaskedSdpa(TorchFunctionMode):
    """Another library's attention function may drop the mask that it is given."""

    def __init__(self, handoff: Handoff) -> None:
        self._handoff = handoff

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch._C._nn.scaled_dot_product_attention:
            self._handoff.sign("dropped" if (args[3] if args[3:] else kwargs.get("attn_mask")) is None else "attention")
        return function(*args, **kwargs)


def _flash(
    handoff: Handoff | None, original: Function, name: str, module: Any, query: Tensor, key: Tensor, value: Tensor,
    *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    positions = kwargs.get("position_ids")
    mrope_rows = positions is not None and positions.ndim == 3
    if handoff is None:
        # Decoding steps come this way, and calls whose model makes up the positions.
        if mrope_rows and is_unpatched_flash(original):
            kwargs["position_ids"] = None
            if len(query) == 1 and query.shape[2] > 1 and (args[0] if args else kwargs.get("attention_mask")) is None:
                notices.say_once("flash attention", _READ_AS_PACKED)
        return original(module, query, key, value, *args, **kwargs)

    handoff.sign("attention")
    rows, _, length, _ = query.shape
    mask = args[0] if args else kwargs.pop("attention_mask")
    # Stock follows cu_seq_lens, or else the positions of a single row, and neither when there is padding.
    stock_is_told = mask is None and kwargs.get("cu_seq_lens_q") is not None and kwargs.get("max_length_q") is not None
    has_positions = mrope_rows or handoff.position_ids is not None
    stock_reads_positions = mask is None and not stock_is_told and rows == 1 and has_positions
    if stock_reads_positions and mrope_rows:
        handoff.repairing("flash attention", _READ_AS_PACKED)
    elif handoff.batch.packed and not stock_is_told and not stock_reads_positions:
        masks.report_mixing(handoff)

    kwargs.update(position_ids=None, cu_seq_lens_q=None, cu_seq_lens_k=None, max_length_q=None, max_length_k=None)
    if (segments := handoff.flash) is None:
        return original(module, query, key, value, mask, *args[1:], **kwargs)
    cu_seqlens, longest = segments.cu_seqlens.to(query.device), segments.max_seqlen
    kwargs.update(cu_seq_lens_q=cu_seqlens, cu_seq_lens_k=cu_seqlens, max_length_q=longest, max_length_k=longest)
    # The keys of a static cache are followed by its empty slots.
    tokens = [states[:, :, :length].transpose(1, 2).flatten(0, 1) for states in (query, key, value)]
    one_row = [unpad(states, segments.indices).transpose(0, 1)[None] for states in tokens]
    output = original(module, *one_row, None, *args[1:], **kwargs)[0]
    return pad(output.squeeze(0), segments.indices, rows * length).unflatten(0, (rows, length)), None
