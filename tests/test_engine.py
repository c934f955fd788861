"""The tile engine's hooks, through the kernel of tests/engine/example.hip."""

import ctypes
import itertools

import pytest
import torch

import hipgrad
from support import DEVICE, EMULATED, TARGET

pytestmark = pytest.mark.kernels


def test_the_engine_feeds_a_tile_to_further_products_and_keeps_row_state():
    """Small integers make every sum exact. This is one test, so that one worker builds."""
    build = pytest.importorskip("tools.build", reason="needs the source tree")
    example = ctypes.CDLL(str(build.build(TARGET, product=build.ENGINE_EXAMPLE)))
    built = " ".join(hipgrad.build_info()["architectures"]).encode()
    sides = {torch.float16: 128, torch.float32: 64}
    for dtype, tiles, reverse in itertools.product(sides, [1, 2, 5], {False, EMULATED}):
        if EMULATED:
            example.emulator_configure(False, reverse)
        side = sides[dtype]
        a, b = (torch.randint(-3, 4, (n, 64)).to(DEVICE, dtype) for n in (side, tiles * side))
        shapes = [(side, side), a.shape, b.shape]
        largest, of_rows, of_columns = (torch.empty(shape, device=DEVICE) for shape in shapes)
        arrays = [ctypes.c_void_p(x.data_ptr()) for x in (a, b, largest, of_rows, of_columns)]
        example.run_example(built, side, tiles, *arrays)
        scores = a.double() @ b.double().T
        assert torch.equal(largest.amax(1).double(), scores.abs().amax(1))
        assert torch.equal(of_rows.double(), scores @ b.double())
        assert torch.equal(of_columns.double(), scores.T @ a.double())
