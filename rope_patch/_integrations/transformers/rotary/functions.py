"""Replacements for a modeling module's ``apply_*rotary_pos_emb*`` functions.

Each checks its inputs, then runs a kernel where one can serve and upstream's own function where none can.
"""

from functools import partial
from types import ModuleType
from typing import Any

import torch

from rope_patch._integrations.transformers.releases import SECTIONED_ROPE
from rope_patch._integrations.transformers.rotary import probes
from rope_patch._integrations.transformers.rotary.pickling import keep_picklable
from rope_patch._patching import Ledger
from rope_patch._patching.ledger import Function
from rope_patch._registry import Family
from rope_patch.ops import _checks, _dispatch, _reference
from rope_patch.ops._dtypes import in_stock_dtype

TEXT = "apply_rotary_pos_emb"
_LATENT = "apply_rotary_pos_emb_interleave"
_VISION = "apply_rotary_pos_emb_vision"


def install_text(family: Family, module: ModuleType, ledger: Ledger) -> None:
    if hasattr(module, SECTIONED_ROPE):
        probes.sectioned(module, SECTIONED_ROPE, _merge_sections)
        ledger.wrap(module, SECTIONED_ROPE, sectioned_rope, checkpointed=True)
        return
    probes.text(module, TEXT, family.partial_rotary)
    ledger.wrap(module, TEXT, partial(text_rope, partial_rotary=family.partial_rotary), checkpointed=True)
    keep_picklable(family, module, ledger)
    if family.latent_attention:
        probes.latent(module, _LATENT)
        ledger.wrap(module, _LATENT, _latent_rope, checkpointed=True)


def install_vision(family: Family, module: ModuleType, ledger: Ledger) -> None:
    probes.vision(module, _VISION)
    ledger.wrap(module, _VISION, vision_rope, checkpointed=True)


def text_rope(original: Function, partial_rotary: bool = False) -> Function:
    def rotate(q: Any, k: Any, cos: Any, sin: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and _kernel_takes(q, k, cos, sin, partial_rotary):
            return _rope_kernel(*in_stock_dtype(q, k, cos), cos, sin, heads_first=True)
        return original(q, k, cos, sin, *args, **kwargs)

    return rotate


def sectioned_rope(original: Function) -> Function:
    """For releases that hand each layer one table for each of time, height and width."""

    def rotate(q: Any, k: Any, cos: Any, sin: Any, mrope_section: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and cos.ndim == 4 and sin.ndim == 4 and _kernel_takes(q, k, cos[0], sin[0]):
            merged = (_merge_sections(cos, mrope_section), _merge_sections(sin, mrope_section))
            return _rope_kernel(*in_stock_dtype(q, k, cos), *merged, heads_first=True)
        return original(q, k, cos, sin, mrope_section, *args, **kwargs)

    return rotate


def vision_rope(original: Function) -> Function:
    def rotate(q: Any, k: Any, cos: Any, sin: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and q.ndim == 3 and cos.ndim in (2, 3):
            tables = (cos[None], sin[None]) if cos.ndim == 2 else (cos, sin)
            batch = (q[None], k[None])
            if _kernel_takes(*batch, *tables, heads_first=False):
                q_out, k_out = _rope_kernel(*batch, *tables, heads_first=False)
                return q_out.squeeze(0), k_out.squeeze(0)
        return original(q, k, cos, sin, *args, **kwargs)

    return rotate


def _latent_rope(original: Function) -> Function:
    """DeepSeek's pairs-in, halves-out rotation. Upstream joins the heads itself, after caching the shared key."""

    def rotate(q: Any, k: Any, cos: Any, sin: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and _kernel_takes(q, k, cos, sin) and k.shape[1] == 1:
            q, k = (x.transpose(1, 2) for x in in_stock_dtype(q, k, cos))
            no_key_or_value = k.new_empty(*k.shape[:3], 0)
            q_out, k_out, _ = _dispatch.run(_reference.mla_rope, True, q, no_key_or_value, k, cos, sin, True)
            return q_out.transpose(1, 2), k_out.transpose(1, 2)
        return original(q, k, cos, sin, *args, **kwargs)

    return rotate


def _kernel_takes(q: Any, k: Any, cos: Any, sin: Any, partial_rotary: bool = False, heads_first: bool = True) -> bool:
    """Raises for a table that does not fit. Calls of another form, from code that borrows the function, are left."""
    if q.ndim != 4 or k.ndim != 4 or cos.ndim != 3 or q.dtype != k.dtype or torch.jit.is_tracing():
        return False
    _checks.rotation(q, k, cos, sin, cos.shape[2] if partial_rotary else None, heads_first)
    return _dispatch.kernels_serve(cos, sin, q, k)


def _rope_kernel(q: Any, k: Any, cos: Any, sin: Any, *, heads_first: bool) -> _reference.Pair:
    return _dispatch.run(_reference.rope, True, q, k, cos, sin, heads_first, False)


def _merge_sections(table: torch.Tensor, sections: list[int]) -> torch.Tensor:
    pieces = table.split([*sections, *sections], dim=-1)
    return torch.cat([piece[index % 3] for index, piece in enumerate(pieces)], dim=-1)
