"""The command line: ``rope-patch`` and ``python -m rope_patch``."""

import argparse
from collections.abc import Sequence
from typing import Any

import rope_patch
from rope_patch._cli import check, doctor, run

_EXAMPLES = """in place of `trl sft --config sft.yaml`:
  rope-patch {0} -m trl.scripts.sft --config sft.yaml

with several processes:
  torchrun --nproc-per-node 2 -m rope_patch {0} train.py
  accelerate launch -m rope_patch {0} train.py"""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command != "doctor" and (mistake := run.why_not(options.command, options.script, options.module)):
        parser.error(mistake)
    try:
        if options.command == "doctor":
            return doctor.main(as_json=options.json, details=options.details)
        settings = {name: getattr(options, name, None) for name in ("skip", "strict", "max_seq_length")}
        run.patch_this_and_spawned_processes(**settings)
    except rope_patch.RopePatchError as error:
        parser.exit(2, f"rope-patch: {error}\n")
    if options.command == "check":
        return check.main(*options.script, as_json=options.json, is_module=options.module)
    run.main(*options.script, is_module=options.module)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rope-patch", description="Right and fast rotary positions for fine-tuning.")
    parser.add_argument("--version", action="version", version=f"rope_patch {rope_patch.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "test the installed libraries: compare patched with unpatched results on tiny models"
    exits = "Exits with 1 on a mismatch, or if nothing could be compared."
    stack = commands.add_parser("doctor", help=summary, description=summary, epilog=exits)
    stack.add_argument("--details", action="store_true", help="also list the known faults, patches and comparisons")
    stack.add_argument("--json", action="store_true", help="print the findings as JSON, for a bug report")

    checked = _script_command(
        commands, "check", "test a script's own model on its first training batches, and stop it before it saves",
        "exits with 0 if the run is right, 1 if it is wrong or the script fails, 2 if there was nothing to check\n\n",
    )  # fmt: skip
    checked.add_argument("--json", action="store_true", help="print the verdict as JSON, and all else to stderr")

    script = _script_command(commands, "run", "run a Python script or module with the plugin applied")
    script.add_argument("--strict", action="store_true", help="stop where a patch would be skipped with a warning")
    script.add_argument("--max-seq-length", type=int, metavar="N", help="the longest sequence that will be used")
    return parser


def _script_command(commands: Any, name: str, summary: str, exits: str = "") -> argparse.ArgumentParser:
    command = commands.add_parser(
        name, usage="%(prog)s [options] (script.py | -m module) [arguments]", help=summary, description=summary,
        epilog=exits + _EXAMPLES.format(name), formatter_class=argparse.RawDescriptionHelpFormatter,
    )  # fmt: skip
    command.add_argument("--skip", action="append", default=[], metavar="PATCH", help="leave a patch out; repeatable")
    command.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    command.add_argument("script", nargs=argparse.REMAINDER, help="the script or module, then its own arguments")
    return command
