"""The build's choices, on mock installations, and the rules that the sources keep."""

import importlib
import os
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT), str(ROOT / "benchmarks")]

from timing import flush_bytes  # noqa: E402
from tools import build, compilers, toolchain  # noqa: E402

pytestmark = pytest.mark.no_build


def script(path, command=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with no compiler and no GPU, whose Python environment is `tmp_path`."""
    for name in (
        "HIPGRAD_TARGET",
        "CUDA_HOME",
        "CUDA_PATH",
        "ROCM_HOME",
        "ROCM_PATH",
        "TORCH_CUDA_ARCH_LIST",
        "PYTORCH_ROCM_ARCH",
    ):
        monkeypatch.delenv(name, raising=False)
    which = compilers.shutil.which

    def inside(program, path):
        return which(program, path=":".join(p for p in path.split(":") if str(tmp_path) in p))

    monkeypatch.setattr(compilers.shutil, "which", inside)
    monkeypatch.setattr(compilers.sysconfig, "get_path", lambda name: str(tmp_path / "bin"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site-packages")])
    monkeypatch.setattr(toolchain, "_gpus", list)
    monkeypatch.setattr(toolchain, "MEMORY_MAP", tmp_path / "maps")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    return tmp_path


# Where hipcc is, and the HIP runtime that PyTorch loads.
ROCM_LAYOUTS = {
    "wheel-up-to-7.2": ("rocm", "site-packages/torch/lib/libamdhip64.so"),
    "wheel-from-7.14": (
        "site-packages/_rocm_sdk_core",
        "site-packages/_rocm_sdk_core/lib/libamdhip64.so.7",
    ),
    "image": ("rocm", "rocm/lib/libamdhip64.so.7.1.70100"),
    "commit-in-the-name": ("rocm", "rocm/lib/libamdhip64.so.7.2.25493-a9a80e791"),
    "folder-with-a-space": ("rocm", "my env/torch/lib/libamdhip64.so"),
}


@pytest.mark.parametrize("layout", ROCM_LAYOUTS)
def test_links_the_hip_runtime_that_pytorch_loaded(layout, machine, monkeypatch):
    home, runtime = (machine / path for path in ROCM_LAYOUTS[layout])
    script(home / "bin/hipcc")
    if home.name == "rocm":
        monkeypatch.setenv("ROCM_PATH", str(home))
    monkeypatch.setattr(torch.version, "hip", "7.1")
    mapped = ["/usr/lib/libc.so.6", runtime, "[stack]"]
    (machine / "maps").write_text(
        "".join(f"7f00-7f01 r-xp 00000000 08:01 42    {m}\n" for m in mapped)
    )
    tools = toolchain.toolchain(toolchain.default_target())
    assert tools.compile[0] == str(home / "bin/hipcc")
    assert {str(runtime), f"-Wl,-rpath,{runtime.parent}"} <= set(tools.link)
    assert "-lamdhip64" not in tools.link


def test_the_order_in_which_hip_compilers_are_tried(machine, monkeypatch):
    monkeypatch.setenv("ROCM_HOME", str(machine / "home"))
    monkeypatch.setenv("ROCM_PATH", str(machine / "path"))
    for name in reversed(
        [
            "home/lib/llvm/bin/amdclang++",
            "home/bin/hipcc",
            "path/bin/amdclang++",
            "site-packages/_rocm_sdk_core/lib/llvm/bin/amdclang++",
            "site-packages/_rocm_sdk_core/bin/hipcc",
            "bin/amdclang++",
            "bin/hipcc",
        ]
    ):
        script(machine / name)
        importlib.invalidate_caches()
        assert compilers.hip_compiler() == machine / name


def test_amdclang_keeps_its_name_and_is_told_its_installation(machine):
    llvm = machine / "rocm/lib/llvm"
    script(llvm / "bin/amdllvm")
    for folder in (machine / "bin", machine / "rocm/include/hip", llvm / "amdgcn/bitcode"):
        folder.mkdir(parents=True)
    (machine / "bin/amdclang++").symlink_to(llvm / "bin/amdllvm")
    assert compilers.hip_command(compilers.hip_compiler()) == [
        str(machine / "bin/amdclang++"),
        f"--rocm-path={machine / 'rocm'}",
        f"--rocm-device-lib-path={llvm / 'amdgcn/bitcode'}",
    ]


def test_an_amd_architecture_must_be_a_name(machine, monkeypatch):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx90a:xnack+;native")
    with pytest.raises(SystemExit, match="'native'"):
        toolchain.toolchain("rocm")


def test_links_the_compilers_hip_runtime_if_pytorch_has_none(machine):
    script(machine / "bin/hipcc")
    (machine / "maps").touch()
    assert {f"-L{machine / 'lib'}", "-lamdhip64"} <= set(toolchain.toolchain("rocm").link)


@pytest.mark.parametrize(("platform", "compiler"), [("cuda", "nvcc"), ("hip", "amdclang")])
def test_a_gpu_pytorch_without_a_compiler_stops(platform, compiler, machine, monkeypatch):
    assert toolchain.default_target() == "cpu"
    monkeypatch.setattr(torch.version, platform, "1.0")
    with pytest.raises(SystemExit, match=f"need {compiler}.*HIPGRAD_TARGET=cpu"):
        toolchain.default_target()
    monkeypatch.setenv("HIPGRAD_TARGET", "cpu")
    assert toolchain.default_target() == "cpu"


def test_old_nvidia_cards_are_left_out_with_a_warning(machine, monkeypatch, capsys):
    script(machine / "bin/nvcc", "echo release 12.8")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5 8.0 8.6 9.0 10.0 12.0+PTX")
    assert toolchain.toolchain("cuda").architectures == ["8.0", "8.6", "9.0", "10.0", "12.0+PTX"]
    assert "leaving out 7.5" in capsys.readouterr().err
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    with pytest.raises(SystemExit, match=r"8\.0 or newer"):
        toolchain.toolchain("cuda")


@pytest.mark.parametrize(("ptx_only", "code"), [("", "sm"), ("1", "compute")])
def test_a_build_has_machine_code_unless_only_ptx_is_wanted(ptx_only, code, machine, monkeypatch):
    script(machine / "bin/nvcc", "echo release 12.8")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setenv("HIPGRAD_PTX_ONLY", ptx_only)
    assert toolchain.toolchain("cuda").compile[-1] == f"-gencode=arch=compute_90a,code={code}_90a"


@pytest.mark.parametrize(("release", "refused"), [("11.8", False), ("12.9", False), ("13.0", True)])
def test_nvcc_may_not_be_of_a_later_major_release(release, refused, machine, monkeypatch):
    script(machine / "cuda/bin/nvcc", f"echo Cuda compilation tools, release {release}, V{release}")
    monkeypatch.setenv("CUDA_PATH", str(machine / "cuda"))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(SystemExit, match=r"CUDA 12\.8.*CUDA_HOME") if refused else nullcontext():
        assert toolchain.toolchain("cuda").compile[0] == str(machine / "cuda/bin/nvcc")


def test_finds_ninja_in_pips_isolated_environment(machine, monkeypatch, capfd):
    script(machine / "overlay/bin/ninja", "echo the isolated ninja")
    monkeypatch.setenv("PATH", str(machine / "overlay/bin"))
    monkeypatch.setattr(build.ninja, "BIN_DIR", "")
    monkeypatch.setattr(build, "ROOT", machine)
    monkeypatch.setattr(build, "_write_graph", lambda *arguments: None)
    build.build("cpu")
    assert "the isolated ninja" in capfd.readouterr().out


def test_a_new_kernel_with_matrix_tiles_is_found(tmp_path):
    for header, expected in [("hip/common/product.h", True), ("hip/common/reduce.h", False)]:
        source = tmp_path / f"{expected}.hip"
        source.write_text(f'#include <cmath>\n\n#include "{header}"\n')
        assert build.has_matrix_tiles(source) == expected


def test_requirements():
    project = (ROOT / "pyproject.toml").read_text()
    wanted = Requirement(
        re.search(r'^dependencies = \[\s*"(.*?)"', project, re.MULTILINE)[1]
    ).specifier
    assert all(version in wanted for version in ("2.10.0", "2.10.0a0+git1", "2.11.0a0+git1"))
    assert "2.9.1" not in wanted
    assert 'requires-python = ">=3.10"' in project
    # Otherwise pip would build against a PyTorch of its own choice.
    assert "torch" not in re.search(r"^requires = \[.*?\]", project, re.MULTILINE)[0]


def test_the_benchmark_flushes_twice_the_last_cache():
    assert flush_bytes("NVIDIA H100 80GB HBM3", 50 << 20) == 128 << 20
    assert flush_bytes("NVIDIA B200", 126 << 20) == 252 << 20
    assert flush_bytes("gfx942:sramecc+:xnack-", 4 << 20) == 512 << 20


@pytest.mark.parametrize(
    ("files", "forbidden", "exempt"),
    [
        # libstdc++ 14 puts an assertion in std::clamp that device code cannot call.
        ("csrc/hip/*/*.h*", r"std::clamp", None),
        ("csrc/hip/platform/*", r'#include "hip/(?!platform)', None),
        ("csrc/hip/*/*", r"check\(hipGetLastError", None),
        # On AMD, this barrier may lose its wait.
        ("csrc/hip/*/*", r"__syncthreads", "platform"),
        ("csrc/hip/*/*", r'#include [<"](ATen|c10|torch|common)/', None),
        (
            "csrc/hip/*/*",
            r"__NVCC__|__CUDA_ARCH__|__gfx|__builtin_amdgcn|asm volatile|blockIdx",
            "platform",
        ),
        (
            "csrc/*/*.*",
            r"_fw_grad|functorch|CppNode|BatchedTensorImpl|aoti_|ForDispatchKey",
            "torch_internals",
        ),
        # Beside the tile engine, only the products with A in registers order WGMMA.
        ("csrc/hip/*/*.hip", r"_wgmma(?!_parts)|wgmma_(?!parts|(consumer|producer)\.h)", None),
        (
            "csrc/hip/[!cp]*/*",
            r"(await|publish_to)_wgmma|wgmma_(batch|multiply)",
            "wgmma_consumer|tile_products",
        ),
        ("csrc/**/points/*", r'#include "(hip/)?(distance|neighbours|kernel_sums)/', None),
        ("csrc/hip/[nk]*/*", r'#include "hip/distance/(?!distance.h)', None),
        ("csrc/hip/*/*.h*", r"platform/tuning.h", "tuning.h"),  # A new tuning rebuilds no kernel.
        ("python/hipgrad/*.py", r"torch\._[A-Za-z]|\._schema|\._local_tensor", "_torch_internals"),
    ],
)
def test_layers(files, forbidden, exempt):
    paths = [path for path in ROOT.glob(files) if not (exempt and re.search(exempt, str(path)))]
    assert paths
    assert [path.name for path in paths if re.search(forbidden, path.read_text())] == []


def test_each_kernel_repeats_its_launch_bound_and_waits_first():
    text = "".join(path.read_text() for path in ROOT.glob("csrc/hip/*/*.hip"))
    kernel = r"HIPGRAD_KERNEL\(([^,]*),[^{]*?\(\s*Slice<(.*?)> slice[^{]*\{\n(.*)"
    found = re.findall(kernel, text)
    assert len(found) == text.count("HIPGRAD_KERNEL")
    for bound, repeated, first_line in found:
        assert bound.replace(" ", "") == repeated.replace(" ", "")
        assert re.search(r"slice\.wait_(for_previous_kernel|and_\w+)\(", first_line)
