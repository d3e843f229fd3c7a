"""The kernels beside transformers, torch.compile, Liger, Unsloth and Megatron: forward and backward, in bf16."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.harness import Contender, Results, kernel_us, wall_times, without_memory
from benchmarks.workloads import Work

KERNEL_TIME = {
    "RoPE": partial(workloads.rope, 16384),
    "QK-norm + RoPE, frozen": partial(workloads.qk_norm, 16384, trained=False),
    "QK-norm + RoPE, trained": partial(workloads.qk_norm, 16384, trained=True),
    "Qwen3.5, trained": partial(workloads.qwen3_5_norm, 16384),
    "Vision RoPE": partial(workloads.vision, 32768),
    "Vision RoPE, bf16 tables": partial(workloads.vision, 32768, torch.bfloat16),
    "MLA RoPE": partial(workloads.latent, 4096),
}
WALL_TIME = {
    "RoPE, 1K tokens": partial(workloads.rope, 1024),
    "QK-norm + RoPE, frozen, 1K tokens": partial(workloads.qk_norm, 1024, trained=False),
    "QK-norm + RoPE, trained, 1K tokens": partial(workloads.qk_norm, 1024, trained=True),
}
DECODE = "One decode call, batch 16"


def both_passes(work: Work, contender: Callable[..., Any]) -> Callable[[], object]:
    incoming = [torch.randn_like(output) for output in contender(*work.inputs)]
    leaves = [*work.inputs, *work.weights]
    return lambda: torch.autograd.grad(contender(*work.inputs), leaves, incoming, allow_unused=True)


def copy_bytes_per_us() -> float:
    source = torch.randn(2**29, device="cuda", dtype=torch.bfloat16)
    return 2 * source.nbytes / kernel_us(partial(torch.empty_like(source).copy_, source))["median"]


def wall_ms(runs: dict[str, Callable[[], object]], calls: int) -> dict[str, dict[str, float]]:
    return without_memory(wall_times({name: Contender(run) for name, run in runs.items()}, rounds=11, calls=calls))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*KERNEL_TIME, *WALL_TIME, DECODE], help="time just these rows")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    arguments = parser.parse_args()
    kernel_times, short_inputs = (Results(name, in_part=bool(arguments.only)) for name in ("kernels", "short_inputs"))
    rate = copy_bytes_per_us()
    kernel_times.setup["copy_tb_per_s"] = f"{rate / 1e6:.2f}"
    for title, build in (KERNEL_TIME | WALL_TIME).items():
        if arguments.only and title not in arguments.only:
            continue
        work = build()
        if not arguments.no_compile:
            torch.compiler.reset()
            work.contenders["torch.compile"] = torch.compile(work.contenders["unpatched"], dynamic=False)
        runs = {name: both_passes(work, contender) for name, contender in work.contenders.items()}
        if title in KERNEL_TIME:
            kernel_times.add(
                title, {"floor": work.bytes_moved / rate} | {name: kernel_us(run) for name, run in runs.items()}
            )
        else:
            short_inputs.add(title, wall_ms(runs, calls=20))
    if not arguments.only or DECODE in arguments.only:
        work = workloads.qk_norm(1, trained=False, batch=16)
        with torch.no_grad():
            short_inputs.add(
                DECODE, wall_ms({name: partial(run, *work.inputs) for name, run in work.contenders.items()}, 100)
            )


if __name__ == "__main__":
    main()
