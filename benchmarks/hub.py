"""Stand-ins for the hub kernels that `from_pretrained` binds, which need a network.

Liger's own norm and rotation take their places, through the real `kernelize`. Activations stay PyTorch's.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import kernels
import torch
from liger_kernel.ops import LigerRMSNormFunction
from liger_kernel.transformers.rope import liger_rotary_pos_emb

from benchmarks.harness import Contender, patched

# It warns of each layer that has no stand-in.
logging.getLogger("kernels").setLevel(logging.ERROR)


class LigerRMSNorm(torch.nn.Module):
    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return LigerRMSNormFunction.apply(hidden_states, self.weight, self.variance_epsilon, 0.0, "llama", True, None)


class Rotation(torch.nn.Module):
    def forward(self, q: Any, k: Any, cos: Any, sin: Any, unsqueeze_dim: int = 1) -> Any:
        return liger_rotary_pos_emb(q, k, cos, sin)


class _Repository:
    def __init__(self, layer: type) -> None:
        self.load = lambda: layer


_STAND_INS = {"RMSNorm": {"cuda": _Repository(LigerRMSNorm)}, "rotary_pos_emb": {"cuda": _Repository(Rotation)}}


def bind(model: Any, mapping: dict[str, Any] = _STAND_INS) -> Any:
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        return kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cuda")


def with_and_without(model: Any, run: Callable[[], object]) -> dict[str, Contender]:
    """The unpatched and the patched model, with its kernels bound, and as under USE_HUB_KERNELS=NO."""

    @contextlib.contextmanager
    def unbound(setting: Callable[[], Any]) -> Iterator[None]:
        bind(model, {})
        with setting():
            yield
        bind(model)

    settings = {"unpatched": contextlib.nullcontext, "rope_patch": patched}
    without = {f"{name}, no hub kernels": partial(unbound, setting) for name, setting in settings.items()}
    return {name: Contender(run, setting) for name, setting in (settings | without).items()}
