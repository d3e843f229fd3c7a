"""Prevents out-of-bounds accesses in megatron-core's fused MLA RoPE kernels, without replacing the kernels."""

import inspect
import itertools
import math
from collections.abc import Collection, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from rope_patch._errors import RopePatchError
from rope_patch._models import Family
from rope_patch._patching import Function, Ledger, Patch, parameter_names, require
from rope_patch._reporting import notices

_MODULE = "megatron.core.fusions.fused_mla_yarn_rope_apply"
_KERNELS = ("rotary_fwd_q_kernel", "rotary_bwd_q_kernel", "rotary_fwd_kv_kernel", "rotary_bwd_kv_kernel")

# Every layer gets the same cu_seqlens, so its values are synced to the host once and cached here.
_boundaries = WeakTensorKeyDictionary()


def patches(families: Collection[Family]) -> Iterator[Patch]:
    latent = frozenset(family.name for family in families if family.latent_attention)
    yield Patch("megatron_mla_table", _MODULE, _install_table_check, serves=latent)
    yield Patch("megatron_mla_heads", _MODULE, _install_head_blocks, serves=latent)


def _install_table_check(module: ModuleType, ledger: Ledger) -> None:
    # The public functions look these classes up on each call, so it does not matter how they were imported.
    for name, tokens in (("ApplyMLARotaryEmbQ", "q"), ("ApplyMLARotaryEmbKV", "kv")):
        function = require(module, name)
        parameter_names(function.forward, tokens, "cos", "sin", "emb_dim", f"cu_seqlens_{tokens}", "cp_size")
        ledger.wrap(function, "forward", partial(_checked, tokens=tokens))


def _checked(original: Function, tokens: str) -> Function:
    signature = inspect.signature(original)

    def forward(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        x, cu_seqlens = given[tokens], given[f"cu_seqlens_{tokens}"]
        for table in (given["cos"], given["sin"]):
            if table.shape[-1] != given["emb_dim"]:
                raise RopePatchError(
                    f"cos and sin are {table.shape[-1]} wide, but {given['emb_dim']} channels rotate. The likely cause "
                    "is a rotary_percent other than 1, which resizes the table and not the head. Set "
                    "rotary_percent=1.0, and choose how many channels rotate with qk_pos_emb_head_dim."
                )
            needed = len(x) if cu_seqlens is None else _longest_sequence(cu_seqlens, len(x), given["cp_size"])
            if (rows := math.prod(table.shape[:-1])) < needed:
                raise RopePatchError(
                    f"cos and sin have {rows} positions, but a sequence has {needed} tokens. A table cached for "
                    f"another length or rotary_percent is the likely cause. Build it for at least {needed} positions."
                )
        return original(*args, **kwargs)

    return forward


def _longest_sequence(cu_seqlens: torch.Tensor, tokens: int, cp_size: int) -> int:
    version = None if cu_seqlens.is_inference() else cu_seqlens._version
    seen_at, ends = _boundaries.get(cu_seqlens, (None, None))
    if ends is None or seen_at != version:
        if cu_seqlens.is_cuda and torch.cuda.is_current_stream_capturing():
            return 0  # Values cannot be read during capture; the warm-up passes before it were checked.
        ends = cu_seqlens.tolist()
        _boundaries[cu_seqlens] = (version, ends)
    # The kernel gives a token outside every sequence the position -1.
    if ends[0] != 0 or ends[-1] // cp_size < tokens:
        raise RopePatchError(
            f"cu_seqlens covers tokens {ends[0] // cp_size} to {ends[-1] // cp_size}, but there are {tokens}. "
            "Pass boundaries that include the padding, as cu_seqlens_q_padded and cu_seqlens_kv_padded do."
        )
    return max((end - start for start, end in itertools.pairwise(ends)), default=0)


def _install_head_blocks(module: ModuleType, ledger: Ledger) -> None:
    for name in _KERNELS:
        # Wrap the kernel inside the autotuner, so that the autotuner's trial runs are covered too.
        kernel = require(require(module, name), "fn")
        heads_at = 1 + parameter_names(require(kernel, "fn"), "head_num", "BLOCK_H").index("head_num")
        ledger.wrap(kernel, "run", partial(_with_whole_blocks, heads_at=heads_at))


def _with_whole_blocks(original: Function, heads_at: int) -> Function:
    """Choose a block size that divides the number of heads, because the kernels mask only their first block."""

    def run(*args: Any, **kwargs: Any) -> Any:
        heads, block = args[heads_at], kwargs["BLOCK_H"]
        if block < heads and heads % block:
            kwargs["BLOCK_H"] = math.gcd(heads, block)
            notices.say_once(
                "megatron_mla_heads",
                f"Megatron's MLA RoPE would write past its tensors with {heads} heads in blocks of {block}. "
                "It now runs with blocks that divide the heads.",
            )
        return original(*args, **kwargs)

    return run
