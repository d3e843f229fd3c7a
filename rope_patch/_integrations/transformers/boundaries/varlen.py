"""PyTorch's variable-length attention: whether it can be used, and the call."""

import importlib
import importlib.util
import inspect
from typing import Any

import torch
from torch import Tensor

from rope_patch._patching import NotNeeded
from rope_patch._positions.boundaries import Segments

_MODULE = "torch.nn.attention.varlen"
# The kernel gives each segment one index along a 16-bit axis of its launch grid.
_MOST_SEGMENTS = 65535
BOTH_WAYS = (-1, -1)


class Varlen:
    def __init__(self) -> None:
        self._module: Any = importlib.import_module(_MODULE) if importlib.util.find_spec(_MODULE) else None
        parameters = inspect.signature(self._module.varlen_attn).parameters if self._module else ()
        if "window_size" not in parameters or "scale" not in parameters:
            raise NotNeeded(f"torch {torch.__version__} has no usable varlen attention, so sdpa is kept")
        # Releases without this argument always accept grouped heads.
        self._asks_for_grouping = "enable_gqa" in parameters

    def attend(self, layout: "Layout", query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Takes ``[batch, heads, seq, dim]`` and returns ``[batch, seq, heads, dim]``, like transformers' functions."""
        batch, heads, length, head = query.shape
        dtype, width, samples = compute_dtype(query.device, query.dtype), value.shape[-1], layout.samples
        query, key, value = (states.to(dtype).transpose(1, 2) for states in (query, key, value))
        key, value = samples.select(key), samples.select(value)
        if width < head:
            # Latent attention has narrower values than keys. Zero channels in give zero channels out.
            value = torch.nn.functional.pad(value, (0, head - width))
        options = {"enable_gqa": heads != key.shape[1]} if self._asks_for_grouping else {}

        def call(queries: Segments, window: tuple[int, int]) -> Tensor:
            offsets = [each.offsets.to(query.device) for each in (queries, samples)]
            # Told that every segment is one token, the kernel switches to a layout meant for decoding.
            longest = [max(each.longest, 2) for each in (queries, samples)]
            output: Tensor = self._module.varlen_attn(
                queries.select(query), key, value, *offsets, *longest, scale=scale, window_size=window, **options
            )
            return output[..., :width] if width < head else output

        ends = None if layout.ends is None else layout.ends.place(call(layout.ends, BOTH_WAYS), batch * length)
        return samples.place(call(samples, layout.window), batch * length, ends).unflatten(0, (batch, length))


class Layout:
    """What an sdpa layer gets in place of a dense mask, once it is known to take the varlen kernel."""

    def __init__(
        self, kernel: Varlen, samples: Segments, window: tuple[int, int], ends: Segments | None = None
    ) -> None:
        self.kernel = kernel
        self.samples = samples
        # How many tokens back and ahead each one sees; -1 is all of them.
        self.window = window
        # Under sdpa, right padding attends to its row, and a loss may count it. These get a call of their own.
        self.ends = ends


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sdpa would run."""
    autocast = device.type != "meta" and torch.is_autocast_enabled(device.type) and dtype != torch.float64
    return torch.get_autocast_dtype(device.type) if autocast else dtype


def hardware_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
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


def pays_for_padding(rows: int, length: int) -> bool:
    """In a smaller batch, gathering the real tokens and putting them back takes longer than the dense mask does."""
    return length >= 2048 and rows * length >= 16384


def layer_obstacle(attention: Any, segment_count: int) -> str | None:
    head = getattr(attention, "qk_head_dim", None) or attention.head_dim
    # Consumer cards have no backward kernel between 192 and 224.
    if head % 8 or head > 256 or 192 < head <= 224 or getattr(attention, "v_head_dim", head) > head:
        return f"for heads of {head} channels"
    if attention.training and attention.attention_dropout:
        return "with attention dropout"
    return f"for more than {_MOST_SEGMENTS} segments" if segment_count > _MOST_SEGMENTS else None
