"""Replacements for a modeling module's ``apply_*rotary_pos_emb*`` functions.

Each validates its inputs, then runs a kernel if one supports them, and upstream's own function otherwise.
"""

from functools import partial
from types import ModuleType
from typing import Any

import torch

from rope_patch._errors import RopePatchError
from rope_patch._integrations.transformers.rotary import probes
from rope_patch._integrations.transformers.rotary.pickling import keep_picklable
from rope_patch._models import Family
from rope_patch._models.releases import SECTIONED_ROPE
from rope_patch._patching import Function, Ledger
from rope_patch.ops import _checks, _dispatch, _reference

TEXT = "apply_rotary_pos_emb"
LATENT = "apply_rotary_pos_emb_interleave"
_VISION = "apply_rotary_pos_emb_vision"


def install_text(family: Family, module: ModuleType, ledger: Ledger) -> None:
    built_in = family.source == "built in"
    if hasattr(module, SECTIONED_ROPE):
        probes.sectioned(module, SECTIONED_ROPE, _merge_sections)
        ledger.wrap(module, SECTIONED_ROPE, partial(sectioned_rope, strict=built_in), checkpointed=True)
        return
    if family.latent_attention:
        probes.latent(module, LATENT)
        ledger.wrap(module, LATENT, partial(_latent_rope, strict=built_in), checkpointed=True)
    if hasattr(module, TEXT) or not family.latent_attention:
        rotation = probes.text(module, TEXT, built_in)
        ledger.wrap(module, TEXT, partial(text_rope, rotation=rotation, strict=built_in), checkpointed=True)
        keep_picklable(family, module, ledger)


def install_vision(family: Family, module: ModuleType, ledger: Ledger) -> None:
    probes.vision(module, _VISION)
    ledger.wrap(module, _VISION, partial(vision_rope, strict=family.source == "built in"), checkpointed=True)


def text_rope(original: Function, rotation: probes.Rotation, strict: bool) -> Function:
    def rotate(*args: Any, **kwargs: Any) -> Any:
        if (call := parse_call(rotation, args, kwargs)) is None:
            return original(*args, **kwargs)
        q, k, cos, sin, heads_first = call
        if not _kernel_supports(q, k, cos, sin, rotation, heads_first, strict):
            return original(*args, **kwargs)
        q, k = _dispatch.promoted(q, k, cos) if rotation.promotes else (q, k)
        tables = rotation.table(cos), rotation.table(sin)
        rotated = _dispatch.run(_reference.rope, True, q, k, *tables, heads_first, rotation.interleaved)
        return rotated[0] if rotation.single else rotated

    return rotate


def parse_call(rotation: probes.Rotation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """Parse a call into q, k, cos, sin and `heads_first`, or return None. A single tensor becomes q with an empty k."""
    head_axis = kwargs.get("unsqueeze_dim", 1)
    if len(args) != 4 - rotation.single or len(kwargs) > ("unsqueeze_dim" in kwargs) or head_axis not in (1, 2):
        return None
    if not rotation.single:
        return None if args[1] is None else (*args, head_axis == 1)
    return (args[0], args[0].detach().narrow(head_axis, 0, 0), *args[1:], head_axis == 1) if args[0].ndim == 4 else None


def sectioned_rope(original: Function, strict: bool = True) -> Function:
    """For releases that pass each layer separate tables for time, height and width."""

    def rotate(q: Any, k: Any, cos: Any, sin: Any, mrope_section: Any, *args: Any, **kwargs: Any) -> Any:
        plain = not (args or kwargs) and cos.ndim == 4 and sin.ndim == 4
        if plain and _kernel_supports(q, k, cos[0], sin[0], strict=strict):
            merged = (_merge_sections(cos, mrope_section), _merge_sections(sin, mrope_section))
            return _rope_kernel(*_dispatch.promoted(q, k, cos), *merged, heads_first=True)
        return original(q, k, cos, sin, mrope_section, *args, **kwargs)

    return rotate


def vision_rope(original: Function, strict: bool = True) -> Function:
    def rotate(q: Any, k: Any, cos: Any, sin: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and q.ndim == 3 and cos.ndim in (2, 3):
            tables = (cos[None], sin[None]) if cos.ndim == 2 else (cos, sin)
            batch = (q[None], k[None])
            if _kernel_supports(*batch, *tables, heads_first=False, strict=strict):
                q_out, k_out = _rope_kernel(*batch, *tables, heads_first=False)
                return q_out.squeeze(0), k_out.squeeze(0)
        return original(q, k, cos, sin, *args, **kwargs)

    return rotate


def _latent_rope(original: Function, strict: bool) -> Function:
    """DeepSeek's rotation of interleaved pairs into halves. Upstream joins the heads after caching the shared key."""

    def rotate(q: Any, k: Any, cos: Any, sin: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and _kernel_supports(q, k, cos, sin, strict=strict) and k.shape[1] == 1:
            q, k = (x.transpose(1, 2) for x in _dispatch.promoted(q, k, cos))
            no_key_or_value = k.new_empty(*k.shape[:3], 0)
            q_out, k_out, _ = _dispatch.run(_reference.mla_rope, True, q, no_key_or_value, k, cos, sin, True)
            return q_out.transpose(1, 2), k_out.transpose(1, 2)
        return original(q, k, cos, sin, *args, **kwargs)

    return rotate


def _kernel_supports(
    q: Any,
    k: Any,
    cos: Any,
    sin: Any,
    rotation: probes.Rotation | None = None,
    heads_first: bool = True,
    strict: bool = True,
) -> bool:
    """Whether a kernel supports this call. With `strict`, for built-in families, a mismatched table raises."""
    if q.ndim != 4 or k.ndim != 4 or cos.ndim != 3 or q.dtype != k.dtype or torch.jit.is_tracing():
        return False
    if not strict and not _dispatch.can_use_kernels(cos, sin, q, k):
        return False
    try:
        check_fit(q, k, cos, sin, rotation, heads_first)
    except RopePatchError:
        if strict:
            raise
        return False
    return not strict or _dispatch.can_use_kernels(cos, sin, q, k)


def check_fit(q: Any, k: Any, cos: Any, sin: Any, rotation: probes.Rotation | None, heads_first: bool) -> None:
    widening = rotation.widening if rotation else 1
    rotary_dim = widening * cos.shape[-1] if rotation and rotation.partial else None
    _checks.rotation(q, k, cos, sin, rotary_dim, heads_first, widening)


def _rope_kernel(q: Any, k: Any, cos: Any, sin: Any, *, heads_first: bool) -> _reference.Pair:
    return _dispatch.run(_reference.rope, True, q, k, cos, sin, heads_first, False)


def _merge_sections(table: torch.Tensor, sections: list[int]) -> torch.Tensor:
    pieces = table.split([*sections, *sections], dim=-1)
    return torch.cat([piece[index % 3] for index, piece in enumerate(pieces)], dim=-1)
