"""Checks, on tiny CPU tensors, that upstream's functions still compute what the kernels do."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._models.third_party import is_ligers
from rope_patch._patching import Unsupported, require
from rope_patch._patching.ledger import beneath_ours
from rope_patch.ops import _reference

_HEAD_DIM = 12


@dataclass(frozen=True)
class Rotation:
    """What the probe found a module's ``apply_rotary_pos_emb`` to do, as options of the kernel."""

    # Whether it takes one tensor, and not q and k together.
    single: bool
    interleaved: bool
    # Converts upstream's table to the kernel's layout, which is `widening` times as wide.
    table: Callable[[Tensor], Tensor]
    widening: int
    # Whether a table narrower than the head means "rotate the leading channels".
    partial: bool
    # Whether a table of a wider dtype widens the result.
    promotes: bool


_TABLES: tuple[tuple[bool, Callable[[Tensor], Tensor], int], ...] = (
    (False, lambda table: table, 1),
    (False, lambda table: torch.cat([table, table], -1), 2),
    (True, lambda table: torch.cat([table[..., : table.shape[-1] // 2]] * 2, -1), 1),
    (True, lambda table: torch.cat([table[..., 0::2], table[..., 1::2]], -1), 1),
)


def text(module: ModuleType, name: str, family_is_known: bool) -> Rotation:
    """Probe with random tables, so that the result holds for any table that the model passes."""
    function = _unwrapped(module, name)
    # Liger's function computes the same as the one it replaced, but cannot be probed on the CPU.
    if is_ligers(function) and family_is_known:
        return Rotation(False, *_TABLES[0], partial=True, promotes=True)
    return _rotation(name, function, getattr(module, "rotate_half", None))


# Two patches probe each function. `rotate_half` is in the cache key, because the function calls it.
@functools.lru_cache(256)
def _rotation(name: str, function: Any, rotate_half: Any) -> Rotation:
    single = "k" not in inspect.signature(getattr(function, "forward", function)).parameters
    q, k = noise(1, 2, 3, _HEAD_DIM), noise(1, 1, 3, _HEAD_DIM)

    def upstream(q: Tensor, k: Tensor, *tables: Tensor) -> Sequence[Tensor]:
        return [function(x, *tables) for x in (q, k)] if single else function(q, k, *tables)

    for interleaved, table, widening in _TABLES:
        agrees = []
        for width in (_HEAD_DIM, _HEAD_DIM - 4):
            cos, sin = noise(2, 1, 3, width // widening)
            with contextlib.suppress(TypeError, RuntimeError, ValueError):
                if agree(upstream(q, k, cos, sin), _reference.rope(q, k, table(cos), table(sin), True, interleaved)):
                    agrees.append(width)
        if _HEAD_DIM in agrees:
            promotes = (
                upstream(q.bfloat16(), k.bfloat16(), *noise(2, 1, 3, _HEAD_DIM // widening))[0].dtype != torch.bfloat16
            )
            return Rotation(single, interleaved, table, widening, len(agrees) == 2, promotes)
    raise Unsupported(f"{name} (from {function.__module__}) does not rotate as the kernel does")


def sectioned(module: ModuleType, name: str, merge: Callable[[torch.Tensor, list[int]], torch.Tensor]) -> None:
    q, k, cos, sin = _inputs(_HEAD_DIM)
    cos, sin, sections = torch.stack([cos, -cos, sin]), torch.stack([sin, cos, -sin]), [1, 3, 2]
    expected = _reference.rope(q, k, merge(cos, sections), merge(sin, sections), True, False)
    _expect(module, name, (q, k, cos, sin, sections), expected)


def latent(module: ModuleType, name: str) -> None:
    q, k, cos, sin = _inputs(_HEAD_DIM)
    expected = _reference.mla_rope(q.transpose(1, 2), k.transpose(1, 2)[..., :0], k.transpose(1, 2), cos, sin, True)
    _expect(module, name, (q, k, cos, sin), [x.transpose(1, 2) for x in expected[:2]])


def vision(module: ModuleType, name: str) -> None:
    q, _, cos, sin = _inputs(_HEAD_DIM)
    q, k = q.transpose(1, 2), -q.transpose(1, 2)
    _expect(module, name, (q[0], k[0], cos[0], sin[0]), [x[0] for x in _reference.rope(q, k, cos, sin, False, False)])


def agree(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    return len(found) == len(expected) and all(
        a.shape == b.shape and torch.allclose(a, b, atol=1e-5) for a, b in zip(found, expected, strict=True)
    )


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32)


def _inputs(rotary: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    angles = noise(1, 3, rotary // 2).repeat(1, 1, 2)
    return noise(1, 2, 3, _HEAD_DIM), noise(1, 1, 3, _HEAD_DIM), angles.cos(), angles.sin()


def _unwrapped(module: ModuleType, name: str) -> Any:
    function = beneath_ours(require(module, name))
    # A function that somebody has compiled must not be compiled again for a probe.
    return inspect.unwrap(function) if hasattr(function, "_torchdynamo_orig_callable") else function


def _expect(module: ModuleType, name: str, arguments: tuple[Any, ...], expected: Sequence[torch.Tensor]) -> None:
    if is_ligers(function := _unwrapped(module, name)):
        return
    with contextlib.suppress(TypeError, RuntimeError):
        if agree(function(*arguments), expected):
            return
    raise Unsupported(f"{name} (from {function.__module__}) does not rotate as the kernel does")
