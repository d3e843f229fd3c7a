"""Rollouts through `generate`: whole GRPO steps, the decode step, the peers, and reward curves.

    python -m benchmarks.rollouts vision hybrid rewards
    python -m benchmarks.rollouts text gemma
    python -m benchmarks.rollouts unsloth peers --unsloth .stacks/unsloth-2026.10

cuDNN keeps a plan for each sequence length, so each contender has a process of its own. The processes load and warm up
together, and are then timed one at a time. The processes of each line above fit on a card of 80 GB.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks import unsloth_step
from benchmarks.harness import PACKAGES, Results

PAIR = ("unpatched", "rope_patch")
# Each part's jobs in `rollout_jobs`, with their contenders. Those named after Unsloth run on its stack.
PARTS = {
    "vision": {"vision_steps": PAIR},
    "text": {"text_steps": PAIR},
    "hybrid": {"hybrid_steps": PAIR},
    "gemma": {"gemma_steps": PAIR},
    "unsloth": {"unsloth_steps": ("unsloth", "unsloth + rope_patch")},
    "peers": {"text_calls": ("rope_patch", "compiled static cache", "unsloth", "unpatched", "generate_batch")},
    "rewards": {"reward_curves": PAIR},
}


def serve(job: str, contender: str, folder: str) -> None:
    """Run a job, which reports when it is warm and then waits for its turn. Its figures are the last line."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.environ.update(USE_HUB_KERNELS="NO", UNSLOTH_COMPILE_LOCATION=f"{folder}/{os.getpid()}/unsloth_compiled_cache")
    if "rope_patch" in contender:
        import rope_patch

        rope_patch.apply(strict=True)
    if "unsloth" in contender:
        import unsloth  # noqa: F401

    from benchmarks import rollout_jobs

    def wait_for_turn() -> None:
        rollout_jobs.torch.cuda.empty_cache()
        print("warm", file=answers)
        sys.stdin.readline()

    figures = getattr(rollout_jobs, job)(rollout_jobs.Run(contender, Path(folder), wait_for_turn))
    if "rope_patch" in contender:
        print(rope_patch.status())
    print(json.dumps(figures), file=answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--unsloth", help="a PYTHONPATH that holds Unsloth; without it, Unsloth is left out")
    parser.add_argument("--patience", type=float, default=600, help="seconds for the processes to warm up")
    options = parser.parse_args()
    deadline, own_path = time.monotonic() + options.patience, os.environ.get("PYTHONPATH", "")
    with tempfile.TemporaryDirectory() as folder:
        workers = {
            (job, contender): unsloth_step.start(
                options.unsloth if "unsloth" in contender else own_path,
                f"from benchmarks.rollouts import serve; serve({job!r}, {contender!r}, {folder!r})",
            )
            for part in options.parts
            for job, contenders in PARTS[part].items()
            for contender in contenders
            if options.unsloth or "unsloth" not in contender
        }
        if options.unsloth:
            code = (
                f"from benchmarks.rollout_jobs import save_checkpoints; save_checkpoints({folder!r}, {options.parts})"
            )
            unsloth_step.start(options.unsloth, code).wait()
        for name, worker in list(workers.items()):
            if not unsloth_step.is_ready(worker, deadline):
                print(f"{name}: failed, or did not warm up in time", flush=True)
                workers.pop(name).kill()
        tables: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(dict))
        for (job, contender), worker in workers.items():
            print(f"{job}: {contender}", flush=True)
            figures = json.loads(unsloth_step.ask(worker, "go") or "{}")
            worker.kill()
            worker.wait()
            for table, rows in figures.items():
                packages = unsloth_step.SHARED if table == "unsloth" else PACKAGES
                results = Results(f"rollout_{table}", in_part=True, packages=packages)
                for work, value in rows.items():
                    tables[table][work][contender] = value
                    results.add(work, tables[table][work])


if __name__ == "__main__":
    main()
