"""Equivalents of a few layers that take fewer kernels. A replayed decode step spends most of its time on small ones."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rope_patch._generation import cuda_graph
from rope_patch._patching import Function, origin

_LORA = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit"}
# Each of these computes `weight * normalised` in eight kernels.
_FAMILIES_OF_PLAIN_NORMS = "Llama Mistral Qwen2 Qwen3 Qwen3Moe Qwen2VL Qwen2_5_VL Qwen3VLText Qwen3VLMoeText"
_PLAIN_NORMS = {f"{family}RMSNorm" for family in _FAMILIES_OF_PLAIN_NORMS.split()}
_OWN_ATTENTION_TERMS = ("softcap", "s_aux", "position_bias")


def attend(
    original: Function, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> Any:
    """Attention for one query a row. The heads of a group become query positions, so no key is repeated."""
    if module.config._attn_implementation == "eager":
        return original(module, query, key, value, attention_mask, **options)
    if terms := [name for name in _OWN_ATTENTION_TERMS if options.get(name) is not None]:
        raise NotImplementedError(f'{terms[0]} in attention needs attn_implementation="eager" here')
    rows, heads, _, head_dim = query.shape
    output = functional.scaled_dot_product_attention(
        query.reshape(rows, key.shape[1], -1, head_dim), key, value, attention_mask.to(query.dtype),
        options.get("dropout", 0.0), scale=options.get("scaling"),
    )  # fmt: skip
    return output.reshape(rows, 1, heads, -1), None


@contextlib.contextmanager
def substituted(modules: list[Any]) -> Iterator[None]:
    """Swap in the forwards below, for this thread, while a graph is warmed up or captured."""
    thread, swapped = threading.get_ident(), []
    # These are already part of the rotary kernel.
    fused = {module._modules.get(name) for module in modules for name in ("q_norm", "k_norm")}

    def forward(substitute: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread and len(args) == 1 and not kwargs
        return (substitute if is_ours else type(module).forward)(module, *args, **kwargs)

    try:
        for module in modules:
            if module not in fused and "forward" not in vars(module) and (substitute := _substitute_for(module)):
                vars(module)["forward"] = partial(forward, substitute, module)
                swapped.append(module)
        yield
    finally:
        for module in swapped:
            del vars(module)["forward"]


def _substitute_for(module: Any) -> Function | None:
    # Unsloth puts forwards of its own on these classes, and calls them from compiled code.
    kind = type(module)
    if kind.__name__ in _PLAIN_NORMS and origin(kind.forward).startswith("transformers."):
        return _rms_norm
    is_lora = f"{kind.__module__}.{kind.__name__}" in _LORA and origin(kind.forward).startswith("peft.")
    if is_lora and not (module.disable_adapters or module.merged):
        adapters = module.active_adapters
        if len(adapters) == 1 and adapters[0] in module.lora_A and not getattr(module, "lora_variant", True):
            return _lora
    return None


def _rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    if hidden.dtype != norm.weight.dtype:
        return type(norm).forward(norm, hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        return functional.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _lora(layer: Any, hidden: Tensor) -> Tensor:
    """The adapter runs on a second stream, beside the base layer. Nothing is merged."""
    (name,) = layer.active_adapters
    down, up = layer.lora_A[name], layer.lora_B[name]
    with cuda_graph.beside(hidden.device):
        cast = hidden if torch.is_autocast_enabled(hidden.device.type) else hidden.to(down.weight.dtype)
        update = up(down(layer.lora_dropout[name](cast)))
    output = layer.base_layer(hidden)
    cuda_graph.join(hidden.device)
    return output.add_(update, alpha=layer.scaling[name])
