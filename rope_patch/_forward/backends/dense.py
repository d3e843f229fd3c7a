"""sdpa, eager and flex attention, with a mask that hides each packed sample from the others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rope_patch._batch.arguments import Arguments
from rope_patch._batch.record import Batch
from rope_patch._forward.backends import AttentionBackend, Usage
from rope_patch._forward.layout import TokenLayout
from rope_patch._models import code_origin, releases
from rope_patch._patching import Function


class DenseBackend(AttentionBackend):
    def __init__(self, batch: Batch, arguments: Arguments, layout: TokenLayout | None, usage: Usage) -> None:
        super().__init__(batch, arguments, layout, usage)
        self._built_masks: list[Any] = []

    def may_split_a_sample(self) -> bool:
        """Without a mask, transformers takes any step other than +1 in the position ids for a sample boundary."""
        batch = self.batch
        has_mrope_ids = batch.positions is None and self.has_position_ids
        return self.attention_mask is None and (batch.jumps is not None or has_mrope_ids or bool(batch.media))

    def create_mask(self, build: Function, options: dict[str, Any], sliding: bool) -> Any:
        infers_boundaries, position_ids = self._compare_with_unpatched(options), options.get("position_ids")
        options = self._padding_only(options)
        if self.masks_are_unpatched and self.layout is None:
            options["position_ids"] = position_ids
        elif self.batch.packed or (infers_boundaries and self.batch.unclear is not None):
            options["and_mask_function"] = self._same_sample(infers_boundaries, options.get("and_mask_function"))
        self._built_masks.append(mask := build(**options))
        return mask

    def attend(self, function: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.usage.is_required or torch.compiler.is_compiling():
            return function(module, *args, **kwargs)
        if self.mask_is_plain and not self._hides_enough(args[3] if args[3:] else kwargs.get("attention_mask")):
            self.usage.record("mask dropped")
        elif module.config._attn_implementation == "sdpa" and not code_origin.is_from_transformers(function):
            with _RecordMaskedSdpa(self.usage):
                return function(module, *args, **kwargs)
        else:
            self.usage.record("attention")
        return function(module, *args, **kwargs)

    def _compare_with_unpatched(self, options: dict[str, Any]) -> bool:
        """Note what transformers would get wrong, and return whether it would infer boundaries from the positions."""
        batch, has_positions = self.batch, self.has_position_ids and options.get("position_ids") is not None
        infers_boundaries = has_positions and self.attention_mask is None and releases.cache_of(options) is None
        if not batch.is_on_host:
            return infers_boundaries
        if infers_boundaries:
            starts = batch.first_tokens()
            jumps = torch.zeros_like(starts) if batch.jumps is None else batch.jumps
            starts = starts if batch.unclear is None else starts | (jumps & batch.unclear)
            # Without the caller's position ids, transformers would take an image's M-RoPE ids for boundaries.
            splits_images = batch.positions is None and any((placed.blocks.sizes > 1).any() for placed in batch.media)
            if splits_images or (jumps & ~starts).any():
                self.usage.repairing(
                    "false boundary",
                    "transformers would have cut a sample in two where its position ids have a gap or an image. Only "
                    "a restart begins a new sample, so it is kept whole.",
                )
                return infers_boundaries
            self.masks_are_unpatched = torch.equal(jumps[:, 1:], starts[:, 1:])
        if batch.packed and not self.masks_are_unpatched:
            self.usage.repairing_packed_samples()
        return infers_boundaries

    def _same_sample(self, infers_boundaries: bool, other_rule: Function | None) -> Callable[..., Tensor]:
        """A mask function that lets a query see only the keys of its own sample."""
        batch = self.batch
        (starts, sample), past, last = batch.sample_indices(), batch.past, batch.length - 1
        # Cached tokens belong to a row's first sample. A sample that starts above 0 sees them too, as in prefix tuning.
        sees_cache = sample == 0
        if (positions := batch.on_device(batch.positions)) is not None:
            first_positions = torch.zeros_like(positions).scatter_add(1, sample, positions * starts)
            sees_cache = sees_cache | (first_positions.gather(1, sample) > 0)
        if infers_boundaries and batch.unclear is not None and batch.jumps is not None:
            sample = sample + batch.on_device(batch.jumps & batch.unclear).cumsum(1)

        def allowed(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            # Keys outside this batch are in the cache, or are a static cache's empty slots, which causality hides.
            query_column, key_column = (query - past).clamp(0, last), (key - past).clamp(0, last)
            same = sample[row, query_column] == sample[row, key_column]
            same = torch.where(key < past, sees_cache[row, query_column], same)
            return same if other_rule is None else same & other_rule(row, head, query, key)

        return allowed

    def _hides_enough(self, mask: Any) -> bool:
        """Whether the mask that reaches a layer hides all that ours does. Only one that a hook edited costs a sync."""
        if (is_ours := any(mask is built for built in self._built_masks)) or mask is None:
            return is_ours

        def hidden(tensor: Tensor) -> Tensor:
            return tensor < -1e3 if tensor.is_floating_point() else tensor == 0

        # A mask on another device is a copy that `device_map` has made.
        return any(
            built.device != mask.device or bool((hidden(mask) | ~hidden(built)).all())
            for built in self._built_masks
            if isinstance(built, Tensor) and built.shape[-2:] == mask.shape[-2:]
        )


class _RecordMaskedSdpa(TorchFunctionMode):
    """Watches another library's attention function, which may drop the mask before it calls PyTorch's."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch._C._nn.scaled_dot_product_attention:
            mask = args[3] if args[3:] else kwargs.get("attn_mask")
            self._usage.record("mask dropped" if mask is None else "attention")
        return function(*args, **kwargs)
