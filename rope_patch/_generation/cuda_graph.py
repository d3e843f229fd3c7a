"""Captures a CUDA graph without disturbing other threads, and cleans up after a capture that fails."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

# Held during a capture, when another thread's `empty_cache` or `synchronize` would fail.
_lock = threading.RLock()
_generating_threads: list[int] = []
# After a failed capture, the pinned-memory allocator may still point to its graph.
_failed: list[Any] = []


def is_available(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    return not torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def generating() -> Iterator[None]:
    """Wraps every call of `generate`, so that none starts during a capture."""
    with _lock:
        _generating_threads.append(threading.get_ident())
    try:
        yield
    finally:
        _generating_threads.remove(threading.get_ident())


@contextlib.contextmanager
def exclusive() -> Iterator[bool]:
    """Yields whether this is the only generating thread, and keeps others from starting meanwhile."""
    with _lock:
        yield set(_generating_threads) <= {threading.get_ident()}


@functools.cache
def streams(device: torch.device) -> tuple[Any, Any]:
    """The stream to capture on, and one for work beside it. They are reused, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


@contextlib.contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    stream, callers = streams(device)[0], torch.cuda.current_stream(device)
    stream.wait_stream(callers)
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            yield
    finally:
        callers.wait_stream(stream)


def beside(device: torch.device) -> Any:
    """A context whose kernels run alongside those that the current stream gets next, until `join`."""
    stream = streams(device)[1]
    stream.wait_stream(torch.cuda.current_stream(device))
    return torch.cuda.stream(stream)


def join(device: torch.device) -> None:
    torch.cuda.current_stream(device).wait_stream(streams(device)[1])


def capture(step: Callable[[], Any], device: torch.device, draws_random_numbers: bool) -> Callable[[], Any]:
    """Record ``step`` without running it. The result runs it, and returns the same output tensors each time."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    # The graph must not point to autocast's cached copies of the weights, which any thread may free.
    torch.clear_autocast_cache()
    # The graph's pool needs fresh memory, and during a capture the allocator cannot give up its unused blocks.
    release_memory()
    with on_capture_stream(device):
        with contextlib.nullcontext() if draws_random_numbers else _spare_generator(device):
            # In this mode other threads, such as a dataloader's that pins memory, may go on calling CUDA.
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            output = step()
        finally:
            torch.clear_autocast_cache()
            _end_capture(graph, pool, device)

    def replay() -> Any:
        graph.replay()
        return output

    return replay


def release_memory() -> None:
    """Return unused memory to the device. Until then, no other allocation can reuse the pool of a deleted graph."""
    with _lock:
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """A capture locks the generator that it begins with, and other threads could then draw no random numbers."""
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)


def _end_capture(graph: Any, pool: Any, device: torch.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # PyTorch may have left the allocator and the generator in capture mode.
        _failed.append(graph)
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
            torch._C._cuda_releasePool(device.index, pool)
        unlocks_generator = torch.cuda.CUDAGraph()
        unlocks_generator.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=device)
        unlocks_generator.capture_end()
        raise
