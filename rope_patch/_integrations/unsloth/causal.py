"""Makes attention causal in early Unsloth releases, whose sdpa fallback (no xformers or flash-attn) is not."""

import inspect
from types import ModuleType
from typing import Any

import torch

from rope_patch._models import Family
from rope_patch._patching import Function, Ledger, NotNeeded, require
from rope_patch._reporting import notices


def install(family: Family, module: ModuleType, ledger: Ledger) -> None:
    forward = require(module, family.class_name("{}Attention_fast_forward"))
    if "scaled_dot_product_attention" not in inspect.unwrap(forward).__code__.co_names:
        raise NotNeeded("this release's attention is causal")
    if getattr(module, "HAS_FLASH_ATTENTION", False) or getattr(module, "HAS_XFORMERS", False):
        raise NotNeeded("attention runs in flash-attn or xformers")
    ledger.wrap(module, "scaled_dot_product_attention", _causal_without_a_mask)


def _causal_without_a_mask(attention: Function) -> Function:
    def causal(
        query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: Any = None, **options: Any
    ) -> torch.Tensor:
        if attn_mask is None and query.shape[-2] == key.shape[-2] > 1 and not options.get("is_causal"):
            options["is_causal"] = True
            notices.say_once(
                "unsloth_causal_attention",
                "without xformers or flash-attn, this Unsloth release lets each token see the later ones. "
                "rope_patch made its attention causal.",
            )
        return attention(query, key, value, attn_mask=attn_mask, **options)

    return causal
