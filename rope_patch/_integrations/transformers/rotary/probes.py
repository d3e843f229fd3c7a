"""Checks, on tiny CPU tensors, that upstream's functions still compute what the kernels do."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from rope_patch._patching import Unsupported, require
from rope_patch._patching.ledger import beneath_ours
from rope_patch.ops import _reference

_HEAD_DIM = 12


def is_ligers(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("liger_kernel.")


def text(module: ModuleType, name: str, partial_rotary: bool) -> None:
    q, k, cos, sin = _inputs(_HEAD_DIM - 4 * partial_rotary)
    _expect(module, name, (q, k, cos, sin), _reference.rope(q, k, cos, sin, True, False))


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


def _expect(module: ModuleType, name: str, arguments: tuple[Any, ...], expected: Sequence[torch.Tensor]) -> None:
    function = beneath_ours(require(module, name))
    # Liger's computes the same, but only on a GPU.
    if is_ligers(function):
        return
    # A function that somebody has compiled must not be compiled again for a probe.
    compiled = hasattr(function, "_torchdynamo_orig_callable")
    with contextlib.suppress(TypeError, RuntimeError):
        if agree((inspect.unwrap(function) if compiled else function)(*arguments), expected):
            return
    raise Unsupported(f"{name} (from {function.__module__}) does not rotate as the kernel does")
