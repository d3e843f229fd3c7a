"""Computes the log-probs of chosen tokens without ever holding all the logits."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rope_patch._batch.arguments import Arguments

_LOGITS_AT_ONCE = 2**24


def reward_head(model: Any) -> Any:
    head = getattr(model, "score", None)
    return head if isinstance(head, nn.Module) else None


def has_head(model: Any) -> bool:
    return model.get_output_embeddings() is not None or reward_head(model) is not None or model.can_generate()


def score(outer: Any, model: Any, arguments: Arguments, targets: Tensor) -> Tensor:
    """The log-prob of each target, in order and on the host. For a reward model, its output at those positions.

    Args:
        outer: The module to call: `model`, or a wrapper around it.
        targets: ``[rows, length]``. The token that each position predicts, or -1 where none is scored.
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
        # This runs in a hook, since a sharded head has its weights only during its own call.
        found.append(_log_probs(model.config, head.forward, take_rows(states.pop()), targets, logits.shape[-1]))

    with contextlib.ExitStack() as hooks:
        if (head := reward_head(model)) is not None:
            hooks.enter_context(head.register_forward_hook(lambda *call: found.append(take_rows(call[2])[:, 0])))
        elif (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_pre_hook(keep_one_token))
            hooks.enter_context(head.register_forward_hook(project, prepend=True))
        output = outer(**with_copied_embeddings(arguments))
    if not found:
        found.append(_log_probs(None, nn.Identity(), take_rows(output.logits), targets, output.logits.shape[-1]))
    if not (scores := found[0].float().cpu()).isfinite().all():
        raise FloatingPointError("the scores are not finite")
    return scores


def with_copied_embeddings(arguments: Arguments) -> dict[str, Any]:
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
