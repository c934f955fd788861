"""Chooses a target, and says how its kernels are compiled and linked."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
CXX = os.environ.get("CXX", "c++")
AMD_ARCHITECTURES = ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
NVIDIA_ARCHITECTURES = ["8.0", "9.0+PTX"]
EMULATED = ["emulate-gfx942", "emulate-gfx1100", "emulate-gfx1201"]
TARGETS = ["rocm", "cuda", "cpu", *EMULATED]
# Where tools/amd_toolchain.sh puts clang and the HIP runtime.
AMD_TOOLCHAIN = Path(
    os.environ.get("HIPGRAD_AMD_TOOLCHAIN", ROOT / "build/amd-toolchain")
).resolve()
TORCH_DIR = Path(torch.__file__).parent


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


def _find(program: str, *homes: str | None) -> Path | None:
    folders = [f"{home}/bin" for home in homes[:-1] if home]
    path = os.pathsep.join([*folders, os.environ.get("PATH", ""), f"{homes[-1]}/bin"])
    found = shutil.which(program, path=path)
    return Path(found).resolve() if found else None


def _nvcc() -> Path | None:
    return _find("nvcc", os.environ.get("CUDA_HOME"), "/usr/local/cuda")


def _hipcc() -> Path | None:
    return _find("hipcc", os.environ.get("ROCM_PATH"), "/opt/rocm")


def _listed(variable: str) -> list[str]:
    return re.findall(r"[^;, ]+", os.environ.get(variable, ""))


def _gpus() -> list["torch._C._CudaDeviceProperties"]:
    return [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]


def _cuda() -> Toolchain:
    nvcc = _nvcc()
    if nvcc is None:
        raise SystemExit("hipgrad: the cuda target needs nvcc: put it on PATH, or set CUDA_HOME")
    present = sorted({f"{gpu.major}.{gpu.minor}" for gpu in _gpus()}) if torch.version.cuda else []
    architectures = _listed("TORCH_CUDA_ARCH_LIST") or present or NVIDIA_ARCHITECTURES
    command = [str(nvcc), "-x", "cu", "-O3", "--expt-relaxed-constexpr"]
    command += ["-Xcompiler=-fPIC,-fvisibility=hidden"]
    for architecture in architectures:
        parts = re.fullmatch(r"(\d+)\.(\d[a-z]?)(\+PTX)?", architecture)
        if not parts or int(parts[1]) < 8:
            raise SystemExit(
                f"hipgrad: cannot build for NVIDIA architecture {architecture}: "
                "TORCH_CUDA_ARCH_LIST takes numbers from 8.0 up, as in '8.0;9.0+PTX'"
            )
        number = parts[1] + parts[2]
        exact = "90a" if number == "90" else number  # which has Hopper's own matrix instructions
        command.append(f"-gencode=arch=compute_{exact},code=sm_{exact}")
        if parts[3]:
            command.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    # A build that knows Hopper launches clusters on it and on newer cards, which older PTX lacks.
    older = [name for name in architectures if name.startswith("8.")]
    if older != architectures and any("+PTX" in name for name in older):
        command.append("-gencode=arch=compute_90,code=compute_90")
    # The nvcc on PATH may be a script, far from its toolkit.
    steps = subprocess.check_output(
        [nvcc, "--dryrun", "any.o"], stderr=subprocess.STDOUT, text=True
    )
    top = re.findall(r"^#\$ TOP=(.*)", steps, re.MULTILINE)
    folders = [f"-L{home}/{name}" for home in top for name in ("lib64", "lib")]
    # A static runtime shares the driver's context with PyTorch's, whatever version that is.
    link = [*folders, "-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"]
    return Toolchain("cuda", architectures, command, link)


def _rocm() -> Toolchain:
    present = {gpu.gcnArchName.split(":")[0] for gpu in _gpus()} if torch.version.hip else set()
    architectures = _listed("PYTORCH_ROCM_ARCH") or sorted(present) or AMD_ARCHITECTURES
    if hipcc := _hipcc():
        command, runtime = [str(hipcc)], hipcc.parent.parent / "lib"
    else:
        subprocess.run(["bash", ROOT / "tools/amd_toolchain.sh", AMD_TOOLCHAIN], check=True)
        runtime = AMD_TOOLCHAIN / "clang/lib"
        command = [
            str(AMD_TOOLCHAIN / "clang/bin/clang++-20"),
            "--target=x86_64-linux-gnu",
            "--hip-version=6.2.0",
            f"--rocm-path={AMD_TOOLCHAIN / 'hip'}",
            f"--rocm-device-lib-path={runtime / 'amdgcn/bitcode'}",
        ]
    command += ["-x", "hip", "-O3", "-fPIC", "-fvisibility=hidden"]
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
    command += [f"--offload-arch={architecture}" for architecture in architectures]
    # A process must hold one HIP runtime: PyTorch's own, where it ships one.
    if (TORCH_DIR / "lib/libamdhip64.so").exists():
        runtime = TORCH_DIR / "lib"
    link = [f"-L{runtime}", f"-Wl,-rpath,{runtime}", "-lamdhip64"]
    return Toolchain("rocm", architectures, command, link)


def _emulator(target: str, sanitize: bool) -> Toolchain:
    architecture = target.removeprefix("emulate-")
    command = [CXX, "-x", "c++", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
    command += ["-Wall", "-Wno-unknown-pragmas", "-Wno-maybe-uninitialized", "-DHIPGRAD_EMULATED"]
    command += [f"-I{ROOT / 'tests/emulator'}", f"-D__{architecture}__"]
    command += [f"-D__{architecture[:-2].upper()}__", "-Wno-psabi"]
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if sanitize else []
    return Toolchain(target, [architecture], command + sanitizers, sanitizers)


def default_target() -> str:
    """HIPGRAD_TARGET, else the GPU that PyTorch was built for if its compiler is there."""
    if target := os.environ.get("HIPGRAD_TARGET"):
        return target
    if torch.version.hip and _hipcc():
        return "rocm"
    return "cuda" if torch.version.cuda and _nvcc() else "cpu"


def toolchain(target: str, *, sanitize: bool = False) -> Toolchain:
    """The toolchain of one of TARGETS. `sanitize` applies to the emulated ones."""
    if target not in TARGETS:
        raise SystemExit(f"hipgrad: the target must be one of {TARGETS}, but is {target!r}")
    if target in EMULATED:
        return _emulator(target, sanitize)
    return _cuda() if target == "cuda" else _rocm() if target == "rocm" else Toolchain("cpu")
