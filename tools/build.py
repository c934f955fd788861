"""Builds the extension with ninja.

    python -m tools.build           the default target, in place in python/hipgrad
    python -m tools.build TARGET    a copy of the package in build/TARGET, for PYTHONPATH

Host objects are shared between targets, and kernel objects between PyTorch releases.
"""

import argparse
import functools
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import ninja
import torch
from torch.utils import cpp_extension

from tools.toolchain import (
    CXX,
    CXXFLAGS,
    EMULATED,
    ROOT,
    TARGETS,
    Toolchain,
    default_target,
    toolchain,
)

# Named after the PyTorch release, so that no other release can load it.
MODULE = "_C_torch" + "_".join(torch.__version__.split(".")[:2])
LIBRARY = MODULE + sysconfig.get_config_var("EXT_SUFFIX")
ENGINE_EXAMPLE = "engine_example.so"  # a library of its own, which tests/test_engine.py asks for
CSRC = ROOT / "csrc"
COMMON_FLAGS = ["-std=c++20", f"-I{CSRC}"]
PLAIN_FLAGS = ["-O2", "-fPIC", "-fvisibility=hidden", "-Wall"]
TORCH_FLAGS = [
    *(
        f"-isystem{path}"
        for path in [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    ),
    "-DAT_PER_OPERATOR_HEADERS",
    f"-DHIPGRAD_MODULE={MODULE}",
]


@functools.cache
def _headers_of(source: Path) -> set[Path]:
    """Those of ours that it includes, directly or through others."""
    names = re.findall(r'^#include "(.*)"', source.read_text(), re.MULTILINE)
    direct = {CSRC / name for name in names}
    return direct.union(*map(_headers_of, direct))


def has_matrix_tiles(source: Path) -> bool:
    """Whether its kernels use matrix instructions.

    Only such kernels differ between emulated architectures of one family.
    """
    return CSRC / "hip/platform/tile.h" in _headers_of(source)


def target_flags(tools: Toolchain) -> list[str]:
    """What csrc/target.cpp is told about its build."""
    project = (ROOT / "pyproject.toml").read_text()
    strings = {
        "VERSION": re.findall(r'^version = "(.*)"', project, re.MULTILINE)[0],
        "TARGET": tools.target,
        "ARCHITECTURES": " ".join(tools.architectures),
        "TORCH_VERSION": torch.__version__,
    }
    return [f'-DHIPGRAD_{name}="{value}"' for name, value in strings.items()]


def _write_graph(graph: ninja.Writer, tools: Toolchain, folder: Path, coverage: bool) -> None:
    graph.rule("compile", "$command_line -MD -MF $out.d -c $in -o $out", "$in", depfile="$out.d")
    graph.rule("link", f"{CXX} -shared $in -o $out $libraries", "$out")
    objects: list[str] = []

    def compile_one(source: Path, output: str, command: list[str], after: str = "") -> None:
        variables = {"command_line": ninja.escape(shlex.join([*command, *COMMON_FLAGS]))}
        graph.build(output, "compile", str(source), implicit=after, variables=variables)

    def add(sources: Iterable[Path], into: Path, command: list[str], after: str = "") -> None:
        for source in sorted(sources):
            objects.append(f"{into / source.relative_to(ROOT)}.o")
            compile_one(source, objects[-1], command, after)

    def link(product: str, inputs: list[str], libraries: list[str]) -> None:
        variables = {"libraries": shlex.join(libraries)}
        graph.build(str(folder / product), "link", inputs, variables=variables)

    # PyTorch's headers take most of a host file's time, so they are precompiled.
    host = [CXX, *PLAIN_FLAGS, *TORCH_FLAGS, *CXXFLAGS]
    host_folder = Path(f"torch-{torch.__version__}")
    header = f"{host_folder}/precompiled.h"
    compile_one(CSRC / "common/precompiled.h", f"{header}.gch", [*host, "-x", "c++-header"])
    entries = {CSRC / "module.cpp", *CSRC.glob("*/*.cpp")}
    if tools.target == "cpu":
        entries -= {*CSRC.glob("*/gpu.cpp"), *CSRC.glob("*/routes.cpp")}
    covered = {
        path for path in entries if coverage and re.search("rout|autograd|masked", path.name)
    }
    add(covered, folder / host_folder, [*host, "-O0", "--coverage"])
    add(entries - covered, host_folder, [*host, "-include", header], after=f"{header}.gch")
    add([CSRC / "target.cpp"], folder / host_folder, host + target_flags(tools))

    ccache = ["ccache"] if shutil.which("ccache") else []
    if tools.target != "cpu":
        kernel_folder = Path(folder.name.removesuffix("-coverage"))
        kernels = set(CSRC.glob("hip/*/*.hip"))
        if tools.emulated:
            matrix_kernels = set(filter(has_matrix_tiles, kernels))
            kernels -= {*CSRC.glob("hip/platform/*.hip"), *matrix_kernels}
            alike = EMULATED[tools.target]
            shared = toolchain(alike, sanitize=folder.name.endswith("sanitized"))
            add(
                kernels,
                Path(kernel_folder.name.replace(tools.target, alike)),
                ccache + shared.compile,
            )
            kernels = {*matrix_kernels, *ROOT.glob("tests/emulator/**/*.cpp")}
        add(kernels, kernel_folder, ccache + tools.compile)
    plans = CSRC.glob("hip/platform/*.cpp" if tools.target == "cpu" else "hip/*/*.cpp")
    add(plans, Path("plans"), [*ccache, CXX, *PLAIN_FLAGS])

    libraries = [f"-L{path}" for path in cpp_extension.library_paths()]
    libraries += ["-lc10", "-ltorch_cpu", "-ltorch_python", *tools.link, *["--coverage"] * coverage]
    link(LIBRARY, objects, libraries)

    if tools.target != "cpu":
        runtime = [name for name in objects if re.search("hip/platform/|tests/emulator/", name)]
        add([ROOT / "tests/engine/example.hip"], kernel_folder, tools.compile)
        link(ENGINE_EXAMPLE, [*runtime, objects[-1]], tools.link)


def build(
    target: str, *, sanitize: bool = False, coverage: bool = False, product: str = LIBRARY
) -> Path:
    """Builds what is out of date, and returns the product's path."""
    if torch.__version__ < "2.10.0.dev0":
        raise SystemExit(f"hipgrad needs PyTorch 2.10 or newer, but this is {torch.__version__}")
    tools = toolchain(target, sanitize=sanitize)
    print(f"hipgrad: target {target}", *tools.architectures, f"for PyTorch {torch.__version__}")
    folder = Path(target + "-sanitized" * sanitize + "-coverage" * coverage)
    home = ROOT / "build"
    (home / folder).mkdir(parents=True, exist_ok=True)
    graph = home / folder / f"{MODULE}.ninja"
    with graph.open("w") as file:
        _write_graph(ninja.Writer(file), tools, folder, coverage)
    # With a base folder, ccache shares objects between checkouts.
    environment = {"CCACHE_BASEDIR": str(ROOT), **os.environ}
    jobs = f"-j{os.environ.get('MAX_JOBS') or len(os.sched_getaffinity(0))}"
    # BIN_DIR is empty in pip's isolated environment, which has ninja on the PATH.
    command = [os.path.join(ninja.BIN_DIR, "ninja"), f"-C{home}", f"-f{graph}", jobs]
    if subprocess.call([*command, folder / product], env=environment):
        raise SystemExit("hipgrad: the build failed")
    return home / folder / product


def _main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("target", nargs="?", choices=TARGETS)
    parser.add_argument("--sanitize", action="store_true", help="emulate under ASan and UBSan")
    parser.add_argument(
        "--coverage", action="store_true", help="count the branches of routes and rules"
    )
    arguments = parser.parse_args()
    library = build(
        arguments.target or default_target(),
        sanitize=arguments.sanitize,
        coverage=arguments.coverage,
    )
    package = ROOT / "python/hipgrad"
    if arguments.target:
        ignored = shutil.ignore_patterns("*.so", "__pycache__")
        copy = library.parent / "hipgrad"
        package = shutil.copytree(package, copy, ignore=ignored, dirs_exist_ok=True)
    (package / LIBRARY).unlink(missing_ok=True)  # a running process keeps the file that it mapped
    shutil.copy(library, package)


if __name__ == "__main__":
    _main()
