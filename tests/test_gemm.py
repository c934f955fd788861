"""baddbmm and bmm."""

import contextlib
import itertools
import math
import re
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import hipgrad
from hipgrad._measure import peak_bytes, step
from hipgrad._tuning import tuned
from support import (
    BOTH,
    DEVICE,
    DTYPES,
    HALVES,
    HAS_MATRIX_CORES,
    LAYOUTS,
    any_layout,
    assert_accurate,
    assert_same_bits,
    assert_step_accurate,
    emulating,
    hessian_and_products,
    kernels_of,
    laid_out,
    limits,
    opinfo_samples,
    pairwise,
    randn,
)

ops = torch.ops.hipgrad
baddbmm = partial(hipgrad.baddbmm, algo="hip")
bmm = partial(hipgrad.bmm, algo="hip")


def check(bias, a, b, *, beta=0.5, alpha=0.25, algo="hip", grad_layout=lambda grad: grad):
    ours = partial(hipgrad.baddbmm, beta=beta, alpha=alpha, algo=algo)
    aten = partial(torch.baddbmm, beta=beta, alpha=alpha)
    # With a mean, so that the bias's sum does not cancel.
    assert_step_accurate(ours, aten, [bias, a, b], lambda grad: grad_layout(grad + 1))


def operands(b, m, n, k, dtype=torch.float32):
    return [randn(*shape, dtype=dtype) for shape in [(m, n), (b, m, k), (b, k, n)]]


def transposed(x):
    return x.mT.contiguous().mT


def forcing(strategy):
    """The tuning that gives a product and its gradients to one strategy."""
    fused = strategy in ("boxes", "small")
    return {"gemm.strategy": strategy, "gemm.gradient_strategy": strategy if fused else "separate"}


# Ragged cases (b, m, n, k), the strategy of each, and whether its sum is split over blocks.
STRATEGIES = {
    "small-tiles": ((2, 72, 40, 200), "tiles", False),
    "odd-tiles": ((3, 49, 67, 33), "tiles", False),
    "split-tiles": ((1, 40, 33, 1100), "tiles", True),
    "boxes": ((2, 264, 72, 72), "boxes", False),
    "odd-boxes": ((3, 49, 67, 33), "boxes", False),
    "wide-boxes": ((2, 37, 301, 21), "boxes", False),
    "tiny-boxes": ((101, 3, 5, 2), "boxes", False),
    "split-boxes": ((2, 13, 6, 20001), "boxes", True),
    "tiny": ((301, 4, 4, 4), "small", False),
    "odd-tiny": ((101, 3, 5, 2), "small", False),
    "small": ((21, 16, 12, 14), "small", False),
    "few-small": ((5, 16, 4, 20), "threads", False),
    "narrow": ((3, 13, 17, 300), "threads", False),
    "short-outer": ((7, 3, 40, 2), "outer", False),
    "row": ((3, 1, 300, 132), "threads", False),
    "column": ((3, 301, 1, 131), "threads", False),
    "outer": ((2, 68, 304, 1), "outer", False),
    "odd-outer": ((2, 19, 33, 3), "outer", False),
    "split-threads": ((2, 2, 3, 9001), "threads", True),
}


@contextlib.contextmanager
def case(name, dtype):
    """The operands of one of STRATEGIES, while its strategy is forced."""
    sizes, strategy, _ = STRATEGIES[name]
    with tuned(forcing(strategy)):
        yield operands(*sizes, dtype)


@pytest.mark.kernels
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_is_reached(strategy):
    _, kernel, is_split = STRATEGIES[strategy]
    with case(strategy, torch.float16) as inputs:
        launched = kernels_of(lambda: baddbmm(*inputs))
    assert f"gemm_{kernel}" in launched
    assert "sum_partials" in launched or not is_split


