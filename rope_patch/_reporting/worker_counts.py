"""Counts the repairs made in forked dataloader workers, in memory that they share with the main process."""

import mmap
from collections import Counter

import numpy as np
from torch.utils.data import get_worker_info

from rope_patch._reporting.repairs import REPAIRS

# Each worker has a row of its own, so none needs a lock.
_ROWS = 256
_table = np.frombuffer(mmap.mmap(-1, 8 * _ROWS * len(REPAIRS)), np.int64).reshape(_ROWS, -1)


def add(kind: str) -> bool:
    """Count one repair, or return False if this process is not a dataloader worker."""
    if (worker := get_worker_info()) is None or kind not in REPAIRS:
        return False
    _table[worker.id % _ROWS, list(REPAIRS).index(kind)] += 1
    return True


def totals() -> Counter[str]:
    return +Counter(dict(zip(REPAIRS, _table.sum(0).tolist(), strict=True)))


def reset() -> None:
    _table.fill(0)
