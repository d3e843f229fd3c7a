"""Other code in and around a model's layers: hooks, replaced forwards, compilers and other ranks."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch.nn.modules import module as torch_modules

from rope_patch._batch.arguments import Arguments
from rope_patch._patching import Ledger, origin

# Libraries whose hooks and wrappers move, shard or record tensors, and pass on what they do not know.
_PLUMBING = (
    "torch.", "transformers.", "accelerate.hooks", "deepspeed.runtime.zero", "peft.", "unsloth", "rope_patch._check",
)  # fmt: skip
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

_packers: list[Callable[[Any, Arguments], bool]] = []


def leave_packing_to(claims: Callable[[Any, Arguments], bool], ledger: Ledger) -> None:
    """Let another integration say, of a text model and its arguments, that the rows are not ours to read."""
    _packers.append(claims)
    ledger.on_undo(lambda: _packers.remove(claims))


def one_packs_for_itself(model: Any, arguments: Arguments) -> bool:
    return any(claims(model, arguments) for claims in _packers)


def may_read_the_mask(layers: Iterable[Any], module: ModuleType) -> bool:
    forwards = set()
    for layer in layers:
        forwards.add(vars(layer).get("forward") or type(layer).forward)
        for key in (*layer._forward_pre_hooks_with_kwargs, *layer._forward_hooks_with_kwargs):
            if not origin(layer._forward_pre_hooks.get(key) or layer._forward_hooks[key]).startswith(_PLUMBING):
                return True
    return any(not origin(forward).startswith((module.__name__, "torch.")) for forward in forwards)


def foreign_hook(model: Any) -> str | None:
    """The module of a hook that may depend on how the tokens are arranged. Those in a tower see whole images anyway."""
    hooks = [*torch_modules._global_forward_hooks.values(), *torch_modules._global_forward_pre_hooks.values()]
    # By hand, since `modules` takes milliseconds on a large model with adapters.
    waiting = [model]
    for module in waiting:
        state = vars(module)
        waiting += [child for name, child in state["_modules"].items() if child is not None and name != "visual"]
        for kind in _HOOKS:
            if state[kind]:
                hooks += state[kind].values()
    harmless = (*_PLUMBING, "rope_patch.")
    # Tensor parallelism may divide the tokens among the ranks.
    return next((name for name in map(origin, hooks) if not name.startswith(harmless) or "parallel" in name), None)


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


def ranks_run_in_step(model: Any) -> bool:
    """Whether each rank must call the model equally often: its weights are sharded, or DDP sees each recomputation."""
    if not several_ranks():
        return False
    sharded = any(hasattr(weight, "ds_id") or hasattr(weight, "device_mesh") for weight in model.parameters())
    options = getattr(getattr(model, "_gradient_checkpointing_func", None), "keywords", {})
    reentrant = options.get("use_reentrant", True) and is_checkpointed(model)
    return sharded or reentrant or getattr(model, "_is_fsdp_managed_module", False)


def several_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