@pairwise(strategy=STRATEGIES, dtype=DTYPES, tiny=BOTH)
def test_strategy(strategy, dtype, tiny):
    with case(strategy, dtype) as (bias, a, b):
        check(bias, a, b)
        check(bias, transposed(a), transposed(b))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("sizes", "dtype", "forward", "backward"),
    [
        ((8192, 49, 49, 32), torch.float16, "gemm_boxes", ["gemm_boxes"]),
        ((8192, 850, 4, 1), torch.float32, "gemm_boxes", ["gemm_boxes"]),
        ((1000000, 4, 4, 4), torch.float32, "gemm_small", ["gemm_small_gradients"]),
        ((8, 2048, 2048, 2048), torch.bfloat16, "gemm_tiles", ["gemm_tiles", "gemm_tiles"]),
    ],
)
def test_each_kind_of_product_gets_its_strategy(sizes, dtype, forward, backward):
    if not HAS_MATRIX_CORES and dtype in HALVES:
        pytest.skip("the choice for half types depends on matrix cores")
    b, m, n, k = sizes
    torch.use_deterministic_algorithms(False)  # which would fill the tensors
    inputs = [
        torch.empty(shape, dtype=dtype, device=DEVICE, requires_grad=True)
        for shape in [(b, m, k), (b, k, n)]
    ]
    explained = hipgrad.explain(bmm, *inputs)
    assert explained.strategy.startswith(forward)
    assert [each.kernel.split("_kernel")[0] for each in explained.backward.launches] == backward


def check_every_orientation(sizes, dtype, kernel):
    _, a, b = operands(*sizes, dtype)
    bias = randn(sizes[2], dtype=dtype)
    expected = torch.baddbmm(bias.double(), a.double(), b.double())
    with tuned(forcing("tiles")):
        assert re.search(kernel, kernels_of(lambda: baddbmm(bias, a, b)))
        for pair in itertools.product([a, transposed(a)], [b, transposed(b)]):
            assert_accurate(baddbmm(bias, *pair), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_medium_tiles(dtype):
    batch = 128 if DEVICE == "cuda" else 1
    with emulating(tiny=True):
        check_every_orientation((batch, 120, 248, 136), dtype, "gemm_tiles.*Size.1")


# (b, m, n, k) whose backward gets more than one gradient from a read, and the kernel that does it.
SHARED_READS = [
    ((19, 8, 12, 4), "gemm_small_gradients"),
    ((19, 3, 5, 7), "gemm_small_gradients"),
    ((2, 200, 72, 40), "gemm_tiles.*Size.0"),
    ((100 if DEVICE == "cuda" else 2, 136, 120, 248), "gemm_tiles.*Size.1"),
]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("sizes", "kernel"), SHARED_READS)
def test_bias_gradient_needs_no_read_of_its_own(sizes, kernel, dtype):
    _, a, b = operands(*sizes, dtype)
    bias, grad = randn(sizes[0], 1, sizes[2], dtype=dtype), randn(*sizes[:3], dtype=dtype)
    with emulating(tiny=True), tuned(forcing(kernel.split("_")[1].split(".")[0])):
        launched = kernels_of(
            lambda: ops._baddbmm_backward(grad, a, b, bias.shape, 0.5, 1.0, "hip")
        )
        assert re.search(kernel, launched)
        # The column sums are scaled by a map, and `grad` is not summed again.
        assert not re.search("elementwise_(sum|two_sums|boxes)", launched)
        check(bias, a, b)
        check(bias[0, 0], transposed(a), b, grad_layout=transposed)


@pytest.mark.parametrize(
    "wanted", [w for w in itertools.product([False, True], repeat=3) if any(w)]
)
def test_any_subset_of_gradients(wanted):
    inputs = [x.requires_grad_(w) for x, w in zip(operands(17, 4, 8, 4), wanted, strict=True)]
    leaves, grad = list(itertools.compress(inputs, wanted)), randn(17, 4, 8)
    gradients = (
        torch.autograd.grad(f(*inputs, beta=2), leaves, grad) for f in (baddbmm, torch.baddbmm)
    )
    torch.testing.assert_close(*gradients)


def test_backward_under_either_vmap():
    bias, a, b = (x.requires_grad_() for x in operands(2, 3, 4, 5))
    grads = randn(3, 2, 3, 4)
    pull = partial(torch.autograd.grad, bmm(a, b), [a, b], retain_graph=True)
    expected = (grads @ b.mT, a.mT @ grads)
    torch.testing.assert_close(torch.vmap(pull)(grads), expected)
    found = torch.autograd.grad(baddbmm(bias, a, b), [a, b, bias], grads, is_grads_batched=True)
    torch.testing.assert_close(found, (*expected, grads.sum(1)))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", HALVES)
