"""The attention functions that one family's layers look up."""

import functools
import sys
from typing import Any

from torch import Tensor

from rope_patch._integrations.transformers.boundaries import masks, upstream, varlen
from rope_patch._integrations.transformers.boundaries.batch import KEYWORD, Boundaries
from rope_patch._patching.ledger import Function


def routed(interface: Any) -> Any:
    """A live view of transformers' table of attention functions, in which its sdpa and flash ones know boundaries."""

    class Routed(type(interface)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Function:
            function: Function = interface[name]
            if name == "sdpa":
                return functools.partial(_sdpa, function)
            return functools.partial(_flash, function) if "flash" in name else function

    view = Routed()
    # Shared, so that an entry set through either is seen through both.
    view._local_mapping = interface._local_mapping
    return view


def is_stock_flash(function: Function) -> bool:
    """Sequence parallelism swaps one of these for a function that gathers the position ids of every rank."""
    inner = sys.modules["transformers.integrations.flash_attention"]._flash_attention_forward
    return upstream.is_stock(function) and upstream.is_stock(inner)


def _sdpa(original: Function, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    mask = args[0] if args else kwargs.get("attention_mask")
    if not isinstance(mask, varlen.Layout):
        return original(module, query, key, value, *args, **kwargs)
    return mask.kernel.attend(mask, query, key, value, kwargs.get("scaling")), None


def _flash(
    original: Function, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    boundaries: Boundaries | None = kwargs.pop(KEYWORD, None)
    positions = kwargs.get("position_ids")
    multimodal_rows = positions is not None and positions.ndim == 3
    if boundaries is None:
        # Decoding steps come this way.
        if multimodal_rows and is_stock_flash(original):
            kwargs["position_ids"] = None
        return original(module, query, key, value, *args, **kwargs)

    batch, _, length, _ = query.shape
    mask = args[0] if args else kwargs.pop("attention_mask")
    # Stock follows cu_seq_lens, or else the positions of a single row, and neither when there is padding.
    stock_is_told = mask is None and kwargs.get("cu_seq_lens_q") is not None and kwargs.get("max_length_q") is not None
    stock_reads_positions = mask is None and not stock_is_told and batch == 1 and positions is not None
    if stock_reads_positions and multimodal_rows:
        boundaries.repaired(
            "flash attention",
            "transformers would have read the rows of M-RoPE as packed samples and sent flash attention past the end "
            "of the batch. It now gets the true boundaries.",
        )
    elif boundaries.packed and not stock_is_told and not stock_reads_positions:
        masks.report_mixing(boundaries)

    kwargs.update(position_ids=None, cu_seq_lens_q=None, cu_seq_lens_k=None, max_length_q=None, max_length_k=None)
    segments = boundaries.segments
    if segments is None:
        return original(module, query, key, value, mask, *args[1:], **kwargs)

    offsets, longest = segments.offsets.to(query.device), segments.longest
    kwargs.update(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=longest, max_length_k=longest)
    # The keys of a static cache are followed by its empty slots.
    if key.shape[2] != length:
        key, value = key[:, :, :length], value[:, :, :length]
    one_row = [segments.select(states.transpose(1, 2)).transpose(0, 1)[None] for states in (query, key, value)]
    output = original(module, *one_row, None, *args[1:], **kwargs)[0]
    return segments.place(output.squeeze(0), batch * length).unflatten(0, (batch, length)), None
