"""Checks each operator against ATen, and prints its error, time and memory."""

import argparse
import os
import runpy
import sys
from pathlib import Path

import hipgrad
from hipgrad._demo import demo


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m hipgrad", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    commands = parser.add_subparsers(dest="command")
    run = commands.add_parser("run", help="run a script under hipgrad.enable()")
    run.add_argument("script", type=Path)
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    options = parser.parse_args()
    if options.command is None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that measures CPU memory
        return 0 if demo(as_json=options.json) else 1

    if not options.script.is_file():
        run.error(f"there is no file {options.script}")
    # As `python script` sets them. The parser would drop a "--" among the arguments.
    sys.argv = sys.argv[sys.argv.index("run") + 1 :]
    sys.path[0] = str(options.script.resolve().parent)
    hipgrad.enable()
    runpy.run_path(sys.argv[0], run_name="__main__")
    return 0


if __name__ == "__main__":
    raise SystemExit(_main())
