"""Runs clang-format, ruff, mypy and clang-tidy, on every file."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from tools.build import COMMON_FLAGS, CSRC, TORCH_FLAGS, target_flags
from tools.toolchain import AMD_HEADER_FLAGS, AMD_TOOLCHAIN, ROOT, toolchain

_HOME = ROOT / "build/lint"
# From release 22 on, clang-tidy skips system headers, which makes a host file five times as fast.
_CLANG = _HOME / "clang-22"
_COMPILER = [str(_CLANG / "bin/clang++-22"), "--target=x86_64-linux-gnu"]


def _install_tools() -> None:
    subprocess.run(["bash", ROOT / "tools/amd_toolchain.sh", AMD_TOOLCHAIN], check=True)
    if not _CLANG.exists():
        create = ["micromamba", "create", "-qy", "-p", str(_CLANG), "-c", "conda-forge"]
        subprocess.run([*create, "clang-22", "clang-tools=22"], check=True)


def _write_database(units: list[Path]) -> None:
    """Kernels are read as the emulator compiles them, and host files with a precompiled header."""
    emulator = toolchain("emulate-gfx942")
    emulated, nvidia = (
        [flag for flag in tools.compile[1:] if not flag.startswith(("-W", "-O"))]
        for tools in (emulator, toolchain("emulate-sm90"))
    )
    runtime = ["-x", "hip", "--cuda-host-only", "-nogpulib", *AMD_HEADER_FLAGS]
    host, header = TORCH_FLAGS + target_flags(emulator), str(_HOME / "precompiled.pch")
    precompile = ["-x", "c++-header", "-fpch-instantiate-templates", "-o", header]
    subprocess.run(
        [*_COMPILER, *host, *COMMON_FLAGS, *precompile, ROOT / "tools/lint_precompiled.h"],
        check=True,
    )

    def flags(unit: Path) -> list[str]:
        if unit.match("platform/*.hip"):  # The emulator replaces it.
            return runtime
        includes_torch = unit.is_relative_to(CSRC) and not unit.is_relative_to(CSRC / "hip")
        return [*host, "-include-pch", header] if includes_torch else emulated

    # One unit is read a second time, for NVIDIA's platform headers.
    entries = [*((unit, flags(unit)) for unit in units), (CSRC / "hip/gemm/tiles.hip", nvidia)]
    commands = [
        {
            "directory": ROOT,
            "file": unit,
            "arguments": [*_COMPILER, *arguments, *COMMON_FLAGS, unit],
        }
        for unit, arguments in entries
    ]
    (_HOME / "compile_commands.json").write_text(json.dumps(commands, default=str, indent=1))


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "unit", nargs="*", help="tidy only the units whose paths match one of these"
    )
    wanted = parser.parse_args().unit

    patterns = [
        f"{folder}/**/*.{kind}" for folder in ("csrc", "tests") for kind in ("h", "cpp", "hip")
    ]
    sources = [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    _install_tools()
    _write_database([path for path in sources if path.suffix != ".h"])
    tidy = [
        "-quiet",
        "-hide-progress",
        f"-p={_HOME}",
        f"-clang-tidy-binary={_CLANG}/bin/clang-tidy",
    ]
    checks: dict[str, list[str | Path]] = {
        "clang-format": [_CLANG / "bin/clang-format", "--dry-run", "--Werror", *sources],
        "ruff format": [sys.executable, "-m", "ruff", "format", "--check"],
        "ruff check": [sys.executable, "-m", "ruff", "check"],
        "mypy": [sys.executable, "-m", "mypy"],
        "clang-tidy": [sys.executable, _CLANG / "bin/run-clang-tidy", *tidy, *wanted],
    }
    running = {name: subprocess.Popen(command, cwd=ROOT) for name, command in checks.items()}
    if failed := [name for name, process in running.items() if process.wait()]:
        raise SystemExit(f"lint: {', '.join(failed)} failed")


if __name__ == "__main__":
    _main()
