"""What `import rope_patch; rope_patch.apply()` adds to a script, the checks of upstream's code included."""

import subprocess
import sys

from benchmarks.harness import Results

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
        printed = subprocess.check_output([sys.executable, "-c", SCRIPT, *families], text=True)
        results.add(work, {"rope_patch": {"ms": float(printed)}})


if __name__ == "__main__":
    main()
