"""Calls PyTorch's variable-length attention kernel, and states the hardware and shapes that it supports."""

import contextlib
import importlib
import importlib.util
import inspect
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rope_patch._batch.record import Segments
from rope_patch._reporting import versions
from rope_patch.ops._gather import Repeat, pad, unpad

_MODULE = "torch.nn.attention.varlen"
# The kernel gives each segment one index along a 16-bit axis of its launch grid.
_MOST_SEGMENTS = 65535
# Its backward pass has a buffer with this many spare rows for each segment, and indexes it in 32 bits.
_SPARE_ROWS, _MOST_ELEMENTS = 128, 2**31 - 1
# The window for bidirectional attention. Flash attention treats a window wider than the keys as unlimited. With no
# window at all, torch 2.14 picks cuDNN on Hopper, which builds a new execution plan for every token count.
BOTH_WAYS = (2**30, 2**30)

# A boundary between two kernel calls: the index of a segment, and the indices of its first query and first key.
Split = tuple[int, int, int]


class VarlenMetadata:
    """The query and key segments of one attention call. Query segment i attends to key segment i."""

    def __init__(self, queries: Segments, keys: Segments | None = None, splits: list[Split] | None = None) -> None:
        self.queries = queries
        self.keys = queries if keys is None else keys
        # Where to split a batch that is too large for one kernel call, or None.
        self.splits = splits
        # If several segments share keys, this gathers them instead of `keys.indices`.
        self.repeat: Repeat | None = None

    @classmethod
    def of(
        cls, queries: Segments, keys: Segments, heads: int, head_dim: int, device: torch.device
    ) -> "VarlenMetadata | None":
        """Move host segments to the device and plan the kernel calls. Return None if a single segment is too long."""
        splits = None
        if not one_call_takes(int(queries.cu_seqlens[-1]), len(queries.cu_seqlens) - 1, heads, head_dim):
            if not one_call_takes(queries.max_seqlen, 1, heads, head_dim):
                return None
            edges = list(
                zip(range(len(keys.cu_seqlens)), queries.cu_seqlens.tolist(), keys.cu_seqlens.tolist(), strict=True)
            )
            splits = [edges[0]]
            for start, end in pairwise(edges):
                if not one_call_takes(end[1] - splits[-1][1], end[0] - splits[-1][0], heads, head_dim):
                    splits.append(start)
            splits.append(edges[-1])
        return cls(queries.to(device), None if keys is queries else keys.to(device), splits)


_kernel = SimpleNamespace(module=None, takes_enable_gqa=False, may_choose_cudnn=False)


def find_kernel() -> bool:
    """Whether this torch has a kernel that `attend` can use."""
    _kernel.module = importlib.import_module(_MODULE) if importlib.util.find_spec(_MODULE) else None
    parameters = inspect.signature(_kernel.module.varlen_attn).parameters if _kernel.module else ()
    # Releases without this argument always accept grouped heads.
    _kernel.takes_enable_gqa = "enable_gqa" in parameters
    # After 2.14, PyTorch sends causal calls to cuDNN too, unless `sdpa_kernel` says otherwise.
    _kernel.may_choose_cudnn = versions.imported_too_new("torch") is not None
    return "window_size" in parameters and "scale" in parameters


def attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, metadata: VarlenMetadata, window: tuple[int, int],
    row_ends: VarlenMetadata | None = None,
) -> Tensor:  # fmt: skip
    """Takes ``[batch, heads, seq, dim]`` and returns ``[batch, seq, heads, dim]``, like transformers' functions.

    Args:
        window: How many earlier and later tokens each query attends to, where -1 means all of them.
        row_ends: The right-padding tokens. Under sdpa they attend to their row, and a loss may count them.
    """
    batch, heads, length, head = query.shape
    dtype, width = compute_dtype(query.device, query.dtype), value.shape[-1]
    query, key, value = (states.to(dtype).transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    key, value = (
        metadata.repeat(key, value)
        if metadata.repeat
        else (unpad(states, metadata.keys.indices) for states in (key, value))
    )
    if width < head:
        # Latent attention has narrower values than keys. Zero channels in give zero channels out.
        value = torch.nn.functional.pad(value, (0, head - width))
    options = {"scale": scale, **({"enable_gqa": heads != key.shape[1]} if _kernel.takes_enable_gqa else {})}

    def run(part: VarlenMetadata, window: tuple[int, int], into: Tensor | None) -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if _kernel.may_choose_cudnn else contextlib.nullcontext():
            output = _call(unpad(query, part.queries.indices), key, value, part, window_size=window, **options)
        return pad(output[..., :width] if width < head else output, part.queries.indices, batch * length, into)

    at_padding = None if row_ends is None else run(row_ends, BOTH_WAYS, None)
    return run(metadata, window, at_padding).unflatten(0, (batch, length))


def _call(query: Tensor, key: Tensor, value: Tensor, metadata: VarlenMetadata, **options: Any) -> Tensor:
    cu_q, cu_k = (side.cu_seqlens.to(query.device) for side in (metadata.queries, metadata.keys))
    # With a maximum length of 1, the kernel switches to a layout meant for decoding.
    longest = [max(side.max_seqlen, 2) for side in (metadata.queries, metadata.keys)]
    if metadata.splits is None:
        return _kernel.module.varlen_attn(query, key, value, cu_q, cu_k, *longest, **options)
    outputs = []
    for (first, q_start, k_start), (last, q_end, k_end) in pairwise(metadata.splits):
        states = query[q_start:q_end], key[k_start:k_end], value[k_start:k_end]
        cu_seqlens = cu_q[first : last + 1] - q_start, cu_k[first : last + 1] - k_start
        outputs.append(_kernel.module.varlen_attn(*states, *cu_seqlens, *longest, **options))
    return torch.cat(outputs)


def one_call_takes(tokens: int, segments: int, heads: int, head_dim: int) -> bool:
    """Whether a batch of this size fits the kernel's launch grid and its 32-bit indices."""
    rounded_dim = head_dim + -head_dim % (32 if head_dim <= 128 else 64)
    return segments <= _MOST_SEGMENTS and (tokens + _SPARE_ROWS * segments) * heads * rounded_dim <= _MOST_ELEMENTS


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sdpa would run."""
    autocast = device.type != "meta" and torch.is_autocast_enabled(device.type) and dtype != torch.float64
    return torch.get_autocast_dtype(device.type) if autocast else dtype


def hardware_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why the kernel cannot run here, as words that complete "sdpa is kept ...", or None if it can."""
    if device.type != "cuda" or torch.version.hip is not None:
        return "off NVIDIA GPUs"
    if torch.cuda.get_device_capability(device)[0] < 8:
        return "on cards before Ampere"
    if not torch.compiler.is_compiling() and not (
        torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()
    ):
        return "while PyTorch's flash back end is off"
    dtype = compute_dtype(device, dtype)
    return None if dtype in (torch.float16, torch.bfloat16) else f"in {dtype}"


def head_obstacle(head_dim: int, value_dim: int) -> str | None:
    # Consumer cards have no backward kernel between 192 and 224.
    fits = head_dim % 8 == 0 and head_dim <= 256 and not 192 < head_dim <= 224 and value_dim <= head_dim
    return None if fits else f"for heads of {head_dim} channels"


def pays_for_padding(rows: int, length: int, right_padded: bool) -> bool:
    """Whether varlen attention is faster than a dense mask. In small batches, the gather and scatter cost too much."""
    # Right padding takes a second call.
    return length >= (4096 if right_padded else 2048) and rows * length >= 16384
