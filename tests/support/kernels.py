"""Watching the kernels."""

import contextlib
from collections import Counter
from unittest import mock


@contextlib.contextmanager
def count_launches():
    """Counts real launches as "rope", "norm_rope", "norm_rope_backward" and "latent"."""
    from rope_patch._kernels import latent, launch, norm_gradient, rotary

    counts = Counter()
    real = launch.Kernel.__call__

    def counted(kernel, programs, tensors, scalars, constants, warps):
        real(kernel, programs, tensors, scalars, constants, warps)
        if kernel is rotary._rotate:
            has_norm = constants[-2]
            counts["norm_rope" if has_norm else "rope"] += 1
        elif kernel is norm_gradient._norm_gradient:
            counts["norm_rope_backward"] += 1
        elif kernel is latent._latent:
            counts["latent"] += 1

    with mock.patch.object(launch.Kernel, "__call__", counted):
        yield counts
