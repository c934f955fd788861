"""Builds the extension with ninja.

    python -m tools.build           the default target, in place in python/hipgrad
    python -m tools.build TARGET    a copy of the package in build/TARGET, for PYTHONPATH

Headers take most of a small file's time, so several files are compiled as one unit (a unity build).
Host objects are shared between the GPU targets, and kernel objects between PyTorch releases.
"""

import argparse
import functools
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections import Counter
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
KERNELS = {*CSRC.glob("hip/*/*.hip")}
_DEVICE_QUERY = CSRC / "hip/platform/runtime.hip"  # The emulator has its own.
_MOST_UNITS = 5  # Each costs about 4 seconds of headers, but fewer leave more cores idle.
COMMON_FLAGS = ["-std=c++20", f"-I{CSRC}"]
PLAIN_FLAGS = ["-O2", "-fPIC", "-fvisibility=hidden", "-Wall"]
TORCH_FLAGS = [
    # PyTorch's templates take half as long again at -O2, which saves a call under a microsecond.
    "-O1",
    *(
        f"-isystem{path}"
        for path in [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    ),
    "-DAT_PER_OPERATOR_HEADERS",
    "-DNDEBUG",  # as in PyTorch's own build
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


def units_of(sources: Iterable[Path]) -> list[list[Path]]:
    """Deals kernels or plans into units.

    Each folder has its own namespace. So private names can clash only in a folder that has more
    files than there are units.
    """
    ordered = sorted(sources)
    count = min(max(Counter(source.parent for source in ordered).values()), _MOST_UNITS)
    return [ordered[first::count] for first in range(count)]


def _write_graph(graph: ninja.Writer, tools: Toolchain, folder: Path, coverage: bool) -> None:
    graph.rule("compile", "$command_line -MD -MF $out.d -c $in -o $out", "$out", depfile="$out.d")
    graph.rule("link", f"{CXX} -shared $in -o $out $libraries", "$out")
    objects: list[str] = []

    def add(sources: Iterable[Path], output: Path, command: list[str]) -> None:
        """Compiles the sources as one unit."""
        *others, last = sorted(sources)
        included = [argument for other in others for argument in ("-include", str(other))]
        line = ninja.escape(shlex.join([*command, *COMMON_FLAGS, *included]))
        objects.append(f"{output}.o")
        graph.build(objects[-1], "compile", str(last), variables={"command_line": line})

    def add_units(sources: Iterable[Path], prefix: Path, command: list[str]) -> None:
        for index, unit in enumerate(units_of(sources)):
            add(unit, Path(f"{prefix}{index}"), command)

    def link(product: str, inputs: list[str], libraries: list[str]) -> None:
        variables = {"libraries": shlex.join(libraries)}
        graph.build(str(folder / product), "link", inputs, variables=variables)

    host = [CXX, *PLAIN_FLAGS, *TORCH_FLAGS, *CXXFLAGS, *["-O0", "--coverage"] * coverage]
    release = Path(f"torch-{torch.__version__}")
    host_folder = folder / release if coverage else release
    operators = {CSRC / "module.cpp", *CSRC.glob("*/*.cpp")}
    if tools.target == "cpu":
        for_gpus = {*CSRC.glob("*/gpu.cpp"), *CSRC.glob("*/routes.cpp")}
        add(operators - for_gpus, host_folder / "cpu_operators", host)
    else:
        add(operators, host_folder / "operators", host)
    add([CSRC / "target.cpp"], folder / release / "target", host + target_flags(tools))

    ccache = ["ccache"] if shutil.which("ccache") else []
    plain = [*ccache, CXX, *PLAIN_FLAGS]
    platform = set(CSRC.glob("hip/platform/*.cpp"))
    add(platform, Path("plans/platform"), plain)
    runtime = objects[-1:]
    if tools.target != "cpu":
        add_units({*CSRC.glob("hip/*/*.cpp")} - platform, Path("plans/plans"), plain)
        kernel_folder = Path(folder.name.removesuffix("-coverage"))
        kernels = KERNELS
        if tools.emulated:
            matrix_kernels = set(filter(has_matrix_tiles, kernels))
            alike = EMULATED[tools.target]
            shared = toolchain(alike, sanitize=folder.name.endswith("sanitized"))
            shared_folder = Path(kernel_folder.name.replace(tools.target, alike))
            others = kernels - matrix_kernels - {_DEVICE_QUERY}
            add_units(others, shared_folder / "shared", ccache + shared.compile)
            kernels = matrix_kernels
            for source in sorted(ROOT.glob("tests/emulator/**/*.cpp")):
                add([source], kernel_folder / source.relative_to(ROOT), ccache + tools.compile)
                runtime.append(objects[-1])
        add_units(kernels, kernel_folder / "kernels", ccache + tools.compile)

    libraries = [f"-L{path}" for path in cpp_extension.library_paths()]
    libraries += ["-lc10", "-ltorch_cpu", "-ltorch_python", *tools.link, *["--coverage"] * coverage]
    link(LIBRARY, objects, libraries)

    if tools.target != "cpu":
        example = [ROOT / "tests/engine/example.hip", *[_DEVICE_QUERY] * (not tools.emulated)]
        add(example, kernel_folder / "example", tools.compile)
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
    parser.add_argument("--coverage", action="store_true", help="count the host code's branches")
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
