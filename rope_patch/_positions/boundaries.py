"""Where samples begin and end in a batch of position ids."""

import torch
from torch import Tensor
from torch.nn import functional


def sample_starts(position_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """True at the first real token of each sample, as ``[batch, seq]``. Needs no host sync.

    Only a restart begins a sample: a position below that of the real token before it, or a repeat of the row's lowest
    position, which follows a sample of one token. Padding, an offset or a gap does not.

    Args:
        position_ids: ``[batch or 1, seq]`` text positions, never a row of M-RoPE.
        attention_mask: ``[batch, seq]``, zero at padding.
    """
    real = torch.ones_like(position_ids, dtype=torch.bool) if attention_mask is None else attention_mask != 0
    if real.numel() == 0:
        return real
    positions = position_ids.expand_as(real)
    columns = torch.arange(real.shape[1], device=real.device)
    last_real = torch.where(real, columns, -1).cummax(1).values
    previous_column = functional.pad(last_real, (1, 0), value=-1)[:, :-1]
    previous = positions.gather(1, previous_column.clamp(min=0))
    lowest = torch.where(real, positions, positions.amax(1, keepdim=True)).amin(1, keepdim=True)
    return real & ((previous_column < 0) | (positions < previous) | (positions == lowest))
