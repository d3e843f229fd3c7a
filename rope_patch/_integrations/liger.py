"""Keeps the fused QK-norm and RoPE kernel working under Liger, which has none. Liger still handles plain RoPE."""

from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

from rope_patch._integrations.transformers.rotary import fusion
from rope_patch._models import Family
from rope_patch._patching import Function, Ledger, NotNeeded, Patch, require


def patches(families: Collection[Family]) -> Iterator[Patch]:
    fused = frozenset(family.name for family in families if family.qk_norm)
    yield Patch("qk_norm_rope", "liger_kernel.transformers.rope", _install, serves=fused)


def _install(rope: ModuleType, ledger: Ledger) -> None:
    # Wrap what `liger_rotary_pos_emb` calls, so it does not matter when or where Liger has installed that function.
    rotation = require(rope, "liger_rotary_pos_emb")
    if "dispatch" in rotation.__code__.co_names:
        ledger.wrap(rope, "dispatch", _wrap_dispatch)
    elif "LigerRopeFunction" in rotation.__code__.co_names:
        ledger.wrap(rope.LigerRopeFunction, "apply", _wrap_apply)
    else:
        raise NotNeeded("this release's RoPE function is not known, so the q and k norms are not fused with it")
    fusion.also_takes_deferred.add(rotation)
    ledger.on_undo(lambda: fusion.also_takes_deferred.discard(rotation))


def _wrap_apply(original: Function) -> Function:
    def rotate(q: Any, k: Any, cos: Any, sin: Any, *options: Any, **named: Any) -> Any:
        return (
            cos.rotate(q, k, cos, sin)
            if isinstance(cos, fusion.Deferred)
            else original(q, k, cos, sin, *options, **named)
        )

    return rotate


def _wrap_dispatch(dispatch: Function) -> Function:
    def call(name: str, *args: Any, **kwargs: Any) -> Any:
        deferred = name == "rope" and isinstance(args[2], fusion.Deferred)
        return args[2].rotate(*args[:4]) if deferred else dispatch(name, *args, **kwargs)

    return call
