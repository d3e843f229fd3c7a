"""Makes the cos and sin tables of FastLanguageModel long enough, and gives them the config's scaling.

Unsloth still stores and reads the tables. Only the method that fills them is replaced.
"""

import weakref
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from rope_patch._errors import RopePatchError
from rope_patch._patching import Function, Ledger, UpstreamChanged, require
from rope_patch._reporting import notices
from rope_patch._rotary.scaling import Scaling
from rope_patch._rotary.settings import frequencies, read_scaling

# Bounds the fp32 temporaries while a table is filled.
_ROWS_AT_ONCE = 2**16


@dataclass
class Plan:
    """What the tables of one rotary embedding must hold."""

    config: Any
    scaling: Scaling
    rows: int = 0
    regime: int | None = None
    # Indices of the devices whose table has the frequencies of `regime`.
    current: set[int] = field(default_factory=set)


_plans: "weakref.WeakKeyDictionary[torch.nn.Module, Plan]" = weakref.WeakKeyDictionary()
_patched: set[type] = set()


def install(llama: ModuleType, ledger: Ledger) -> None:
    rotary = require(llama, "LlamaRotaryEmbedding")
    unpatched_fill = require(rotary, "_set_cos_sin_cache")
    require(rotary, "get_cached")
    if "multi_gpu_cos_cached" not in rotary.__init__.__code__.co_names:
        raise UpstreamChanged("Unsloth's rotary embedding no longer keeps one table for each device")
    ledger.wrap(rotary, "_set_cos_sin_cache", _fill_by_plan)
    _patched.add(rotary)
    ledger.on_undo(lambda: _restore_tables(rotary, unpatched_fill))


def manages(rotary: Any) -> bool:
    return type(rotary) in _patched


def plan_of(rotary: Any) -> Plan | None:
    return _plans.get(rotary)


def adopt(decoder: Any) -> Plan:
    """Make a new plan from the model's config, and report a scaling that Unsloth's own table lacks."""
    rotary, scaling = decoder.rotary_emb, read_scaling(decoder.config)
    inv_freq, attention_factor = frequencies(decoder.config, scaling)
    if 2 * len(inv_freq) != rotary.dim:
        raise RopePatchError(
            f"The config rotates {2 * len(inv_freq)} channels of each head, and Unsloth's fast layers rotate all "
            f"{rotary.dim}. Remove partial_rotary_factor from the config, or load the model with FastModel."
        )
    index = _device_index(decoder)
    if rotary not in _plans:
        unpatched = rotary.get_cached(1, index)[0]
        expected = ((len(unpatched) - 1) * inv_freq).cos() * attention_factor
        if not torch.allclose(unpatched[-1, : len(expected)].float().cpu(), expected, rtol=0.0, atol=0.03):
            notices.repaired(
                "unsloth_scaling", f"Unsloth left out the model's rotary scaling, {scaling}, so it was applied."
            )
    elif scaling.parameters != _plans[rotary].scaling.parameters:
        notices.say_once(f"table {scaling}", f"Unsloth's rotary table now follows the config's settings, {scaling}.")
    plan = _plans[rotary] = Plan(decoder.config, scaling)
    return plan


def provide(rotary: Any, plan: Plan, rows: int, regime: int | None) -> None:
    """Bring every device's table to `rows` and to the frequencies of `regime`. Unbuilt tables get them later."""
    if regime != plan.regime:
        plan.regime, plan.current = regime, set()
    if rows <= plan.rows and plan.current:
        return
    plan.rows = max(plan.rows, rows)
    for index, table in enumerate(rotary.multi_gpu_cos_cached):
        if table is not None:
            _fill(rotary, plan, index, table.dtype)


def _device_index(decoder: Any) -> int:
    return next(decoder.layers[0].parameters()).device.index or 0


def _fill_by_plan(unpatched_fill: Function) -> Function:
    def fill(self: Any, seq_len: int, device: torch.device, dtype: torch.dtype) -> Any:
        if torch.compiler.is_compiling() or (plan := _plans.get(self)) is None:
            return unpatched_fill(self, seq_len, device, dtype)
        self.current_rope_size = seq_len
        provide(self, plan, seq_len, plan.regime)
        return _fill(self, plan, device.index, dtype)

    return fill


def _fill(rotary: Any, plan: Plan, index: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    table = rotary.multi_gpu_cos_cached[index]
    if index not in plan.current or len(table) < plan.rows or table.dtype != dtype:
        # Grow by powers of two. Allocate new tensors, because a backward pass may still need the old ones.
        rows = 1 << (plan.rows - 1).bit_length()
        tables = _cos_sin(*frequencies(plan.config, plan.scaling, plan.regime), rows, torch.device(index), dtype)
        rotary.multi_gpu_cos_cached[index], rotary.multi_gpu_sin_cached[index] = tables
        plan.current.add(index)
    return rotary.multi_gpu_cos_cached[index], rotary.multi_gpu_sin_cached[index]


@torch.inference_mode(False)  # a table grown during `generate` is used for training next
def _cos_sin(
    inv_freq: torch.Tensor, attention_factor: float, rows: int, device: torch.device, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    cos, sin = (torch.empty(rows, 2, len(inv_freq), device=device, dtype=dtype) for _ in range(2))
    inv_freq = inv_freq.to(device)
    for start in range(0, rows, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, rows)
        angles = torch.arange(start, stop, device=device).float()[:, None, None] * inv_freq
        cos[start:stop] = angles.cos() * attention_factor
        sin[start:stop] = angles.sin() * attention_factor
    return cos.flatten(1), sin.flatten(1)


def _restore_tables(rotary_class: type, unpatched_fill: Function) -> None:
    """Refill every table with Unsloth's own method, when the patch is undone."""
    _patched.discard(rotary_class)
    while _plans:
        rotary: Any = _plans.popitem()[0]
        size = rotary.current_rope_size
        for index, table in enumerate(rotary.multi_gpu_cos_cached):
            if table is not None:
                # Keep the number of rows, because Unsloth may have recorded this table's length.
                unpatched_fill(rotary, len(table), torch.device(index), table.dtype)
        rotary.current_rope_size = size
