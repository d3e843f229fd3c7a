"""Timing that is fair to every contender, and the data files that the docs quote."""

import contextlib
import json
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import rope_patch
from rope_patch._reporting.versions import installed

RESULTS = Path(os.environ.get("BENCHMARK_RESULTS", Path(__file__).parent / "results"))
PACKAGES = ("torch", "triton", "transformers", "trl", "peft", "liger_kernel", "unsloth", "megatron_core")


@dataclass
class Contender:
    run: Callable[[], object]
    # Entered for each round, outside the clock.
    setting: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


@contextlib.contextmanager
def patched(**options: Any) -> Iterator[None]:
    rope_patch.apply(strict=True, **options)
    try:
        yield
    finally:
        rope_patch.revert()


def wall_ms(run: Callable[[], object], calls: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / calls


def summarise(times: Sequence[float], peaks: Sequence[float] = ()) -> dict[str, float]:
    """What every published figure keeps of its measurements: their median, their range and their number."""
    figures = {"median": statistics.median(times), "lowest": min(times), "highest": max(times), "count": len(times)}
    return {**figures, "peak_gib": max(peaks)} if peaks else figures


def wall_times(contenders: Mapping[str, Contender], rounds: int = 5, calls: int = 1) -> dict[str, dict[str, float]]:
    """Milliseconds a call, and peak GiB. The contenders take turns, because the host's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    peaks = {}
    for round_number in range(rounds):
        for name, contender in contenders.items():
            with contender.setting():
                # The first call under a setting pays for things that a run pays for once.
                for _ in range(2 if round_number == 0 else 1):
                    contender.run()
                torch.cuda.reset_peak_memory_stats()
                times[name].append(wall_ms(contender.run, calls))
                peaks[name] = torch.cuda.max_memory_allocated() / 2**30
    return {name: summarise(times[name], [peaks[name]]) for name in contenders}


def kernel_us(run: Callable[[], object], calls: int = 5) -> dict[str, float]:
    """Microseconds that the GPU spends in kernels for one call; the gaps between launches are left out."""
    for _ in range(3):
        run()
    torch.cuda.synchronize()
    times = []
    for _ in range(3):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(calls):
                run()
            torch.cuda.synchronize()
        times.append(sum(event.device_time_total for event in profile.key_averages()) / calls)
    return summarise(times)


def without_memory(figures: Mapping[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    return {name: {key: value for key, value in own.items() if key != "peak_gib"} for name, own in figures.items()}


class Results:
    """Prints each row as it is measured and keeps `results/<name>.json` up to date."""

    def __init__(self, name: str, digits: int = 4, in_part: bool = False, packages: Iterable[str] = PACKAGES) -> None:
        """A run `in_part` keeps the file's other rows, if they are of the same set-up."""
        self.path, self.digits = RESULTS / f"{name}.json", digits
        self.setup = {"gpu": torch.cuda.get_device_name(), **installed(packages)}
        before = json.loads(self.path.read_text()) if in_part and self.path.exists() else None
        self.rows: dict[str, Any] = before["rows"] if before and before["setup"].items() >= self.setup.items() else {}

    def add(self, work: str, figures: Mapping[str, Any]) -> None:
        rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.{self.digits}g}"))
        self.rows[work] = rounded
        print(f"{work}: {rounded}"[:400], flush=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # One line for each row keeps a rerun's diff readable.
        rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in self.rows.items())
        self.path.write_text(f'{{"setup": {json.dumps(self.setup)},\n "rows": {{\n{rows}\n}}}}\n')
