"""Prints each AMD kernel's registers, LDS and scratch, and fails if one spills.

It also fails if the products lack their matrix instructions.

It reads the code objects that `python -m tools.build rocm` left inside the object files.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools.build import MATRIX_KERNELS
from tools.toolchain import ROOT, toolchain

_COLUMNS = ["vgpr_count", "sgpr_count", "group_segment_fixed_size", "private_segment_fixed_size"]
_MATRIX_INSTRUCTIONS = {"v_mfma_": r"gfx9(08|0a|4.|50)", "v_wmma_": r"gfx1(10.|15.|20.)"}


def _output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def _code_objects(llvm: Path, architectures: list[str]) -> Iterator[tuple[Path, str, Path]]:
    with tempfile.TemporaryDirectory() as folder:
        bundle, code = Path(folder, "bundle"), Path(folder, "code")
        for source in sorted({*ROOT.glob("csrc/hip/*/*.hip")} - {*ROOT.glob("*/*/platform/*")}):
            built = f"{ROOT / 'build/rocm' / source.relative_to(ROOT)}.o"
            _output(llvm / "llvm-objcopy", f"--dump-section=.hip_fatbin={bundle}", built, code)
            for architecture in architectures:
                _output(
                    llvm / "clang-offload-bundler",
                    *("--unbundle", "--type=o", f"--input={bundle}", f"--output={code}"),
                    f"--targets=hipv4-amdgcn-amd-amdhsa--{architecture}",
                )
                yield source, architecture, code


def _kernels(llvm: Path, code_object: Path) -> Iterator[dict[str, str]]:
    notes = _output(llvm / "llvm-readelf", "--notes", code_object)
    entries = re.split(r"\n  - ", notes)[1:]
    found = [dict(re.findall(r"^ {0,4}\.(\w+): +(\S+)$", e, re.MULTILINE)) for e in entries]
    kernels = [fields for fields in found if "vgpr_count" in fields]
    names = _output(llvm / "llvm-cxxfilt", *(fields["name"] for fields in kernels)).splitlines()
    for fields, name in zip(kernels, names, strict=True):
        short = re.sub(r"void |\w+::|\(anonymous namespace\)::|\(hipgrad::hip::Slice.*", "", name)
        yield fields | {"name": short, "mangled": fields["name"]}


def _main() -> None:
    tools = toolchain("rocm")
    folder = Path(tools.compile[0]).parent
    llvm = folder if (folder / "llvm-readelf").exists() else folder.parent / "llvm/bin"
    print(f"{'':8}{'VGPRs':>8}{'SGPRs':>8}{'LDS':>8}{'scratch':>8}  kernel")
    faults, count = [], 0
    for source, architecture, code_object in _code_objects(llvm, tools.architectures):
        code = _output(llvm / "llvm-objdump", "-d", code_object)
        # By the machine code: a kernel may reserve a few bytes of scratch and never touch them.
        bodies = dict(
            re.findall(r"^\w+ <(\w+)>:\n(.*?)(?:\n\n|\Z)", code, re.MULTILINE | re.DOTALL)
        )
        for instruction, names in _MATRIX_INSTRUCTIONS.items():
            expected = source in MATRIX_KERNELS and re.fullmatch(names, architecture)
            if expected and instruction not in code:
                faults.append(f"{source.name} has no {instruction} instruction on {architecture}")
        for kernel in _kernels(llvm, code_object):
            count += 1
            print(
                f"{architecture:8}{''.join(f'{kernel[c]:>8}' for c in _COLUMNS)}  {kernel['name']}"
            )
            if re.search(r"(scratch|buffer)_(load|store)", bodies[kernel["mangled"]]):
                faults.append(f"{kernel['name']} spills on {architecture}")
    if faults or count == 0:
        raise SystemExit("\n".join(faults) or "found no kernels")
    print(f"{count} kernels, and none spills")


if __name__ == "__main__":
    _main()
