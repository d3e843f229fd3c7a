"""Contexts for the check's own passes through a model. They are deterministic, and do not affect the user's run."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rope_patch._batch.host import is_traced
from rope_patch._check import frequencies
from rope_patch._forward import context
from rope_patch._integrations.unsloth import fast_models
from rope_patch._models import backbones
from rope_patch._patching import Ledger
from rope_patch._patching.engine import engine
from rope_patch._reporting import notices, optimisations

# Set while Unsloth's GRPO trainer calls the model, which then skips its head.
_UNSLOTH_SKIPS_HEAD = "UNSLOTH_RETURN_HIDDEN_STATES"
# The patches through which a trainer shares prefixes, drops padding, and regroups or merges micro-batches.
_TRAINER_OPTIMISATIONS = {"trainer_switches", "grouped_completions", "merged_micro_batches"}


@contextlib.contextmanager
def unpatched(but: Collection[str] = ()) -> Iterator[None]:
    with engine.suspended(but), context.updated(savings=frozenset()), notices.withheld():
        yield


def unoptimised() -> contextlib.AbstractContextManager[None]:
    """Every token is computed, in the trainer's own micro-batches. The position fixes stay on."""
    return unpatched(but={name for name, _ in engine.active} - _TRAINER_OPTIMISATIONS)


@contextlib.contextmanager
def leaving_no_trace(model: Any) -> Iterator[None]:
    """Turn gradients and dropout off, and restore the random state and the report's counts afterwards."""
    with contextlib.ExitStack() as stack:
        devices = {weight.device.index for weight in model.parameters() if weight.is_cuda}
        stack.enter_context(torch.random.fork_rng(devices=devices))
        stack.enter_context(torch.no_grad())
        stack.enter_context(optimisations.not_recorded())
        # A weight that autocast has cached without its gradient would get none in the step that follows.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if hasattr(torch.compiler, "set_stance"):  # A compiled model would recompile for each sample's length.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if _UNSLOTH_SKIPS_HEAD in os.environ:
            stack.callback(os.environ.__setitem__, _UNSLOTH_SKIPS_HEAD, os.environ[_UNSLOTH_SKIPS_HEAD])
            os.environ[_UNSLOTH_SKIPS_HEAD] = "0"
        # A model's own mode decides about masks and caches, and a 4-bit layer in eval mode may repack its weights.
        keeps_mode = lambda module: backbones.is_model(module) or isinstance(module, nn.Linear)  # noqa: E731
        stack.enter_context(not_training(module for module in model.modules() if not keeps_mode(module)))
        stack.enter_context(_without_functional_dropout(model))
        stack.callback((ledger := Ledger()).undo)
        ledger.wrap(Tensor, "masked_scatter", lambda scatter: partial(_checked_scatter, scatter))
        for module in model.modules():
            if hasattr(module, "reshard"):
                stack.callback(_reshard, module, list(map(id, module.parameters())))
        yield


@contextlib.contextmanager
def not_training(modules: Iterable[Any]) -> Iterator[None]:
    """Sets the flag directly, since `eval()` may also merge adapters or bind other kernels."""
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextlib.contextmanager
def _without_functional_dropout(model: Any) -> Iterator[None]:
    """Some dropout follows the whole model's mode: Starcoder2 calls the function, and OPT drops whole layers."""
    with contextlib.ExitStack() as stack:
        stack.callback((ledger := Ledger()).undo)
        for module in filter(backbones.is_model, model.modules()):
            for owner in (module, module.config):
                if vars(owner).get("layerdrop"):
                    ledger.replace(owner, "layerdrop", 0.0)
        ledger.wrap(nn.functional, "dropout", lambda _: lambda input, *args, **kwargs: input)
        yield


def _checked_scatter(scatter: Callable[..., Tensor], tensor: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Some models put media features into their placeholders without checking that there are enough of them.

    On a GPU, `masked_scatter` then fails with a device-side assert, from which the user's process cannot recover.
    """
    if not is_traced(mask) and torch.broadcast_tensors(mask, tensor)[0].sum() > source.numel():
        raise RuntimeError("there are more placeholders than features to fill them")
    return scatter(tensor, mask, source)


@contextlib.contextmanager
def within_unsloths_tables(model: Any, positions: int) -> Iterator[None]:
    """Unsloth indexes its rotary table without a check. On a GPU, a read past the end is fatal to the process."""

    def checked(get_tables: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        cos, sin = get_tables(*args, **kwargs)
        if len(cos) < positions:
            raise IndexError("it was stopped before reading past the end of Unsloth's rotary table")
        return cos, sin

    with contextlib.ExitStack() as stack:
        stack.callback((ledger := Ledger()).undo)
        for rotary in (decoder.rotary_emb for decoder in fast_models.decoders(model)):
            ledger.replace(rotary, "get_cached", partial(checked, rotary.get_cached))
        yield


def _reshard(module: Any, weights_before: list[int]) -> None:
    """After a forward pass, FSDP2 keeps its root's weights gathered for a backward pass that will not come."""
    if list(map(id, module.parameters())) != weights_before:
        module.reshard()


@contextlib.contextmanager
def restoring_rotary_state(model: Any, clear_deltas: bool = False) -> Iterator[None]:
    """Unpatched models remember earlier calls: the longest under dynamic NTK, and the last image's `rope_deltas`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(frequencies.restoring_frequencies(model))
        for module in (module for module in model.modules() if "rope_deltas" in vars(module)):
            stack.callback(setattr, module, "rope_deltas", module.rope_deltas)
            if clear_deltas:
                module.rope_deltas = None
        yield


@contextlib.contextmanager
def separate_backward_pass(model: Any, weights: Iterable[Any]) -> Iterator[None]:
    """Enable gradients, for a call of `autograd.grad` that the rest of training does not notice."""
    with contextlib.ExitStack() as stack:
        stack.callback((ledger := Ledger()).undo)
        stack.enter_context(torch.enable_grad())
        # Reentrant checkpointing would add to each weight's `grad`.
        for module in (module for module in model.modules() if getattr(module, "gradient_checkpointing", False)):
            if backbones.is_layer(module):
                ledger.replace(module, "_gradient_checkpointing_func", partial(checkpoint, use_reentrant=False))
                ledger.replace(module, "training", True)
            else:
                ledger.replace(module, "gradient_checkpointing", False)
        # Activation offloading would count this pass. Its hooks are overridden only if it has some, since Liger's
        # losses use torch.func, which allows none.
        if getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: True)(True):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        # Autograd holds on to the dict of a weight's hooks, so that is emptied in place.
        for hooks in filter(None, (weight._backward_hooks for weight in weights)):
            stack.callback(hooks.update, hooks.copy())
            hooks.clear()
        yield
