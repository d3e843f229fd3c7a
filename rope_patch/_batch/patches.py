"""Where a tower's patches lie in their frames. It takes them in blocks of ``merge`` by ``merge``, a token each."""

import numpy as np
import torch
from torch import Tensor

from rope_patch._batch.host import Array


def coordinates(grids: Array, merge: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each patch's row and column, and its frame's height and width. Launches as much for one image as for many."""
    counts = grids.prod(1)
    items = np.stack([counts, counts.cumsum() - counts, grids[:, 1], grids[:, 2]], 1)
    table, total = torch.from_numpy(items).long().to(device, non_blocking=True), int(counts.sum())
    # Told the size, this does not wait for the device.
    own = table[:, 1:].repeat_interleave(table[:, 0], 0, output_size=total)
    place = (torch.arange(total, device=device) - own[:, 0]) % (own[:, 1] * own[:, 2])
    band, within = place // (own[:, 2] * merge), place % (own[:, 2] * merge)
    rows, columns = band * merge + within // merge % merge, within // merge**2 * merge + within % merge
    return torch.stack([rows, columns], 1), own[:, 1:]


def windows(grids: Array, merge: int, side: int) -> tuple[Array, Array]:
    """The tokens in the order of their windows, which are ``side`` tokens square, and how many each window has."""
    numbers, before = [], 0
    for frames, height, width in (grids // (1, merge, merge)).tolist():
        down, across = np.arange(height) // side, np.arange(width) // side
        bands = np.arange(frames)[:, None] * (down[-1] + 1) + down
        numbers.append((before + bands[..., None] * (across[-1] + 1) + across).ravel())
        before = numbers[-1][-1] + 1
    window = np.concatenate(numbers)
    return window.argsort(kind="stable"), np.bincount(window)
