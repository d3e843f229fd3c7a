"""``rope-patch run``: runs a script or a module as ``python`` would, with the plugin applied."""

import functools
import multiprocessing
import os
import re
import runpy
import sys
from collections.abc import Sequence
from typing import Any

import rope_patch
from rope_patch._patching.engine import _exists

# Commands and modules that train in new Python processes, which would not be patched.
_TRL_COMMAND = re.compile(r"trl(\.cli(\.\w+)?)?")
_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate(-launch|\.commands\.\w+)?|deepspeed(\.launcher\.\w+)?"
)


class _Applied:
    """Applies the plugin in the process that creates it, and in any process that unpickles it."""

    def __init__(self, **settings: Any) -> None:
        rope_patch.apply(**settings)
        self._settings = settings

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(_Applied, **self._settings), ()


def patch_this_and_spawned_processes(**settings: Any) -> None:
    # A spawned worker imports the script again and would run unpatched, but it is sent its parent's `_config`.
    multiprocessing.current_process()._config["rope_patch"] = _Applied(**settings)  # type: ignore[attr-defined]


def why_not(command: str, words: Sequence[str], is_module: bool) -> str | None:
    """Why this script or module, followed by its arguments, cannot be run with the plugin."""
    if not words:
        return f"{command} needs a script, or -m and a module"
    target, name = words[0], words[0] if is_module else os.path.basename(words[0])
    if _TRL_COMMAND.fullmatch(name):
        trainer = words[1] if words[1:] else "sft"
        return (
            "`trl` trains in a new process, which would not be patched. Run its training script directly, with the "
            f"same arguments: rope-patch {command} -m trl.scripts.{trainer} ..."
        )
    if _LAUNCHER.fullmatch(name):
        return (
            f"{name} starts new processes, which would not be patched. Put the launcher first, as in: "
            f"torchrun --nproc-per-node 2 -m rope_patch {command} train.py"
        )
    if not is_module:
        return None if os.path.exists(target) else f"there is no script {target!r}"
    _import_from(os.getcwd())
    is_name = all(target.split("."))
    return None if is_name and _exists(target) else f"there is no module {target!r}"


def _import_from(folder: str) -> None:
    """Python starts `sys.path` with the script's folder, or under -m with the working directory."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def as_main(script: str, *arguments: str, is_module: bool) -> None:
    sys.argv = [script, *arguments]
    _import_from(os.getcwd() if is_module else os.path.dirname(os.path.realpath(script)))
    if is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")


def main(script: str, *arguments: str, is_module: bool = False) -> None:
    process = os.getpid()
    try:
        as_main(script, *arguments, is_module=is_module)
    finally:
        # The report comes last, since a patch becomes active only when the script imports its library.
        if os.environ.get("RANK", "0") == "0" and os.getpid() == process:
            print(rope_patch.status(), file=sys.stderr)