def test_large_tiles(dtype):
    kernel = (
        "Size.2" if limits().has_large_tiles and limits().shared_bytes > 99 << 10 else "gemm_tiles"
    )
    sizes = (30, 248, 504, 584) if DEVICE == "cuda" else (1, 120, 504, 328)
    with emulating(tiny=True):
        check_every_orientation(sizes, dtype, kernel)


@pytest.mark.kernels
@pairwise(
    n=[249, 250, 252, 255, 499, 1027],
    k=[24, 264],
    bias=[(), (None,), (117, 1), (117, None)],
    dtype=HALVES,
)
def test_wide_tiles_write_odd_rows(n, k, bias, dtype):
    _, a, b = operands(130 if DEVICE == "cuda" else 2, 117, n, k, dtype)
    bias = randn(*(size or n for size in bias), dtype=dtype)
    b = transposed(b)
    with emulating(tiny=True), tuned(forcing("tiles") | {"gemm.least_filled_percent": 50}):
        assert re.search("gemm_tiles.*Size.[12]", kernels_of(lambda: baddbmm(bias, a, b)))
        found = baddbmm(bias, a, b)
    assert_accurate(found, torch.baddbmm(bias.double(), a.double(), b.double()))


@pairwise(
    strategy=["small-tiles", "odd-tiles", "boxes", "odd-boxes", "small", "row", "outer"],
    layout=LAYOUTS,
    dtype=[torch.float16, torch.float32],
)
def test_layout(strategy, layout, dtype):
    with case(strategy, dtype) as inputs:
        check(*map(LAYOUTS[layout], inputs), grad_layout=LAYOUTS[layout])


@given(st.data())
def test_any_shape_and_layout(data):
    side = st.sampled_from([1, 4, 8, 32, 64]) | st.integers(1, 80)
    b, m, n, k = data.draw(st.integers(1, 3)), *(data.draw(side) for _ in range(3))
    torch.manual_seed(m + n + k)
    dtype = data.draw(st.sampled_from(DTYPES))
    bias = [data.draw(st.sampled_from([size, 1])) for size in (b, m, n)]
    shapes = [bias[data.draw(st.integers(0, 3)) :], (b, m, k), (b, k, n)]
    inputs = [data.draw(any_layout(randn(*shape, dtype=dtype) + 1)) for shape in shapes]
    check(*inputs, grad_layout=lambda grad: data.draw(any_layout(grad)))


@pytest.mark.long
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", list(itertools.product([1, 5, 17, 64, 65, 129], repeat=3)))
def test_tile_edges(sizes, dtype):
    check(*operands(2, *sizes, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("m", "n"), [(33, 35), (32, 40), (3, 5), (4, 8), (7, 1)])
@pytest.mark.parametrize(("batch", "k"), [(3, 9), (17, 4)])
def test_every_bias_shape(batch, k, m, n, dtype):
    _, a, b = operands(batch, m, n, k, dtype)
    for shape in [
        (),
        (n,),
        (m, 1),
        (1, m, n),
        *((batch, *s) for s in itertools.product((1, m), (1, n))),
    ]:
        check(randn(*shape, dtype=dtype), a, b)


@pytest.mark.parametrize("algo", ["auto", "blas"])
@pytest.mark.parametrize("sizes", [(2, 5, 6, 7), (1, 130, 120, 140)])
def test_other_routes(sizes, algo):
    check(*operands(*sizes), algo=algo)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("sizes", "dtype", "plain", "biased"),
    [
        ((2, 197, 197, 16), torch.float32, "gemm", "gemm"),
        ((1, 512, 512, 512), torch.float32, "blas", "blas"),
        ((8, 256, 256, 64), torch.float32, "blas", "gemm"),
        ((8, 256, 256, 64), torch.bfloat16, "blas", "gemm"),
        ((4096, 197, 7, 9), torch.bfloat16, "gemm", "gemm"),
        ((8, 256, 256, 2048), torch.bfloat16, "blas", "blas"),
        ((8192, 16, 16, 16), torch.float32, "gemm", "gemm"),
    ],
)
def test_auto_chooses_by_depth_and_bias(sizes, dtype, plain, biased):
    bias, a, b = operands(*sizes, dtype)
    assert hipgrad.explain(hipgrad.bmm, a, b).strategy.startswith(plain)
    assert hipgrad.explain(hipgrad.baddbmm, bias, a, b).strategy.startswith(biased)
    assert hipgrad.explain(hipgrad.baddbmm, bias, a, b, algo="blas").strategy == "blas"


