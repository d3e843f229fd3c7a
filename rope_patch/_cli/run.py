"""``rope-patch run``: a script runs as it would under ``python``, with the plugin applied."""

import functools
import multiprocessing
import os
import runpy
import sys
from typing import Any

import rope_patch


class _Applied:
    """Applies the plugin where it is made, and wherever it is unpickled."""

    def __init__(self, **settings: Any) -> None:
        rope_patch.apply(**settings)
        self._settings = settings

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(_Applied, **self._settings), ()


def patch_this_and_spawned_processes(**settings: Any) -> None:
    # A spawned worker imports the script afresh and would run on stock. It does get its parent's `_config`.
    multiprocessing.current_process()._config["rope_patch"] = _Applied(**settings)  # type: ignore[attr-defined]


def as_main(script: str, *arguments: str) -> None:
    sys.argv = [script, *arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")


def main(script: str, *arguments: str) -> None:
    process = os.getpid()
    try:
        as_main(script, *arguments)
    finally:
        # Only now is it known what the script imported, and so what was active.
        if os.environ.get("RANK", "0") == "0" and os.getpid() == process:
            print(rope_patch.status(), file=sys.stderr)
