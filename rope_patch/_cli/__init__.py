"""The command line: ``rope-patch`` and ``python -m rope_patch``."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

import rope_patch
from rope_patch._cli import check, doctor, run

_LAUNCHERS = """with several processes:
  torchrun --nproc-per-node 2 -m rope_patch {0} train.py
  accelerate launch -m rope_patch {0} train.py"""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command != "doctor" and not (options.script and os.path.exists(options.script[0])):
        missing = f"there is no script {options.script[0]!r}" if options.script else f"{options.command} needs a script"
        parser.error(missing)
    try:
        if options.command == "doctor":
            return doctor.main(as_json=options.json)
        settings = {name: getattr(options, name, None) for name in ("skip", "strict", "max_seq_length")}
        run.patch_this_and_spawned_processes(**settings)
    except rope_patch.RopePatchError as error:
        parser.exit(2, f"rope-patch: {error}\n")
    if options.command == "check":
        return check.main(*options.script, as_json=options.json)
    run.main(*options.script)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rope-patch", description="Right and fast rotary positions for fine-tuning.")
    parser.add_argument("--version", action="version", version=f"rope_patch {rope_patch.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "show this stack's known faults, and compare patched with stock on tiny models"
    exits = "Exits with 1 on a mismatch, or if nothing could be compared."
    stack = commands.add_parser("doctor", help=summary, description=summary, epilog=exits)
    stack.add_argument("--json", action="store_true", help="print the findings as JSON, for a bug report")

    checked = _script_command(
        commands, "check", "test a script's own model on its first training batches, and stop it before it saves",
        "exits with 0 if the run is right, 1 if it is wrong or the script fails, 2 if there was nothing to check\n\n",
    )  # fmt: skip
    checked.add_argument("--json", action="store_true", help="print the verdict as JSON, and all else to stderr")

    script = _script_command(commands, "run", "run a Python script with the plugin applied")
    script.add_argument("--strict", action="store_true", help="stop where a patch would be skipped with a warning")
    script.add_argument("--max-seq-length", type=int, metavar="N", help="the longest sequence that will be used")
    return parser


def _script_command(commands: Any, name: str, summary: str, exits: str = "") -> argparse.ArgumentParser:
    command = commands.add_parser(
        name, usage="%(prog)s [options] script.py [arguments]", help=summary, description=summary,
        epilog=exits + _LAUNCHERS.format(name), formatter_class=argparse.RawDescriptionHelpFormatter,
    )  # fmt: skip
    command.add_argument("--skip", action="append", default=[], metavar="PATCH", help="leave a patch out; repeatable")
    command.add_argument("script", nargs=argparse.REMAINDER, help="the script, then its own arguments")
    return command
