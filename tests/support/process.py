"""Running Python in a process of its own, for what depends on import order or on the plugin's absence."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch.distributed as dist

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT, check=True, **environment):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done


def script(source, *arguments, **options):
    return python("-c", textwrap.dedent(source), *arguments, **options)


def end_rank():
    """Exit without finalising Python. A gloo thread that frees a tensor meanwhile would abort the process."""
    dist.destroy_process_group()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
