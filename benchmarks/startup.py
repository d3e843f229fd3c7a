"""What `import rope_patch; rope_patch.apply()` adds to a script, the checks of upstream's code included."""

import subprocess
import sys

from benchmarks.harness import Results, summarise

SCRIPT = """
import importlib, sys, time
for family in sys.argv[1:]:
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
start = time.perf_counter()
import rope_patch
rope_patch.apply(strict=True)
print(1e3 * (time.perf_counter() - start))
"""
WORK = {"Qwen3 imported": ["qwen3"], "Five families imported": ["llama", "qwen3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]}


def main() -> None:
    results = Results("startup")
    for work, families in WORK.items():
        times = [float(subprocess.check_output([sys.executable, "-c", SCRIPT, *families])) for _ in range(3)]
        results.add(work, {"rope_patch": summarise(times)})


if __name__ == "__main__":
    main()
