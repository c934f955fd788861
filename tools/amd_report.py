"""Prints each AMD kernel's resources, and fails where the machine code passes one of our bounds.

It reads the code objects that `python -m tools.build rocm` left inside the object files. The bounds
on speed are for gfx942. docs/amd.md explains them.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tabulate import tabulate

from tools.amd_code import Kernel, kernels_of, output
from tools.build import KERNELS, has_matrix_tiles, units_of
from tools.toolchain import ROOT, toolchain

_COLUMNS = {
    "VGPRs": "vgpr_count",
    "SGPRs": "sgpr_count",
    "spilled": "sgpr_spill_count",
    "LDS": "group_segment_fixed_size",
}
_MATRIX_INSTRUCTIONS = {"v_mfma_": r"gfx9(08|0a|42|50|-4-)", "v_wmma_": r"gfx1(10|15|20|[12]-)"}
_TUNED = "gfx942"
_LEAST_WAVES = 8
_EXCUSE = f"fewer than {_LEAST_WAVES} waves"  # A kernel's file says why, in a comment with this.
_LARGE_HALF_PRODUCT = r"gemm_tiles_kernel<(Half|BFloat16), \(Size\)1"  # Size::kMedium


def _read(llvm: Path, architecture: str) -> Iterator[tuple[Kernel, bool]]:
    """Each kernel, and whether the host code launches it under the name that it has."""
    with tempfile.TemporaryDirectory() as folder:
        bundle, host, code = (Path(folder, name) for name in ("bundle", "host", "code"))
        for index, sources in enumerate(units_of(KERNELS)):
            built = ROOT / f"build/rocm/kernels{index}.o"
            output(llvm / "llvm-objcopy", f"--dump-section=.hip_fatbin={bundle}", built, host)
            output(
                llvm / "clang-offload-bundler",
                *("--unbundle", "--type=o", f"--input={bundle}", f"--output={code}"),
                f"--targets=hipv4-amdgcn-amd-amdhsa--{architecture}",
            )
            names = host.read_bytes().replace(bundle.read_bytes(), b"")
            for kernel in kernels_of(llvm, code, sources):
                yield kernel, kernel.fields["name"].encode() in names


def _row(kernel: Kernel, architecture: str) -> list[str]:
    cells = [kernel.fields[field] for field in _COLUMNS.values()] + [""] * 3
    if architecture == _TUNED:
        cells[-3] = str(kernel.waves_on_a_unit())
        if (loop := kernel.main_loop).products:
            cells[-2] = f"{loop.loads_for_each_wait:.1f}"
            cells[-1] = f"{loop.vector_instructions / loop.products:.1f}"
    return [architecture, *cells, kernel.name]


def _faults_of_any(kernel: Kernel, architecture: str, is_launched: bool) -> Iterator[str]:
    if not is_launched:
        yield "has another name on the host: its signature depends on the architecture"
    if kernel.uses_scratch:
        yield "uses scratch memory"
    if kernel.barriers_without_wait:
        yield "can reach a barrier with an access to LDS under way"
    for instruction, names in _MATRIX_INSTRUCTIONS.items():
        # RDNA has no matrix instruction for float32 and float64, and gfx908 none for float64.
        # The boxes of a product also have a version in which threads multiply. RDNA's matrix
        # instructions are too inexact for the parts of float32, and for the gram keys.
        # The sums' terms need only a tile's layout, and their kernels for WGMMA are empty.
        for_halves = has_matrix_tiles(kernel.source) and not re.search(
            r"<float, \(Size|<double|gemm_boxes_kernel<\w+, false|point_terms|sum_tiles.*, true>",
            kernel.name,
        )
        needs_exact_sums = re.search("(gemm_parts|gram_keys|sum_tiles)_kernel", kernel.name)
        for_halves &= not (instruction == "v_wmma_" and needs_exact_sums)
        if for_halves and re.match(names, architecture) and instruction not in kernel.disassembly:
            yield f"has no {instruction} instruction"
    if architecture == _TUNED and kernel.main_loop.scalar_spills:
        yield "spills SGPRs in its main loop"


def _counts(kernels: list[Kernel]) -> Iterator[tuple[str, float, bool]]:
    """Each figure over all kernels, and whether it is within its bound."""
    matrix = [kernel.code for kernel in kernels if kernel.code.products]
    wide_loads = sum(code.count("(global|flat)_load_dwordx4") for code in matrix)
    alone = sum(code.lone_wide_loads for code in matrix) / wide_loads
    yield "share of matrix kernels' 16-byte loads that are waited for alone", alone, alone <= 0.1
    products = sum(code.products for code in matrix)
    narrow = sum(code.count("ds_read_u16") for code in matrix) / products
    yield "two-byte LDS reads for each MFMA", narrow, narrow <= 0.25

    loops = [k.main_loop for k in kernels if re.match(_LARGE_HALF_PRODUCT, k.name)]
    vector = max(loop.vector_instructions / loop.products for loop in loops)
    yield "vector instructions for each MFMA of the large half-type product", vector, vector <= 4
    covered = min(loop.products_during_loads / loop.products for loop in loops)
    yield "share of those MFMAs that run while its loads are in flight", covered, covered == 1

    dpp = sum(kernel.code.count(r"v_\w+_dpp") for kernel in kernels)
    others = sum(kernel.code.count("ds_b?permute|ds_swizzle") for kernel in kernels)
    yield "share of lane exchanges that are DPP", dpp / (dpp + others), dpp >= others


def _sparse_launches(kernels: list[Kernel]) -> Iterator[tuple[str, bool]]:
    """The named rows' launches with few waves on a compute unit, and whether each is explained."""
    target = f"emulate-{_TUNED}"
    subprocess.run([sys.executable, "-m", "tools.build", target], cwd=ROOT, check=True)
    rows = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/launches.py"],
        env=os.environ | {"PYTHONPATH": str(ROOT / "build" / target)},
    )
    by_name = {kernel.name.replace(" ", ""): kernel for kernel in kernels}
    for row, launches in json.loads(rows).items():
        for launch in launches:
            kernel = by_name[launch["kernel"].replace(" ", "")]
            waves = kernel.waves_on_a_unit(launch["threads"], launch["shared_bytes"])
            if waves < _LEAST_WAVES:
                comments = re.sub(r"\s*\n\s*//", "", kernel.source.read_text())
                yield f"{kernel.name} has {waves} waves on a unit for {row}", _EXCUSE in comments


def _main() -> None:
    tools = toolchain("rocm")
    llvm = Path(output(tools.compile[0], "-print-prog-name=llvm-readelf").strip()).parent
    rows, faults, tuned = [], [], []
    for architecture in tools.architectures:
        for kernel, is_launched in _read(llvm, architecture):
            rows.append(_row(kernel, architecture))
            found = _faults_of_any(kernel, architecture, is_launched)
            faults += [f"{kernel.name} on {architecture} {fault}" for fault in found]
            tuned += [kernel] * (architecture == _TUNED)
    headers = ["", *_COLUMNS, "waves", "per wait", "per MFMA", "kernel"]
    print(tabulate(rows, headers, "plain", floatfmt=".1f"))
    if _TUNED in tools.architectures:
        counts = [(f"{name}: {figure:.2f}", within) for name, figure, within in _counts(tuned)]
        for finding, is_allowed in [*counts, *dict(_sparse_launches(tuned)).items()]:
            print(f"{_TUNED}: {finding}")
            faults += [] if is_allowed else [finding]
    if faults:
        raise SystemExit("\n".join(["hipgrad: the AMD code passes these bounds:", *faults]))
    print("every kernel is within its bounds")


if __name__ == "__main__":
    _main()
