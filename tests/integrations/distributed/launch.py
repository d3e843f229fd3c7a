"""Runs named cases on real process groups over loopback. One launch takes many cases, since imports cost the most."""

import sys
import time
import traceback

import pytest
import torch.distributed as dist

from tests.support import process


def run_on_ranks(module, ranks, cases, **environment):
    done = process.python(
        *("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"),
        *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", f"{__package__}.{module}", *cases),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        **environment,
    )
    print(done.stdout)
    missing = [case for case in cases for rank in range(ranks) if f"{case} passed on rank {rank}" not in done.stdout]
    assert not missing, f"{missing}\n{done.stderr[-12000:]}"


def run_cases(functions):
    """On each rank: run the cases that the command line names."""
    for name in sys.argv[1:]:
        start = time.monotonic()
        try:
            functions[name]()
            print(f"{name} passed on rank {dist.get_rank()} in {time.monotonic() - start:.1f} s\n", end="", flush=True)
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
    process.end_rank()