@pytest.mark.matrix_cores
@pytest.mark.parametrize("layout", [lambda x: x, transposed, LAYOUTS["stepped"]])
def test_large_misaligned_operands_are_padded(layout):
    bias, a, b = operands(2, 323, 321, 131, torch.bfloat16)
    a, b = layout(a), layout(b)
    # On a card with slow matrix cores, the copy pays even for so small a product.
    with tuned(forcing("tiles") | {"gemm.half_terms_per_cycle": 64}):
        launched = kernels_of(lambda: bmm(a, b))
        assert re.fullmatch("(reorder.*\n){2}gemm_tiles_kernel.*true.*", launched)
        check(bias, a, b)


@pytest.mark.parametrize("place", [0, -2, -1])
@pytest.mark.parametrize(
    "strategy", ["small-tiles", "odd-boxes", "split-boxes", "split-tiles", "row", "split-threads"]
)
def test_dominant_value_is_not_lost(strategy, place):
    with case(strategy, torch.bfloat16) as (_, a, b):
        a[..., place] *= 1e3
        assert_accurate(bmm(a, b), a.double() @ b.double())


@pytest.mark.parametrize("name", ["baddbmm", "bmm"])
def test_opinfo_samples(name):
    for sample in opinfo_samples(name, torch.float64):
        arguments = (sample.input, *sample.args)
        actual = getattr(hipgrad, name)(*arguments, **sample.kwargs, algo="hip")
        torch.testing.assert_close(actual, getattr(torch, name)(*arguments, **sample.kwargs))


@pytest.mark.parametrize("beta", [1, -0.5, 0])
@pytest.mark.parametrize("bias", [(2, 3, 2), (2,)])
def test_gradcheck(bias, beta):
    inputs = [randn(*s, dtype=torch.float64).requires_grad_() for s in [bias, (2, 3, 4), (2, 4, 2)]]
    assert gradcheck(partial(baddbmm, beta=beta, alpha=3), inputs)
    assert gradgradcheck(partial(baddbmm, beta=beta, alpha=3), inputs)


def test_hessian_products():
    inputs = tuple(operands(2, 2, 3, 2, torch.float64))
    directions = tuple(map(torch.randn_like, inputs))

    def derivatives(function):
        def loss(*inputs):
            return function(*inputs, beta=2).sin().sum()

        return hessian_and_products(loss, inputs, directions)

    torch.testing.assert_close(derivatives(baddbmm), derivatives(torch.baddbmm))


def test_opcheck():
    bias, a, b = (x.requires_grad_() for x in operands(2, 3, 4, 5))
    torch.library.opcheck(ops.baddbmm, (bias, a, b), {"beta": 0.5, "algo": "hip"})
    torch.library.opcheck(ops.bmm, (a, b))
    torch.library.opcheck(ops._baddbmm, (None, a, b, 0.0, 2.0, "hip"))
    torch.library.opcheck(ops._baddbmm_backward, (randn(2, 3, 4), a, b, [4], 0.5, 2.0, "hip"))


def test_autocast_gives_torchs_dtype():
    bias, a, b = operands(2, 3, 4, 5)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert baddbmm(bias, a, b.bfloat16()).dtype == torch.baddbmm(bias, a, b).dtype
        assert bmm(a, b).dtype == torch.bfloat16


def test_only_needed_operands_are_saved():
    bias, a, b = operands(2, 3, 4, 5)
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append(x.shape) or x, lambda x: x):
        baddbmm(bias.requires_grad_(), a.requires_grad_(), b)
    assert seen == [b.shape]


# Hard inputs.

every_route = pytest.mark.parametrize("algo", ["hip", "blas"])


@every_route
def test_bias_is_not_read_without_beta(algo):
    _, a, b = operands(1, 64, 3520, 128, torch.bfloat16)
    bias, grad = a.new_full((1, 1, 1), math.nan), randn(1, 64, 3520)
    result, of_bias, *_ = step(partial(hipgrad.baddbmm, beta=0, algo=algo), [bias, a, b], grad)
    assert_accurate(result, a.double() @ b.double())
    assert of_bias.item() == 0


