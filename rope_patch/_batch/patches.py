"""The coordinates of a vision tower's patches, which are ordered in blocks of ``merge`` by ``merge``, one per token."""

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.host import Array


def coordinates(grids: Array, merge: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each patch's row and column, and its frame's height and width. The launch count is the same for any batch."""
    counts = grids.prod(1)
    items = np.stack([counts, counts.cumsum() - counts, grids[:, 1], grids[:, 2]], 1)
    table, total = torch.from_numpy(items).long().to(device, non_blocking=True), int(counts.sum())
    # With `output_size`, this needs no host sync.
    per_patch = table[:, 1:].repeat_interleave(table[:, 0], 0, output_size=total)
    index = (torch.arange(total, device=device) - per_patch[:, 0]) % (per_patch[:, 1] * per_patch[:, 2])
    band, within = index // (per_patch[:, 2] * merge), index % (per_patch[:, 2] * merge)
    rows, columns = band * merge + within // merge % merge, within // merge**2 * merge + within % merge
    return torch.stack([rows, columns], 1), per_patch[:, 1:]


def windows(grids: Array, merge: int, side: int) -> tuple[Array, Array]:
    """The permutation that sorts tokens by attention window, ``side`` tokens square, and each window's token count."""
    window_ids, before = [], 0
    for frames, height, width in (grids // (1, merge, merge)).tolist():
        down, across = np.arange(height) // side, np.arange(width) // side
        bands = np.arange(frames)[:, None] * (down[-1] + 1) + down
        window_ids.append((before + bands[..., None] * (across[-1] + 1) + across).ravel())
        before = window_ids[-1][-1] + 1
    window = np.concatenate(window_ids)
    return window.argsort(kind="stable"), np.bincount(window)
