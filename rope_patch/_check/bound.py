"""Tells a fault from rounding, given how far rounding moves each token's score."""

from dataclasses import dataclass

import torch
from torch import Tensor

# A token may be off by this many times its noise. benchmarks/check.py gives the evidence for both.
_ALLOWANCE = 2.0
# What a run of tokens is off by beyond that may add up to this many times the batch's largest noise.
_EXCESS = 4.0
# In nats. A few tokens may show no noise at all.
_LEAST_EXCESS = 1e-3
# How often a MoE's sample is rounded anew, both ways, before it is called wrong.
FURTHER_DRAWS = 4


def least_step(reach: int) -> float:
    """For fp32. Well above its real rounding, so that a draw tips most choices of expert that this could tip.

    The angles are rounded too, by more the further a sample is from position 0.
    """
    return max(2**-16, reach * 2**-24)


@dataclass(frozen=True)
class Bound:
    # For each token.
    allowance: Tensor
    excess: float

    @classmethod
    def of(cls, noise: Tensor) -> "Bound":
        return cls(_ALLOWANCE * noise.clamp(min=noise.mean()), max(_EXCESS * float(noise.max()), _LEAST_EXCESS))

    def used(self, errors: Tensor, lengths: list[int]) -> Tensor:
        """For each sample, the share of the bound that its worst run of tokens takes. Above 1 is a fault.

        A run may be one token, the first few after a leak, or the whole of a sample that has drifted.
        """
        totals = (
            torch.nn.functional.pad(each.double().cumsum(0), (1, 0))
            for each in (errors - self.allowance).split(lengths)
        )
        return torch.stack([(each - each.cummin(0).values).max() for each in totals]) / self.excess
