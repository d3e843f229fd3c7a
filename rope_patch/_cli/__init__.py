"""The command line: ``rope-patch`` and ``python -m rope_patch``."""

import argparse
import os
from collections.abc import Sequence

import rope_patch
from rope_patch._cli import doctor, run

_LAUNCHERS = """with several processes:
  torchrun --nproc-per-node 2 -m rope_patch run train.py
  accelerate launch -m rope_patch run train.py"""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "run" and not (options.script and os.path.exists(options.script[0])):
        parser.error(f"there is no script {options.script[0]!r}" if options.script else "run needs a script")
    try:
        if options.command == "doctor":
            return doctor.main(as_json=options.json)
        run.patch_this_and_spawned_processes(
            skip=options.skip, strict=options.strict, max_seq_length=options.max_seq_length
        )
    except rope_patch.RopePatchError as error:
        parser.exit(2, f"rope-patch: {error}\n")
    run.as_main(*options.script)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rope-patch", description="Right and fast rotary positions for fine-tuning.")
    parser.add_argument("--version", action="version", version=f"rope_patch {rope_patch.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "show this stack's known faults, and compare patched with stock on tiny models"
    check = commands.add_parser("doctor", help=summary, description=summary, epilog="Exits with 1 on a mismatch.")
    check.add_argument("--json", action="store_true", help="print the findings as JSON, for a bug report")

    summary = "run a Python script with the plugin applied"
    script = commands.add_parser(
        "run", usage="%(prog)s [options] script.py [arguments]", help=summary, description=summary, epilog=_LAUNCHERS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )  # fmt: skip
    script.add_argument("--skip", action="append", default=[], metavar="PATCH", help="leave a patch out; repeatable")
    script.add_argument("--strict", action="store_true", help="stop where a patch would be skipped with a warning")
    script.add_argument("--max-seq-length", type=int, metavar="N", help="the longest sequence that will be used")
    script.add_argument("script", nargs=argparse.REMAINDER, help="the script, then its own arguments")
    return parser
