"""Chooses a target, and says how its kernels are compiled and linked."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tools import compilers, emulated_ptx

ROOT = Path(__file__).resolve().parent.parent
CXX = os.environ.get("CXX", "c++")
CXXFLAGS = shlex.split(os.environ.get("CXXFLAGS", ""))
AMD_ARCHITECTURES = ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
NVIDIA_ARCHITECTURES = ["8.0", "9.0+PTX"]
# Each emulated target, and the one whose kernels it shares where they use no matrix instruction.
EMULATED = {
    f"emulate-{name}": f"emulate-{names[0]}"
    for names in (
        ["gfx942", "gfx950", "gfx906"],
        ["gfx1100", "gfx1201", "gfx1030"],
        ["sm90", "sm89"],
    )
    for name in names
}
TARGETS = ["rocm", "cuda", "cpu", *EMULATED]
# Where tools/amd_toolchain.sh puts clang and the HIP runtime.
AMD_TOOLCHAIN = Path(
    os.environ.get("HIPGRAD_AMD_TOOLCHAIN", ROOT / "build/amd-toolchain")
).resolve()
AMD_HEADER_FLAGS = ["--hip-version=7.1.0", f"--rocm-path={AMD_TOOLCHAIN / 'hip-7.1'}"]
MEMORY_MAP = Path("/proc/self/maps")

_OR_CPU = "For a build without GPU kernels, set HIPGRAD_TARGET=cpu."
_NO_COMPILER = {
    "cuda": "hipgrad: GPU kernels for this PyTorch need nvcc. Install the CUDA toolkit, and put "
    f"nvcc on PATH or set CUDA_HOME. {_OR_CPU}",
    "rocm": "hipgrad: GPU kernels for this PyTorch need amdclang++ or hipcc. Install ROCm's "
    f"development packages, and put either on PATH or set ROCM_HOME. {_OR_CPU}",
}


@dataclass
class Toolchain:
    """What differs between targets."""

    target: str
    architectures: list[str] = field(default_factory=list)
    compile: list[str] = field(default_factory=list)  # the command for a .hip file
    link: list[str] = field(default_factory=list)

    @property
    def emulated(self) -> bool:
        """Whether the kernels run on the host."""
        return self.target in EMULATED


def _listed(variable: str) -> list[str]:
    return re.findall(r"[^;, ]+", os.environ.get(variable, ""))


def _gpus() -> list["torch._C._CudaDeviceProperties"]:
    return [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]


def _nvidia_architectures() -> list[re.Match[str]]:
    """Each as (major, minor, "+PTX"), without the cards that lack asynchronous copies."""
    present = sorted({f"{gpu.major}.{gpu.minor}" for gpu in _gpus()}) if torch.version.cuda else []
    usable = []
    for name in _listed("TORCH_CUDA_ARCH_LIST") or present or NVIDIA_ARCHITECTURES:
        parts = re.fullmatch(r"(\d+)\.(\d[a-z]?)(\+PTX)?", name)
        if not parts:
            raise SystemExit(
                f"hipgrad: cannot read the NVIDIA architecture {name!r}: "
                "TORCH_CUDA_ARCH_LIST takes numbers, as in '8.0;9.0+PTX'"
            )
        if int(parts[1]) >= 8:
            usable.append(parts)
        else:
            print(f"hipgrad: warning: leaving out {name}, which is older than 8.0", file=sys.stderr)
    if not usable:
        raise SystemExit(f"hipgrad: NVIDIA cards need compute capability 8.0 or newer. {_OR_CPU}")
    return usable


def _cuda() -> Toolchain:
    nvcc = compilers.nvcc()
    if nvcc is None:
        raise SystemExit(_NO_COMPILER["cuda"])
    if compilers.is_newer_than_pytorch(nvcc):
        raise SystemExit(
            f"hipgrad: {nvcc} is of a later major release than PyTorch's CUDA "
            f"{torch.version.cuda}, and its code may not run on your driver. Set CUDA_HOME to a "
            f"toolkit of PyTorch's release, or install a PyTorch for this one. {_OR_CPU}"
        )
    wanted = _nvidia_architectures()
    architectures = [parts[0] for parts in wanted]
    # nvcc's -O is for the launchers. It always optimises kernels fully.
    command = [str(nvcc), "-x", "cu", "-O1", "--expt-relaxed-constexpr"]
    command += ["-Xcompiler=-fPIC,-fvisibility=hidden"]
    # PTX is still checked against its architecture, and the driver assembles it when it is loaded.
    code = "compute" if os.environ.get("HIPGRAD_PTX_ONLY") == "1" else "sm"
    for parts in wanted:
        number = parts[1] + parts[2]
        exact = "90a" if number == "90" else number  # which has Hopper's own matrix instructions
        command.append(f"-gencode=arch=compute_{exact},code={code}_{exact}")
        if parts[3]:
            command.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    # The nvcc on PATH may be a script, far from its toolkit.
    steps = subprocess.check_output(
        [nvcc, "--dryrun", "any.o"], stderr=subprocess.STDOUT, text=True
    )
    top = re.findall(r"^#\$ TOP=(.*)", steps, re.MULTILINE)
    folders = [f"-L{home}/{name}" for home in top for name in ("lib64", "lib")]
    # A static runtime shares the driver's context with PyTorch's, whatever version that is.
    link = [*folders, "-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"]
    return Toolchain("cuda", architectures, command, link)


def _hip_runtime_flags(compiler_libraries: Path) -> list[str]:
    """Links the HIP runtime that PyTorch has loaded, since a process must hold only one.

    That may be a file with a version in its name, far from the compiler. The compiler's own
    runtime serves a PyTorch that has loaded none.
    """
    loaded = re.search(r"/.*/libamdhip64[^/\n]*$", MEMORY_MAP.read_text(), re.MULTILINE)
    folder = Path(loaded[0]).parent if loaded else compiler_libraries
    return [f"-L{folder}", f"-Wl,-rpath,{folder}", loaded[0] if loaded else "-lamdhip64"]


def _amd_architectures() -> list[str]:
    """The library compares them with a card's name, so each has to be one, or a generic target."""
    present = {gpu.gcnArchName.split(":")[0] for gpu in _gpus()} if torch.version.hip else set()
    architectures = _listed("PYTORCH_ROCM_ARCH") or sorted(present) or AMD_ARCHITECTURES
    if unknown := [name for name in architectures if not name.startswith("gfx")]:
        raise SystemExit(
            f"hipgrad: cannot read the AMD architecture {unknown[0]!r}: "
            "PYTORCH_ROCM_ARCH takes names such as 'gfx942;gfx11-generic'"
        )
    return architectures