@pytest.mark.parametrize("scale", ["beta", "alpha"])
def test_a_factor_of_zero_leaves_every_gradient_in_the_graph(scale):
    def hessian_product(function):
        inputs = [x.requires_grad_() for x in torch.ones(3, 2, 4, 4, device=DEVICE).unbind()]
        loss = function(*inputs, **{scale: 0}).square().sum()
        grads = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(grads, inputs, [torch.ones_like(x) for x in grads])

    torch.testing.assert_close(hessian_product(hipgrad.baddbmm), hessian_product(torch.baddbmm))


@every_route
def test_operands_are_not_read_without_alpha(algo):
    bias, a, b = operands(2, 40, 40, 40)
    result = hipgrad.baddbmm(bias, a * math.nan, b * math.nan, beta=2, alpha=0, algo=algo)
    assert_same_bits(result, 2 * bias.expand(2, 40, 40))


@pytest.mark.kernels
@pytest.mark.parametrize("strategy", ["tiles", "boxes", "small"])
@pytest.mark.parametrize("sizes", [(2, 200, 72, 40), (19, 8, 8, 8)])
def test_bias_gets_its_gradient_without_alpha(sizes, strategy):
    bias, a, b = operands(*sizes, torch.bfloat16)
    with tuned(forcing(strategy)):
        check(bias[0], a, b, alpha=0)


@every_route
@pytest.mark.parametrize("sizes", [(2, 3, 4, 0), (0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5)])
def test_empty(sizes, algo):
    check(*operands(*sizes), algo=algo)


@every_route
@pytest.mark.parametrize("m", [1, 4])
def test_shared_operand(m, algo):
    _, a, b = operands(9, m, 40, 24)
    for shape in [(), (40,), (m, 1), (9, 1, 1), (9, m, 40)]:
        check(randn(*shape), a, b[:1].expand_as(b), algo=algo)
    check(randn(40), transposed(a), b[:1].expand_as(b), algo=algo)


@pytest.mark.kernels
def test_shared_operand_makes_one_product():
    _, a, b = operands(64, 4, 128, 128)
    folded = hipgrad.explain(bmm, a, b[:1].expand_as(b))
    assert folded == hipgrad.explain(bmm, a.view(1, -1, 128), b[:1]) != hipgrad.explain(bmm, a, b)


@pytest.mark.parametrize("dtype", HALVES)
def test_operands_interleaved_across_the_batch(dtype):
    bias, a, b = operands(3, 40, 48, 32, dtype)
    check(bias, laid_out(a, order=[1, 0, 2]), laid_out(b, order=[2, 0, 1]))


@pytest.mark.parametrize(
    "strategy", ["small-tiles", "odd-tiles", "odd-boxes", "tiny-boxes", "small", "odd-tiny"]
)
def test_non_finite_values_stay_in_their_row_and_column(strategy):
    with case(strategy, torch.float16) as (_, a, b):
        a[0, 1, 0], b[1, -1, 2] = math.nan, math.inf
        assert_accurate(bmm(a, b), (a.double()[..., None] * b.double()[:, None]).sum(2))


@pytest.mark.kernels
@pairwise(
    sizes=[
        (16, 512, 512) if DEVICE == "cuda" else (2, 30, 24),
        (3, 40, 33),
        (600 if DEVICE == "cuda" else 100, 1, 8),
        (2, 4, 9),
    ],
    dtype=[torch.float32, torch.float64],
    strategy=["tiles", "boxes", "threads", "parts"],
)
def test_long_sums_do_not_drift(sizes, dtype, strategy):
    (batch, m, n), k = sizes, 32768 if sizes[0] < 100 or DEVICE == "cuda" else 4100
    a, b = (
        torch.ones(batch, m, k, dtype=dtype, device=DEVICE),
        torch.full((k, n), 0.1, dtype=dtype, device=DEVICE),
    )
    bias = randn(m, n, dtype=dtype)
    with emulating(tiny=True), tuned(forcing(strategy)):
        result = baddbmm(bias, a, b.repeat(batch, 1, 1), alpha=2)
    assert_accurate(result, (bias.double() + 2 * k * b[0, 0].item()).expand(result.shape))


