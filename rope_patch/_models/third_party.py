"""Detects other libraries' code in a model's layers: hooks, compilers, checkpointing and their own packing."""

from collections.abc import Callable, Iterable
from typing import Any

from rope_patch._batch.arguments import Arguments
from rope_patch._models import releases
from rope_patch._patching import Ledger, origin

# Libraries whose hooks move, shard or record tensors, and pass on the arguments that they do not know.
_PASS_ARGUMENTS_ON = (
    "torch.", "transformers.", "accelerate.hooks", "deepspeed.runtime.zero", "peft.", "unsloth", "rope_patch._check",
)  # fmt: skip

_packers: list[Callable[[Any, Arguments], bool]] = []


def leave_packing_to(claims: Callable[[Any, Arguments], bool], ledger: Ledger) -> None:
    """Register a test of a text model and its arguments, which is true where another library lays the rows out."""
    _packers.append(claims)
    ledger.on_undo(lambda: _packers.remove(claims))


def handles_packing(model: Any, arguments: Arguments) -> bool:
    return is_continuous_batching(model, arguments) or any(claims(model, arguments) for claims in _packers)


def is_continuous_batching(model: Any, arguments: Arguments) -> bool:
    """`generate_batch` packs requests itself, over a paged cache that has no single length."""
    return (
        "paged" in (model.config._attn_implementation or "") or "Paged" in type(releases.cache_of(arguments)).__name__
    )


def may_read_the_mask(layers: Iterable[Any], modelling_module: str) -> bool:
    forwards = set()
    for layer in layers:
        forwards.add(vars(layer).get("forward") or type(layer).forward)
        for key in (*layer._forward_pre_hooks_with_kwargs, *layer._forward_hooks_with_kwargs):
            hook = layer._forward_pre_hooks.get(key) or layer._forward_hooks[key]
            if not origin(hook).startswith(_PASS_ARGUMENTS_ON):
                return True
    return any(not origin(forward).startswith((modelling_module, "torch.")) for forward in forwards)


def is_ligers(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("liger_kernel.")


def is_compiled(layer: Any) -> bool:
    marks = ("_torchdynamo_orig_callable", "_unsloth_block_compiled")
    return any(
        module._compiled_call_impl is not None or any(hasattr(module.forward, mark) for mark in marks)
        for module in layer.modules()
    )


def is_checkpointed(model: Any) -> bool:
    return any(
        (getattr(module, "gradient_checkpointing", False) and module.training) or hasattr(module, "checkpoint_fn")
        for module in model.modules()
    )