def _rocm() -> Toolchain:
    architectures = _amd_architectures()
    if compiler := compilers.hip_compiler():
        command, runtime = compilers.hip_command(compiler), compilers.rocm_home(compiler) / "lib"
    else:
        subprocess.run(["bash", ROOT / "tools/amd_toolchain.sh", AMD_TOOLCHAIN], check=True)
        runtime = AMD_TOOLCHAIN / "clang/lib"
        command = [
            str(AMD_TOOLCHAIN / "clang/bin/clang++-20"),
            "--target=x86_64-linux-gnu",
            *AMD_HEADER_FLAGS,
            f"--rocm-device-lib-path={runtime / 'amdgcn/bitcode'}",
        ]
    # -O3 gives kernels of the same size and registers, and takes longer.
    command += ["-x", "hip", "-O2", "-fPIC", "-fvisibility=hidden"]
    command += ["-Xarch_host", "-O0"] * ("-O0" in CXXFLAGS)  # clang refuses other levels there
    # Where LDS allows fewer waves than a launch bound asks for, `make amd` reports them.
    command.append("-Wno-pass-failed")
    # A call, or an argument with over 300 uses, would put a kernel's arguments in scratch memory.
    # So would a loop left rolled, or branches joined, for an array in registers.
    for option in (
        "amdgpu-early-inline-all=true",
        "amdgpu-function-calls=false",
        "pragma-unroll-threshold=1000000",
        "simplifycfg-sink-common=false",
        "instcombine-max-copied-from-constant-users=100000",
    ):
        command += ["-mllvm", f"-{option}"]
    if any("generic" in name for name in architectures):
        command.append("-mcode-object-version=6")  # which is the first to have generic targets
    command += [f"--offload-arch={architecture}" for architecture in architectures]
    return Toolchain("rocm", architectures, command, _hip_runtime_flags(runtime))


def _emulator(target: str, sanitize: bool) -> Toolchain:
    architecture = target.removeprefix("emulate-")
    command = [CXX, "-x", "c++", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
    command += ["-Wall", "-Wno-unknown-pragmas", "-Wno-maybe-uninitialized"]
    command += ["-Wno-psabi", f"-I{ROOT / 'tests/emulator'}"]
    if architecture.startswith("sm"):
        number, headers = int(architecture[2:]), ROOT / "build/emulator"
        emulated_ptx.write_headers(ROOT / "csrc", headers)
        command += [f"-I{headers}", "-include", "cuda_runtime.h"]
        command += [f"-D__CUDA_ARCH{list_}__={10 * number}" for list_ in ("", "_LIST")]
        command += ["-D__CUDA_ARCH_FEAT_SM90_ALL"] * (number == 90)
        architecture = str(number / 10)
    else:
        command += [f"-D__{architecture}__", f"-D__{architecture[:-2].upper()}__"]
    command.append(f'-DHIPGRAD_EMULATED="{architecture}"')
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if sanitize else []
    return Toolchain(target, [architecture], command + sanitizers, sanitizers)


def default_target(*, cpu_will_do: bool = False) -> str:
    """HIPGRAD_TARGET, else the GPU that PyTorch was built for.

    If that GPU's compiler is missing, it stops, unless `cpu_will_do`.
    """
    if target := os.environ.get("HIPGRAD_TARGET"):
        return target
    if not (torch.version.hip or torch.version.cuda):
        return "cpu"
    target = "rocm" if torch.version.hip else "cuda"
    compiler = compilers.hip_compiler() if torch.version.hip else compilers.nvcc()
    if compiler is None and not cpu_will_do:
        raise SystemExit(_NO_COMPILER[target])
    return target if compiler else "cpu"


def toolchain(target: str, *, sanitize: bool = False) -> Toolchain:
    """The toolchain of one of TARGETS. `sanitize` applies to the emulated ones."""
    if target not in TARGETS:
        raise SystemExit(f"hipgrad: the target must be one of {TARGETS}, but is {target!r}")
    if target in EMULATED:
        return _emulator(target, sanitize)
    return _cuda() if target == "cuda" else _rocm() if target == "rocm" else Toolchain("cpu")
