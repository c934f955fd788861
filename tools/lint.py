"""Runs clang-format, ruff, mypy and clang-tidy."""

import argparse
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.build import COMMON_FLAGS, TORCH_FLAGS, target_flags
from tools.toolchain import AMD_TOOLCHAIN, ROOT, toolchain


def _passes(command: Sequence[str | Path]) -> bool:
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if finished.returncode:
        print(finished.stdout + finished.stderr, flush=True)
    return finished.returncode == 0


def _tidy(source: Path) -> list[str | Path]:
    """Kernels are read as the emulator compiles them."""
    emulator = toolchain("emulate-gfx942")
    flags = ["-x", "c++", *(flag for flag in emulator.compile if flag.startswith(("-D", "-I")))]
    if source.is_relative_to(ROOT / "csrc") and not source.is_relative_to(ROOT / "csrc/hip"):
        flags = TORCH_FLAGS + target_flags(emulator)
    tidy = AMD_TOOLCHAIN / "clang/bin/clang-tidy"
    return [tidy, "--quiet", source, "--", "--target=x86_64-linux-gnu", *COMMON_FLAGS, *flags]


def _main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--newest", type=int, help="tidy only this many of the last changed files")
    newest = parser.parse_args().newest

    patterns = [
        f"{folder}/**/*.{kind}" for folder in ("csrc", "tests") for kind in ("h", "cpp", "hip")
    ]
    sources = [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    units = [path for path in sources if path.suffix != ".h" and path.name != "runtime.hip"]
    if newest is not None:
        log = subprocess.check_output(
            ["git", "log", "--name-only", "--format="], cwd=ROOT, text=True
        )
        changed = dict.fromkeys(ROOT / name for name in log.split())
        units = [path for path in changed if path in units][:newest]

    subprocess.run(["bash", ROOT / "tools/amd_toolchain.sh", AMD_TOOLCHAIN], check=True)
    formatter = Path(sysconfig.get_path("scripts"), "clang-format")
    commands: list[Sequence[str | Path]] = [
        [formatter if formatter.exists() else formatter.name, "--dry-run", "--Werror", *sources],
        [sys.executable, "-m", "ruff", "format", "--check"],
        [sys.executable, "-m", "ruff", "check"],
        [sys.executable, "-m", "mypy"],
        *map(_tidy, units),
    ]
    with ThreadPoolExecutor(2) as pool:
        passed = list(pool.map(_passes, commands))
    print(f"lint: {sum(passed)} of {len(passed)} checks passed")
    return all(passed)


if __name__ == "__main__":
    sys.exit(not _main())
