"""Builds the extension with ninja.

    python -m tools.build           the default target, in place in python/hipgrad
    python -m tools.build TARGET    a copy of the package in build/TARGET, for PYTHONPATH

Host objects are shared between targets, and kernel objects between PyTorch releases.
"""

import argparse
import shlex
import shutil
import subprocess
import sysconfig
import tomllib
from collections.abc import Iterable
from pathlib import Path

import ninja
import torch

from tools.toolchain import CXX, ROOT, TARGETS, TORCH_DIR, Toolchain, default_target, toolchain

# Named after the PyTorch release, so that no other release can load it.
MODULE = "_C_torch" + "_".join(torch.__version__.split(".")[:2])
LIBRARY = MODULE + sysconfig.get_config_var("EXT_SUFFIX")
CSRC = ROOT / "csrc"
COMMON_FLAGS = ["-std=c++20", f"-I{CSRC}"]
PLAIN_FLAGS = ["-O2", "-fPIC", "-fvisibility=hidden", "-Wall"]
TORCH_FLAGS = [
    *("-isystem", str(TORCH_DIR / "include")),
    *("-isystem", sysconfig.get_path("include")),
    "-DAT_PER_OPERATOR_HEADERS",
]


def module_flags(tools: Toolchain) -> list[str]:
    """What module.cpp is told about its build."""
    strings = {
        "VERSION": tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"],
        "TARGET": tools.target,
        "ARCHITECTURES": " ".join(tools.architectures),
        "TORCH_VERSION": torch.__version__,
    }
    flags = [f'-DHIPGRAD_{name}="{value}"' for name, value in strings.items()]
    return [*flags, f"-DHIPGRAD_MODULE={MODULE}", *["-DHIPGRAD_EMULATED"] * tools.emulated]


def _write_graph(graph: ninja.Writer, tools: Toolchain, folder: Path, library: Path) -> None:
    graph.rule("compile", "$command_line -MD -MF $out.d -c $in -o $out", "$in", depfile="$out.d")
    graph.rule("link", f"{CXX} -shared $in -o $out $libraries", "$out")
    objects: list[str] = []

    def add(sources: Iterable[Path], into: Path, command: list[str]) -> None:
        for source in sorted(sources):
            objects.append(f"{into / source.relative_to(ROOT)}.o")
            line = ninja.escape(shlex.join([*command, *COMMON_FLAGS]))
            graph.build(objects[-1], "compile", str(source), variables={"command_line": line})

    host, host_folder = [CXX, *PLAIN_FLAGS, *TORCH_FLAGS], Path(f"torch-{torch.__version__}")
    entries = set(CSRC.glob("*/*.cpp"))
    add([CSRC / "module.cpp"], folder / host_folder, host + module_flags(tools))
    if tools.target == "cpu":
        entries -= set(CSRC.glob("*/gpu.cpp"))
    else:
        kernels = set(CSRC.glob("hip/*/*.hip"))
        if tools.emulated:
            kernels -= set(CSRC.glob("hip/platform/*.hip"))
            kernels |= set(ROOT.glob("tests/emulator/*.cpp"))
        if tools.target == "emulate-gfx1201":  # it differs from gfx1100 in the matrix instructions
            alike = kernels - {*CSRC.glob("hip/gemm/*"), *CSRC.glob("hip/*/gram_*")}
            other = toolchain("emulate-gfx1100", sanitize=folder.name.endswith("sanitized"))
            add(alike, Path(folder.name.replace("gfx1201", "gfx1100")), other.compile)
            kernels -= alike
        add(kernels, folder, tools.compile)
        add(CSRC.glob("hip/*/*.cpp"), Path("plans"), [CXX, *PLAIN_FLAGS])
    add(entries, host_folder, host)

    libraries = [f"-L{TORCH_DIR / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python", *tools.link]
    graph.build(str(library), "link", objects, variables={"libraries": shlex.join(libraries)})


def build(target: str, *, sanitize: bool = False) -> Path:
    """Builds what is out of date, and returns the library."""
    tools = toolchain(target, sanitize=sanitize)
    print(f"hipgrad: target {target}", *tools.architectures, f"for PyTorch {torch.__version__}")
    folder = Path(target + "-sanitized" * sanitize)
    home = ROOT / "build"
    (home / folder).mkdir(parents=True, exist_ok=True)
    graph = home / folder / f"{MODULE}.ninja"
    with graph.open("w") as file:
        _write_graph(ninja.Writer(file), tools, folder, folder / LIBRARY)
    if subprocess.call([Path(ninja.BIN_DIR) / "ninja", "-C", home, "-f", graph]):
        raise SystemExit("hipgrad: the build failed")
    return home / folder / LIBRARY


def _main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("target", nargs="?", choices=TARGETS)
    parser.add_argument("--sanitize", action="store_true", help="emulate under ASan and UBSan")
    arguments = parser.parse_args()
    library = build(arguments.target or default_target(), sanitize=arguments.sanitize)
    package = ROOT / "python/hipgrad"
    if arguments.target:
        ignored = shutil.ignore_patterns("*.so", "__pycache__")
        copy = library.parent / "hipgrad"
        package = shutil.copytree(package, copy, ignore=ignored, dirs_exist_ok=True)
    (package / LIBRARY).unlink(missing_ok=True)  # a running process keeps the file that it mapped
    shutil.copy(library, package)


if __name__ == "__main__":
    _main()