def ending_with_its_storage(x):
    """A copy of `x` with padded rows, whose storage ends with its last element."""
    pitch = -(-x.shape[2] // 8) * 8
    strides = (x.shape[1] * pitch, pitch, 1)
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("k", [65, 265])
def test_no_vector_is_read_past_the_storage(k, dtype):
    """test_every_strategy.py puts the same case under the sanitizers."""
    bias, a, b = operands(1, 64, 64, k, dtype)
    a = ending_with_its_storage(a)
    for strategy in ("tiles", "boxes"):
        with tuned(forcing(strategy)):
            assert not re.search("gemm_tiles_kernel.*true", kernels_of(lambda: bmm(a, b)))
            check(bias, a, b)


def test_float16_subnormals_count():
    _, a, b = operands(1, 40, 40, 64, torch.float16)
    assert_accurate(bmm(a * 1e-5, b * 1e3), (a * 1e-5).double() @ (b * 1e3).double())


@pytest.mark.large(12)
def test_more_than_two_billion_results():
    m, n = 32768, 32769
    bias, a, b = (
        randn(n, dtype=torch.float16),
        *(randn(2, *s, dtype=torch.float16) for s in [(m, 8), (8, n)]),
    )
    grad = a.new_full((), 2**-16).expand(2, m, n)
    result, of_bias, _, _ = step(baddbmm, [bias, a, b], grad)
    assert not result.isnan().any()
    assert_accurate(result[:, [0, -1]], bias.double() + a[:, [0, -1]].double() @ b.double())
    assert (of_bias == 1).all()


@pytest.mark.gpu
def test_operands_are_read_in_place():
    bias, a, b = operands(64, 200, 200, 64, torch.float16)
    a, b = laid_out(a, order=[1, 0, 2]), b[:1].expand(b.shape)
    assert peak_bytes(lambda: baddbmm(bias, a, b), DEVICE) <= 1.05 * baddbmm(bias, a, b).nbytes


# Bad input.

BIAS, A, B = operands(2, 3, 4, 5)


def backward(grad, bias_shape=None):
    return ops._baddbmm_backward(grad, A, B, bias_shape, 1.0, 1.0, "hip")


BAD_CALLS = {
    "batch1 must have 3 dimensions, but has shape [3, 5]": lambda: baddbmm(BIAS, A[0], B),
    "input must have 3 dimensions, but has shape [1, 2, 3, 5]": lambda: bmm(A[None], B[None]),
    "but have shapes [2, 3, 5] and [2, 3, 5]": lambda: baddbmm(BIAS, A, A),
    "input and mat2 must be (b, m, k) and (b, k, n)": lambda: bmm(A, B[:1]),
    "result's shape, [2, 3, 4], but has shape [4, 3]": lambda: baddbmm(BIAS.T, A, B),
    "but has shape [1, 1, 3, 4]": lambda: baddbmm(BIAS[None, None], A, B),
    "input must have dtype torch.float32": lambda: baddbmm(BIAS.half(), A, B),
    "batch2 must have dtype torch.float32": lambda: baddbmm(BIAS, A, B.double()),
    "or float64, but is torch.int64": lambda: bmm(A.long(), B.long()),
    "mat2 must be on the device of input": lambda: bmm(A, B.to("meta")),
    "grad must have the result's shape, [2, 3, 4], but has shape [2, 3, 5]": lambda: backward(A),
    "grad must have dtype torch.float32": lambda: backward(bmm(A, B).half()),
    "result's shape, [2, 3, 4], but has shape [5]": lambda: backward(bmm(A, B), [5]),
    "alpha must be real": lambda: baddbmm(BIAS, A, B, alpha=1j),
    "beta must be within the range of float32": lambda: baddbmm(BIAS, A, B, beta=-1e40),
    "overflow": lambda: bmm(A[:, :1].expand(2, 2**40, 5), B[..., :1].expand(2, 5, 2**40)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        BAD_CALLS[message]()
    assert_accurate(bmm(A, B), A.double() @ B.double())


def test_bad_algo():
    with pytest.raises(ValueError, match='"auto", "hip", "blas", but is "fast"'):
        hipgrad.bmm(A, B, algo="fast")
