"""Log-probs of chosen tokens, from a forward that leaves no trace and never holds all the logits."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rope_patch._batch.arguments import Arguments
from rope_patch._models import backbones
from rope_patch._patching import Ledger
from rope_patch._reporting import optimisations

_LOGITS_AT_ONCE = 2**24
# Set while Unsloth's GRPO trainer calls the model, which then skips its head.
_UNSLOTH_SKIPS_HEAD = "UNSLOTH_RETURN_HIDDEN_STATES"
_PRODUCTS = (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd)
_TF32_STEP = 2**-10


def reward_head(model: Any) -> Any:
    head = getattr(model, "score", None)
    return head if isinstance(head, nn.Module) else None


def has_head(model: Any) -> bool:
    return model.get_output_embeddings() is not None or reward_head(model) is not None or model.can_generate()


def chooses_experts(model: Any) -> bool:
    return any(
        re.search("expert|moe", type(each).__name__ + path.rpartition(".")[2], re.I)
        for path, each in model.named_modules()
    )


def score(called: Any, model: Any, arguments: Arguments, targets: Tensor) -> Tensor:
    """The log-prob of each target that is not negative, in order, on the host. For a reward model, its score there.

    Args:
        called: `model`, or what wraps it.
        targets: ``[rows, length]``.
    """
    found, states = [], []

    def take_rows(tensor: Tensor) -> Tensor:
        if tensor.shape[1] < targets.shape[1]:
            raise IndexError(f"the model cut {targets.shape[1]:,} tokens to {tensor.shape[1]:,}")
        # Prompt tuning puts tokens of its own in front.
        return tensor[:, -targets.shape[1] :][targets.to(tensor.device) >= 0]

    def keep_one_token(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        states.append(inputs[0])
        return inputs[0][:, -1:], *inputs[1:]

    def project(head: Any, _: Any, logits: Tensor) -> None:
        # In a hook, since a sharded head has its weights only now.
        found.append(_log_probs(model.config, head.forward, take_rows(states.pop()), targets, logits.shape[-1]))

    with contextlib.ExitStack() as hooks:
        if (head := reward_head(model)) is not None:
            hooks.enter_context(head.register_forward_hook(lambda *call: found.append(take_rows(call[2])[:, 0])))
        elif (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_pre_hook(keep_one_token))
            hooks.enter_context(head.register_forward_hook(project, prepend=True))
        output = called(**with_own_embeddings(arguments))
    if not found:
        found.append(_log_probs(None, nn.Identity(), take_rows(output.logits), targets, output.logits.shape[-1]))
    if not (scores := found[0].float().cpu()).isfinite().all():
        raise FloatingPointError("the scores are not finite")
    return scores


def with_own_embeddings(arguments: Arguments) -> dict[str, Any]:
    """Unsloth edits the embeddings in place."""
    return {key: value.clone() if key == "inputs_embeds" else value for key, value in arguments.items()}


def _log_probs(config: Any, head: Callable[[Tensor], Tensor], states: Tensor, targets: Tensor, width: int) -> Tensor:
    text = config and config.get_text_config()
    scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)
    cap, size, parts = getattr(text, "final_logit_softcapping", None), max(_LOGITS_AT_ONCE // width, 1), []
    for own, wanted in zip(states.split(size), targets[targets >= 0].split(size), strict=True):
        logits = head(own[None])[0].float() * scale
        logits = (logits / cap).tanh() * cap if cap else logits
        parts.append(logits.log_softmax(-1).gather(1, wanted.to(logits.device)[:, None])[:, 0])
    return torch.cat(parts)


@contextlib.contextmanager
def leaving_no_trace(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        devices = {weight.device.index for weight in model.parameters() if weight.is_cuda}
        stack.enter_context(torch.random.fork_rng(devices=devices))
        stack.enter_context(torch.no_grad())
        stack.enter_context(optimisations.not_recorded())
        # A weight that autocast has cached without its gradient would get none in the step that follows.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if hasattr(torch.compiler, "set_stance"):  # or each length would be compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if _UNSLOTH_SKIPS_HEAD in os.environ:
            stack.callback(os.environ.__setitem__, _UNSLOTH_SKIPS_HEAD, os.environ[_UNSLOTH_SKIPS_HEAD])
            os.environ[_UNSLOTH_SKIPS_HEAD] = "0"
        # Dropout goes off. A model's own mode decides about masks and caches, and a 4-bit layer's may repack it.
        stack.enter_context(
            not_training(
                [each for each in model.modules() if not (backbones.is_model(each) or isinstance(each, nn.Linear))]
            )
        )
        stack.enter_context(_without_functional_dropout(model))
        for module in model.modules():
            if hasattr(module, "reshard"):
                stack.callback(_reshard, module, list(map(id, module.parameters())))
        yield


@contextlib.contextmanager
def _without_functional_dropout(model: Any) -> Iterator[None]:
    """Some models go by their own mode: Starcoder2 calls the function, and OPT drops whole layers."""
    ledger = Ledger()
    for module in filter(backbones.is_model, model.modules()):
        for owner in (module, module.config):
            if vars(owner).get("layerdrop"):
                ledger.replace(owner, "layerdrop", 0.0)
    ledger.wrap(nn.functional, "dropout", lambda _: lambda input, *args, **kwargs: input)
    try:
        yield
    finally:
        ledger.undo()


@contextlib.contextmanager
def deltas_kept(model: Any, hidden: bool = False) -> Iterator[None]:
    """Stock keeps the `rope_deltas` of its latest call with an image, and may number the next call by them."""
    with contextlib.ExitStack() as stack:
        for module in (each for each in model.modules() if "rope_deltas" in vars(each)):
            stack.callback(setattr, module, "rope_deltas", module.rope_deltas)
            if hidden:
                module.rope_deltas = None
        yield


def _reshard(module: Any, weights_before: list[int]) -> None:
    """FSDP2 leaves its root gathered for a backward pass."""
    if list(map(id, module.parameters())) != weights_before:
        module.reshard()


@contextlib.contextmanager
def not_training(modules: list[Any]) -> Iterator[None]:
    """Not by `eval`, which may merge adapters or bind other kernels."""
    training = [each for each in modules if each.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextlib.contextmanager
def rounded_otherwise(model: Any, draw: int, sign: int, least_step: float, steps: set[torch.dtype]) -> Iterator[None]:
    """Move the output of each product by up to half a step of its dtype, at random; with `sign` -1, the other way.

    Args:
        draw: Each number has its own moves.
        steps: Gains the dtypes that were met.
    """

    def move(seed: int, module: Any, _: Any, output: Any) -> Any:
        # A lone embedding is a placeholder's, by which the model finds its slots among inputs_embeds.
        if type(output) is not Tensor or not output.is_floating_point() or output.ndim == 1:
            return None
        steps.add(output.dtype)
        step = max(torch.finfo(output.dtype).eps, least_step)
        if output.is_cuda and isinstance(module, _PRODUCTS[2]):  # cuDNN's default
            step = max(step, _TF32_STEP)
        generator = torch.Generator(output.device).manual_seed(seed)
        factors = torch.rand(output.shape, generator=generator, device=output.device).sub_(0.5).mul_(sign * step)
        return factors.add_(1).mul_(output).to(output.dtype)

    with contextlib.ExitStack() as hooks:
        modules = list(model.modules())
        for seed, module in enumerate(modules, draw * len(modules)):
            if isinstance(module, _PRODUCTS):
                hooks.enter_context(module.register_forward_hook(partial(move, seed)))
        yield
