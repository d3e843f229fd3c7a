"""The choice between the Triton kernels and their PyTorch equivalents."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator

import torch

from rope_patch._errors import RopePatchError
from rope_patch._reporting import notices

_VARIABLE = "ROPE_PATCH_BACKEND"

# Why Triton cannot be used in this process, once that is known.
_unusable: str | None = None if importlib.util.find_spec("triton") else "Triton is not installed"
_forced_torch: list[None] = []


class KernelBuildError(Exception):
    """Triton could not import or compile a kernel. Its cause says why."""


def requested() -> str:
    choice = os.environ.get(_VARIABLE) or "auto"
    if choice not in ("auto", "triton", "torch"):
        raise RopePatchError(f"{_VARIABLE} is {choice!r}. Set it to auto, triton or torch.")
    return choice


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """Force the PyTorch backend, for rope_patch's own probes, which run on the CPU whatever the user requested."""
    _forced_torch.append(None)
    try:
        yield
    finally:
        _forced_torch.pop()


def use_triton(tensor: torch.Tensor) -> bool:
    choice = "torch" if _forced_torch else requested()
    if choice == "torch" or (choice == "auto" and not tensor.is_cuda) or tensor.is_meta:
        return False
    if _unusable is not None:
        _announce_fallback()
        return False
    if not tensor.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise RopePatchError(
            f"{_VARIABLE}=triton, but the tensors are on {tensor.device}. Move them to a GPU, set "
            f"TRITON_INTERPRET=1 before Python starts, or unset {_VARIABLE}."
        )
    return True


def give_up_on_triton(failure: KernelBuildError) -> None:
    """Fall back to PyTorch for the rest of the process, after a kernel failed to import or compile."""
    global _unusable
    error = failure.__cause__ or failure
    last_line = (str(error).strip().splitlines() or [""])[-1]
    _unusable = f"a Triton kernel could not be built ({type(error).__name__}: {last_line})"
    _announce_fallback()


def describe() -> str:
    choice = requested()
    if choice == "torch":
        return "torch"
    if _unusable is not None:
        return f"torch, because {_unusable}"
    return "triton" if choice == "triton" else "auto (Triton on a GPU, PyTorch elsewhere)"


def _announce_fallback() -> None:
    notices.say_once("backend", f"{_unusable}, so RoPE runs in plain PyTorch. That is slower; every fix still applies.")
