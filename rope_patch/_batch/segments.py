"""Samples laid end to end, as variable-length attention kernels take them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Segments:
    cu_seqlens: Tensor
    # No segment is longer than this.
    max_seqlen: int
    # Where each of their tokens lies in the flattened batch; None if they are the whole of it, in order.
    indices: Tensor | None = None

    @classmethod
    def of(cls, starts: Tensor, attention_mask: Tensor | None, max_seqlen: int | None = None) -> "Segments":
        starts, indices = starts.flatten(), None
        if attention_mask is not None:
            indices = attention_mask.flatten().nonzero()[:, 0]
            starts = starts[indices]
        cu_seqlens = functional.pad(starts, (0, 1), value=True).nonzero()[:, 0].int()
        return cls(cu_seqlens, max_seqlen or int(cu_seqlens.diff().max()), indices)

    @classmethod
    def of_row_ends(cls, attention_mask: Tensor) -> "Segments":
        """Each row's last token and the padding after it: the queries that see all of an unpacked row."""
        last = attention_mask & (attention_mask.flip(1).cumsum(1).flip(1) == 1)
        return cls.of(last, last.cumsum(1) > 0)

    def to(self, device: torch.device) -> "Segments":
        indices = None if self.indices is None else self.indices.to(device, non_blocking=True)
        return Segments(self.cu_seqlens.to(device, non_blocking=True), self.max_seqlen, indices)
