"""Tells a fault from rounding error.

A result's noise is how far it moves when each layer's output is perturbed by as much as rounding would. Tolerances are
multiples of that noise, so they fit the user's model, data and dtype.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# A token may be off by this many times its noise. benchmarks/check.py gives the evidence for this and the next.
_ALLOWANCE = 2.0
# Over consecutive tokens, the errors beyond that allowance may add up to this many times the batch's largest noise.
_EXCESS = 4.0
# The least such sum, in nats, since a batch of a few tokens may show no noise at all.
_LEAST_EXCESS = 1e-3
# How many more pairs of perturbed passes a MoE's sample gets before it is called wrong.
FURTHER_DRAWS = 4
_CONVOLUTION, _TF32_STEP = nn.modules.conv._ConvNd, 2**-10


@dataclass(frozen=True)
class Tolerance:
    # The error that each token may have, and how much more a stretch of consecutive tokens may have in total.
    allowance: Tensor
    excess: float

    @classmethod
    def from_noise(cls, noise: Tensor) -> "Tolerance":
        return cls(_ALLOWANCE * noise.clamp(min=noise.mean()), max(_EXCESS * float(noise.max()), _LEAST_EXCESS))

    def share_used(self, errors: Tensor, lengths: list[int]) -> Tensor:
        """For each sample, the largest sum of excess errors over consecutive tokens, relative to `excess`.

        Above 1, the sample is wrong. This finds one bad token, a few after a leak, and a small drift in all of them.
        """
        sums = (nn.functional.pad(part.double().cumsum(0), (1, 0)) for part in (errors - self.allowance).split(lengths))
        return torch.stack([(total - total.cummin(0).values).max() for total in sums]) / self.excess


def has_experts(model: Any) -> bool:
    return any(
        re.search("expert|moe", type(module).__name__ + path.rpartition(".")[2], re.I)
        for path, module in model.named_modules()
    )


@contextlib.contextmanager
def perturbed(model: Any, draw: int, sign: int, length: int) -> Iterator[set[torch.dtype]]:
    """Move each linear, embedding and convolution output by up to half a rounding step. Yields the outputs' dtypes.

    Args:
        draw: Seeds the random moves.
        sign: With -1, every move is the opposite of that with 1.
        length: The number of positions. Rotary angles lose precision as it grows.
    """
    dtypes: set[torch.dtype] = set()
    # Well above fp32's own step, so that a draw changes most choices of expert that real rounding could change.
    least_step = max(2**-16, length * 2**-24)

    def move(seed: int, module: Any, _: Any, output: Any) -> Any:
        # A single embedding is a placeholder's, which the model looks for in inputs_embeds by exact comparison.
        if type(output) is not Tensor or not output.is_floating_point() or output.ndim == 1:
            return None
        dtypes.add(output.dtype)
        step = max(torch.finfo(output.dtype).eps, least_step)
        if output.is_cuda and isinstance(module, _CONVOLUTION):  # cuDNN uses TF32 by default.
            step = max(step, _TF32_STEP)
        generator = torch.Generator(output.device).manual_seed(seed)
        factors = torch.rand(output.shape, generator=generator, device=output.device).sub_(0.5).mul_(sign * step)
        return factors.add_(1).mul_(output).to(output.dtype)

    with contextlib.ExitStack() as hooks:
        modules = list(model.modules())
        for seed, module in enumerate(modules, draw * len(modules)):
            if isinstance(module, nn.Linear | nn.Embedding | _CONVOLUTION):
                hooks.enter_context(module.register_forward_hook(partial(move, seed)))
        yield dtypes
