"""kernel_matmul and kernel_logsumexp: every kernel and strategy, hard inputs and derivatives."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import func
from torch.autograd import functional, gradcheck, gradgradcheck
from torch.testing import assert_close

import hipgrad
from hipgrad._measure import peak_bytes, step
from hipgrad._tuning import tuned
from support import (
    BOTH,
    DEVICE,
    DTYPES,
    HAS_MATRIX_CORES,
    LAYOUTS,
    ON_GPU,
    any_layout,
    assert_accurate,
    assert_step_accurate,
    assert_stops_the_program,
    kernels_of,
    limits,
    pairwise,
    randn,
    tensor,
)

KERNELS = {
    "gaussian": lambda r: (-r * r / 2).exp(),
    "laplacian": lambda r: (-r).exp(),
    "matern32": lambda r: (1 + 3**0.5 * r) * (-(3**0.5) * r).exp(),
    "matern52": lambda r: (1 + 5**0.5 * r + 5 * r * r / 3) * (-(5**0.5) * r).exp(),
    "cauchy": lambda r: 1 / (1 + r * r),
    "distance": lambda r: r,
}
# The logarithms of the kernel functions that can underflow.
LOG_KERNELS = {
    "gaussian": lambda r: -r * r / 2,
    "laplacian": lambda r: -r,
    "matern32": lambda r: (3**0.5 * r).log1p() - 3**0.5 * r,
    "matern52": lambda r: (5**0.5 * r + 5 * r * r / 3).log1p() - 5**0.5 * r,
}
# For each: rows, points and features, the columns of values (None for a logsumexp), and a kernel.
STRATEGIES = {
    "registers": (601, 707, 3, 1, "Visitor<float, 3, 1"),
    "few-columns": (70, 301, 7, 3, "Visitor<float, 8, 4"),
    "wide": (270, 75, 13, 11, "Visitor<float, 16, 12"),
    "column-groups": (33, 50, 29, 17, "Visitor<float, 32, 12"),
    "tiles": (139, 141, 37, 1, "sum_tiles_kernel<64"),
    "wide-tiles": (50, 77, 100, 1, "sum_tiles_kernel<128"),
    "chunk": (41, 141, 37, 1, "chunk_rows"),
    "products": (41, 77, 35, 5, "pair_weights"),
    "log-registers": (601, 707, 2, None, "join_shifted"),
    "log-wide": (40, 301, 21, None, "Visitor<float, 32, 1"),
    "log-tiles": (75, 141, 70, None, "sum_tiles_kernel<128"),
    "log-chunk": (41, 141, 37, None, "chunk_rows"),
}
HAS_SUM_TILES = HAS_MATRIX_CORES and limits().sums_integers_exactly
LOGS = [name for name in STRATEGIES if name.startswith("log")]


def shapes_of(strategy):
    rows, points, features, columns, _ = STRATEGIES[strategy]
    return [(rows, features), (points, features), (points, columns) if columns else (points,)]


def case(strategy, dtype=torch.float32):
    """The inputs, and a lengthscale that suits them."""
    shapes = shapes_of(strategy)
    return [randn(*shape, dtype=dtype) for shape in shapes], math.sqrt(shapes[0][1])


def ours(x1, x2, weights, log=None, **options):
    log = weights.dim() == 1 if log is None else log
    return (hipgrad.kernel_logsumexp if log else hipgrad.kernel_matmul)(x1, x2, weights, **options)


def formula(x1, x2, weights, log=None, kernel="gaussian", lengthscale=1.0, exclude_self=False):
    log = weights.dim() == 1 if log is None else log
    delta = (x1[..., None, :] - x2[..., None, :, :]) / lengthscale
    r = torch.linalg.vector_norm(delta, 2, -1)
    kept = ~torch.eye(*r.shape[-2:], dtype=torch.bool, device=r.device) | (not exclude_self)
    if not log:
        return (KERNELS[kernel](r) * kept) @ weights
    logs = LOG_KERNELS.get(kernel, lambda r: KERNELS[kernel](r).log())(r.where(kept, 1))
    return (logs.where(kept, -math.inf) + weights[..., None, :]).logsumexp(-1)


def check(inputs, **options):
    assert_step_accurate(partial(ours, **options), partial(formula, **options), inputs)


@pytest.mark.kernels
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_is_reached(strategy):
    if "tiles" in strategy and not HAS_SUM_TILES:
        pytest.skip("needs matrix cores that sum integers exactly")
    assert STRATEGIES[strategy][-1] in kernels_of(lambda: ours(*case(strategy)[0]))


@pytest.mark.kernels
@pytest.mark.parametrize(("points", "kernel"), [(300, "pair_weights"), (30000, "Visitor")])
def test_many_columns_stay_in_registers_only_if_the_pairs_outweigh_the_launches(points, kernel):
    inputs = [randn(points, width) for width in (3, 3, 56)]
    assert any(kernel in launch.kernel for launch in hipgrad.explain(ours, *inputs).launches)


@pairwise(strategy=STRATEGIES, kernel=KERNELS, dtype=DTYPES, exclude_self=BOTH, tiny=BOTH)
def test_strategy(strategy, kernel, dtype, exclude_self, tiny):
    inputs, lengthscale = case(strategy, dtype)
    check(inputs, kernel=kernel, lengthscale=lengthscale, exclude_self=exclude_self)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(strategy, wanted):
    inputs, lengthscale = case(strategy)

    def of_one(function, x):
        others = (x if i == wanted else y.to(x.dtype) for i, y in enumerate(inputs))
        return function(*others, kernel="matern32", lengthscale=lengthscale)

    assert_step_accurate(partial(of_one, ours), partial(of_one, formula), [inputs[wanted]])


@given(data=st.data())
def test_any_shape_and_layout(data):
    def size(most):
        return data.draw(st.integers(0, most))

    batch, log = [size(3) for _ in range(size(2))], bool(size(1))
    rows, points, features = size(20), 2 + size(40), data.draw(st.sampled_from([0, 1, 4, 9]))
    shapes = [(rows, features), (points, features), (points,) if log else (points, size(5))]
    inputs = [
        data.draw(
            any_layout(
                randn(
                    *(data.draw(st.sampled_from([b, 1])) for b in batch),
                    *shape,
                    dtype=torch.float64,
                ),
                [len(batch)],
            )
        )
        for shape in shapes
    ]
    options = {"log": log, "lengthscale": 3, "exclude_self": bool(size(1))}
    grad = randn(*ours(*inputs, **options).shape, dtype=torch.float64)
    assert_close(
        *(step(partial(f, **options), inputs, grad) for f in (ours, formula)),
        rtol=1e-11,
        atol=1e-11,
    )


@pytest.mark.parametrize("log", BOTH)
def test_several_chunks(log):
    """Its chunks hold 4 Mi pairs and a few more."""
    x1, x2 = randn(2100, 33), randn(2300, 33)
    weights = randn(2300) if log else randn(2300, 1)
    with tuned({"kernel_sums.strategy": "chunks"}):
        found = ours(x1, x2, weights, lengthscale=6, exclude_self=True)
    exponents = (-torch.cdist(x1.double(), x2.double()).square() / 72).fill_diagonal_(-math.inf)
    expected = (exponents + weights).logsumexp(1) if log else exponents.exp() @ weights.double()
    assert_accurate(found, expected)


@pairwise(
    strategy=["few-columns", "log-registers", "chunk", "tiles", "log-tiles"],
    per_feature=BOTH,
    kernel=["gaussian", "matern52"],
)
def test_lengthscale_gets_its_gradient(strategy, per_feature, kernel):
    inputs, lengthscale = case(strategy)
    lengthscales = lengthscale * (
        1 + torch.rand(inputs[0].shape[1:] if per_feature else (), device=DEVICE)
    )
    inputs = [1000 + inputs[0], 1000 + inputs[1], inputs[2].abs(), lengthscales]
    grad = randn(*ours(*inputs[:3]).shape).abs()
    actual, expected = (
        step(lambda *xs, f=f: f(*xs[:3], kernel=kernel, lengthscale=xs[3]), xs, grad)
        for f, xs in [(ours, inputs), (formula, [x.double() for x in inputs])]
    )
    for pair in zip(actual, expected, strict=True):
        assert_accurate(*pair)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_large_offset(strategy):
    (x1, x2, weights), lengthscale = case(strategy)
    check([1000 + x1 / 64, 1000 + x2 / 64, weights], lengthscale=lengthscale / 64)


@pairwise(strategy=["registers", "tiles", "chunk", "products", "log-wide"], kernel=KERNELS)
def test_repeated_points(strategy, kernel):
    (x1, x2, weights), lengthscale = case(strategy)
    x2[:30] = x1[:30]
    x2[30:40] = x1[0]
    if kernel == "distance" and weights.dim() == 1:  # The formula's log(0) has no gradient.
        found = step(partial(ours, kernel=kernel), [x1, x2, weights], x1[:, 0])
        assert all(x.isfinite().all() for x in found)
    else:
        check([x1, x2, weights], kernel=kernel, lengthscale=lengthscale)


@pytest.mark.parametrize("strategy", LOGS)
@pytest.mark.parametrize("far", [30, 1e3, 1e6])
def test_far_from_all_points(strategy, far):
    (x1, x2, bias), _ = case(strategy)
    inputs = [x1 + far, x2, bias]
    actual = step(ours, inputs, torch.ones_like(x1[:, 0]))
    expected = step(formula, [x.double() for x in inputs], torch.ones_like(x1[:, 0]))
    assert_accurate(actual[0], expected[0])
    assert all(x.isfinite().all() for x in actual)
    # Each row's weights sum to 1, though they are uncertain.
    assert actual[3].sum().item() == pytest.approx(len(x1), rel=1e-5)


@pairwise(strategy=LOGS, kernel=["gaussian", "matern32"], tiny=BOTH)
def test_sharp_weights_sum_to_one_in_every_mode(strategy, kernel, tiny):
    (x1, x2, bias), _ = case(strategy)
    x1 = x1[:40] + 3

    def lse(bias):
        return hipgrad.kernel_logsumexp(x1, x2, bias, kernel=kernel, lengthscale=1e-4)

    ones = torch.ones_like(x1[:, 0])
    assert_close(func.jvp(lse, (bias,), (torch.ones_like(bias),))[1], ones)
    rows = torch.eye(len(x1), device=DEVICE)[:3]
    assert_close(torch.vmap(func.vjp(lse, bias)[1])(rows)[0].sum(1), ones[:3])
    # Saved tensors may come back with other strides.
    with torch.autograd.graph.saved_tensors_hooks(LAYOUTS["reversed"], lambda x: x):
        assert_close(step(lse, [bias], ones)[1].sum(), ones.sum())


@pytest.mark.large(8)
@pytest.mark.parametrize("features", [64, 136], ids=["tiles", "chunks"])
@pytest.mark.parametrize(("rows", "points"), [(9000, 8000), (1500, 400000)], ids=["whole", "split"])
def test_sharp_weights_over_many_points(rows, points, features):
    """A chunk has whole rows only if enough of them fit."""
    inputs = [randn(rows, features), randn(points, features), randn(points)]
    _, of_x1, _, of_bias = step(partial(ours, lengthscale=1e-3), inputs, 1 + 0 * inputs[0][:, 0])
    assert of_bias.sum().item() == pytest.approx(rows, rel=1e-5)
    nearest = inputs[1][hipgrad.knn(*inputs[:2], 1)[1][:, 0]]
    right = torch.isclose(of_x1, 1e6 * (nearest - inputs[0]), rtol=1e-3, atol=100).all(1)
    assert right.float().mean() > 0.99  # A few rows have two points that are almost as near.


@pairwise(
    strategy=LOGS,
    kernel=["gaussian", "laplacian"],
    bias=[torch.finfo().min, 3e38, torch.finfo().max],
)
def test_the_largest_biases(strategy, kernel, bias):
    (x1, x2, ones), _ = case(strategy)
    found = step(partial(ours, kernel=kernel), [x1, x2, bias + 0 * ones], torch.ones_like(x1[:, 0]))
    assert_close(found[0], torch.full_like(found[0], bias), rtol=3e-7, atol=0)
    assert found[3].sum().item() == pytest.approx(len(x1), rel=1e-5)


@pairwise(
    strategy=["registers", "tiles", "chunk", "products", "column-groups"],
    kernel=[name for name in KERNELS if name != "distance"],
    tensor_shape=[None, (), "features"],
)
def test_a_lengthscale_whose_square_underflows(strategy, kernel, tensor_shape):
    (_, x, values), _ = case(strategy)
    shape = x.shape[1:] if tensor_shape == "features" else tensor_shape
    lengthscale = 1e-25 if shape is None else torch.full(shape, 1e-25, device=DEVICE)
    function = partial(ours, kernel=kernel, lengthscale=lengthscale)
    result, of_x1, of_x2, of_values = step(function, [x, x, values], values)
    assert_close((result, of_values), (values, values))
    assert not of_x1.any()
    assert not of_x2.any()


@pytest.mark.parametrize(
    "lengthscale", [0.7, torch.tensor(0.7), tensor(0.7), tensor([0.7])], ids=str
)
def test_far_padding_leaves_a_lengthscale_its_digits(lengthscale):
    x1, x2, values = tensor([[0.0]]), tensor([[1e9], [1.3]]), tensor([[0.0], [1.0]])
    found = hipgrad.kernel_matmul(x1, x2, values, lengthscale=lengthscale)
    assert found.item() == pytest.approx(0.178264, rel=1e-5)


@pairwise(
    strategy=STRATEGIES,
    per_feature=BOTH,
    kernel=["gaussian", "matern52", "cauchy"],
    dtype=DTYPES[2:],
    tiny=BOTH,
)
def test_a_tensor_scales_differences_in_clusters_far_apart(
    strategy, per_feature, kernel, dtype, tiny
):
    (x1, x2, weights), lengthscale = case(strategy, dtype)
    far = 1e4 if dtype == torch.float32 else 1e10
    x1, x2 = (x + far * (torch.arange(len(x), device=DEVICE)[:, None] % 3 - 1) for x in (x1, x2))
    shape = x1.shape[1:] if per_feature else ()
    inputs = [
        x1,
        x2,
        weights.abs(),
        lengthscale * (1 + torch.rand(shape, dtype=dtype, device=DEVICE)),
    ]
    functions = [
        lambda *xs, f=f: f(*xs[:3], kernel=kernel, lengthscale=xs[3]) for f in (ours, formula)
    ]
    assert_step_accurate(*functions, inputs, torch.abs)


@pairwise(strategy=LOGS, kernel=KERNELS, value=[math.nan, math.inf, 1e30])
def test_a_bias_of_minus_infinity_hides_its_point(strategy, kernel, value):
    (x1, x2, bias), lengthscale = case(strategy)
    function = partial(ours, kernel=kernel, lengthscale=lengthscale)
    expected = step(function, [x1, x2[9:], bias[9:]], x1[:, 0])
    x2[:9], bias[:9] = value, -math.inf
    result, of_x1, of_x2, of_bias = step(function, [x1, x2, bias], x1[:, 0])
    assert_close((result, of_x1, of_x2[9:], of_bias[9:]), expected, rtol=1e-4, atol=1e-5)
    assert not of_x2[:9].any()
    assert not of_bias[:9].any()
    assert func.jvp(lambda x2: function(x1, x2, bias), (x2,), (x2,))[1].isfinite().all()


@pytest.mark.parametrize("strategy", LOGS)
def test_a_nan_query_does_not_reach_a_hidden_point(strategy):
    (x1, x2, bias), _ = case(strategy)
    x1[1], bias[2] = math.nan, -math.inf
    _, _, of_x2, of_bias = step(ours, [x1, x2, bias], x1[:, 0])
    assert not of_x2[2].any()
    assert not of_bias[2].any()


@pairwise(strategy=STRATEGIES, kernel=["gaussian", "distance"], value=[math.nan, 1e30])
def test_lengths_hide_padding(strategy, kernel, value):
    (x1, x2, weights), lengthscale = case(strategy)
    options = {"log": weights.dim() == 1, "kernel": kernel, "lengthscale": lengthscale}
    counts = [len(x2), 9, 0]
    padded = [torch.stack([x] * 3) for x in (x1, x2, weights)]
    for entry, count in enumerate(counts):
        padded[1][entry, count:] = padded[2][entry, count:] = value
    function = partial(ours, lengths=torch.tensor(counts, device=DEVICE), **options)
    grad = torch.randn_like(function(*padded))
    result, of_x1, *of_points = (x.unbind() for x in step(function, padded, grad))
    for entry, count in enumerate(counts):
        real = [x.double() for x in (x1, x2[:count], weights[:count])]
        found = [result[entry], of_x1[entry], *(x[entry][:count] for x in of_points)]
        for pair in zip(found, step(partial(formula, **options), real, grad[entry]), strict=True):
            assert_accurate(*pair)
        assert not any(x[entry][count:].any() for x in of_points)


@pytest.mark.parametrize("log", BOTH)
def test_lengths_round_the_gradient_of_shared_values_once(log):
    inputs = [randn(*shape, dtype=torch.bfloat16) for shape in [(16, 20, 3), (16, 150, 3), (150,)]]
    function = partial(ours, log=log)
    lengths, grad = torch.full((16,), 150, device=DEVICE), torch.randn_like(function(*inputs))
    found = step(partial(function, lengths=lengths), inputs, grad)
    assert torch.equal(found[3], step(function, inputs, grad)[3])


def test_a_length_out_of_range_stops_the_program():
    code = "x = torch.ones(5, 3); hipgrad.kernel_matmul(x, x, x, lengths=torch.tensor(6))"
    assert_stops_the_program(code, "hipgrad.kernel_matmul: lengths must be from 0")


@pairwise(features=[3, 40], each=BOTH, batch=[(), (2,), (3, 1)], log=BOTH)
def test_the_shapes_of_gpytorch(features, each, batch, log):
    """A lengthscale is a row with its own batch, and the values are a vector."""
    scales = features**0.5 * (1 + randn(*batch, 1, features if each else 1).abs())
    inputs = [randn(2, 7, features), randn(9, features), randn(9).abs(), scales]

    def expected(x1, x2, weights, scales):
        if log:
            return formula(x1, x2, weights, log, lengthscale=scales[..., None, :])
        return formula(x1, x2, weights[:, None], log, lengthscale=scales[..., None, :])[..., 0]

    assert_step_accurate(
        lambda *xs: ours(*xs[:3], log, lengthscale=xs[3]), expected, inputs, torch.abs
    )


def test_a_hidden_bias_passes_on_nothing_that_it_receives():
    x1, x2, bias = randn(2, 1), randn(3, 1), tensor([0, 0, -math.inf])

    def spread(bias):
        return func.grad(lambda bias: ours(x1, x2[: len(bias)], bias).sum())(bias).sqrt().sum()

    assert_close(func.grad(spread)(bias), torch.cat([func.grad(spread)(bias[:2]), 0 * x1[0]]))


@pairwise(features=[3, 48], lengthscale=[1e-3, 1e-4], kernel=LOG_KERNELS, operand=range(3))
def test_second_derivatives_of_a_sharp_logsumexp(features, lengthscale, kernel, operand):
    """One term dominates each row, so the curvature is left over from far larger terms."""
    x2 = randn(30, features) + 8 * torch.arange(30, device=DEVICE)[:, None]
    inputs = [x2[:20] + randn(20, features) / 2, x2, tensor(lengthscale)]
    direction = inputs[operand] * torch.randn_like(inputs[operand])

    def derivatives(function, dtype):
        def of_one(x):
            x1, x2, scale = (x if i == operand else y.to(dtype) for i, y in enumerate(inputs))
            return function(x1, x2, 0 * x2[:, 0].detach(), kernel=kernel, lengthscale=scale).sum()

        x, along = inputs[operand].to(dtype), direction.to(dtype)
        return [functional.vhp(of_one, x, along)[1], func.jvp(func.grad(of_one), (x,), (along,))[1]]

    for pair in zip(
        derivatives(ours, torch.float32), derivatives(formula, torch.float64), strict=True
    ):
        assert_accurate(*pair)


def test_linearize():
    inputs = tuple(randn(*shape) for shape in [(4, 2), (5, 2), (5,)])
    assert_close(func.linearize(ours, *inputs)[1](*inputs), func.jvp(formula, inputs, inputs)[1])


@pytest.mark.kernels
def test_many_columns_of_values_stay_within_the_bound_on_memory():
    inputs = [randn(20000, 3), randn(64, 3), randn(64, 2048)]
    workspace = hipgrad.explain(ours, *inputs).workspace_bytes
    assert 2**22 < workspace <= 2**26
    if ON_GPU:
        assert peak_bytes(lambda: ours(*inputs), DEVICE) <= 4 * 20000 * 2048 + workspace + 2**25


@pairwise(strategy=LOGS, kernel=["gaussian", "cauchy"], order=[-1, 1])
def test_bias_of_a_wide_range(strategy, kernel, order):
    (x1, x2, bias), lengthscale = case(strategy, torch.float64)
    bias = order * 3.0 * torch.arange(len(bias), device=DEVICE) + bias
    bias[::3] = -math.inf
    functions = [partial(f, kernel=kernel, lengthscale=lengthscale) for f in (ours, formula)]
    assert_close(*(step(f, [x1, x2, bias], x1[:, 0]) for f in functions), rtol=1e-10, atol=1e-13)


@pairwise(strategy=LOGS, kernel=["gaussian", "laplacian", "distance"])
def test_rows_without_terms(strategy, kernel):
    (x1, x2, bias), _ = case(strategy)
    lse = partial(hipgrad.kernel_logsumexp, kernel=kernel)
    for function, inputs in [
        (lse, [x1, x2, bias - math.inf]),
        (lse, [x1, x2[:0]]),
        (lambda x: lse(x, x, exclude_self=True), [x1[:1]]),
    ]:
        result, *gradients = step(function, inputs, inputs[0][:, 0] * math.nan)
        assert (result == -math.inf).all()
        assert not any(x.any() for x in gradients)


@pytest.mark.parametrize("strategy", ["registers", "tiles", "chunk", *LOGS])
def test_nan_stays_in_its_row(strategy):
    (x1, x2, weights), _ = case(strategy)
    x1[3, 0] = math.nan
    assert ours(x1, x2, weights).isnan().flatten().nonzero().flatten().tolist() == [3]


@pairwise(strategy=LOGS, side=[0, 1], spread=[1, 300], dtype=[torch.float32, torch.float64])
def test_an_infinite_distance_gives_an_infinite_logsumexp(strategy, side, spread, dtype):
    (*points, bias), _ = case(strategy, dtype)
    points[side][11, 0] = math.inf
    found, expected = (f(*points, spread * bias, kernel="distance") for f in (ours, formula))
    assert expected.isposinf().any()
    assert_close(found, expected)


def test_a_long_sum_does_not_drift():
    x, points = tensor([[0.0]]), torch.ones(300000, 1, device=DEVICE)
    assert_accurate(hipgrad.kernel_matmul(x, points, points / 10), 30000 * (x.double() - 0.5).exp())


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("log", BOTH)
@pytest.mark.parametrize("lengthscales", [(), (2,)])
def test_second_derivatives(kernel, log, lengthscales):
    shapes = [(4, 2), (5, 2), (5,) if log else (5, 2), lengthscales]
    inputs = [(randn(*shape, dtype=torch.float64).abs() + 0.5).requires_grad_() for shape in shapes]

    def function(*xs):
        return ours(*xs[:3], kernel=kernel, lengthscale=xs[3], exclude_self=True)

    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(
    ("kernel", "curvature"), [("gaussian", -1), ("matern32", -3), ("laplacian", 0)]
)
def test_curvature_at_a_repeated_point(kernel, curvature):
    point, one = tensor([[2.0]], torch.float64), tensor([[1.0]], torch.float64)

    def value(x):
        return hipgrad.kernel_matmul(x, point, one, kernel=kernel).sum()

    assert functional.hessian(value, point).item() == pytest.approx(curvature)
    assert func.jacfwd(func.jacfwd(value))(point).item() == pytest.approx(curvature)


def test_third_derivative():
    x, y, bias = (randn(*shape, dtype=torch.float64) for shape in [(2, 2), (3, 2), (3,)])

    def smooth(x, y, bias):
        return (bias - (x[:, None] - y).square().sum(2) / 2).logsumexp(1)

    third = [func.jacrev(func.hessian(lambda x, f=f: f(x, y, bias).sum())) for f in (ours, smooth)]
    assert_close(third[0](x), third[1](x))


def test_no_bias_autocast_and_torch_ops():
    x = randn(5, 3, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = torch.ops.hipgrad.kernel_logsumexp(x, x.float())
    assert found.dtype == torch.float32
    assert_accurate(found, formula(x.double(), x.double(), 0 * x[:, 0]))


@pytest.mark.large(8)
@pytest.mark.parametrize(("features", "columns"), [(3, None), (64, None), (64, 40), (4, 200)])
def test_memory(features, columns):
    inputs = [
        randn(40000, features),
        randn(30000, features),
        randn(30000, *[columns] * bool(columns)),
    ]
    grad = ours(*inputs)
    allowed = 2**26 + 8 * sum(x.nbytes for x in inputs) + grad.nbytes
    assert peak_bytes(lambda: step(ours, inputs, grad), DEVICE) <= allowed


BAD_CALLS = [
    (ValueError, "kernel must be one of", lambda x: hipgrad.kernel_matmul(x, x, x, kernel="rbf")),
    (
        RuntimeError,
        "must be positive, but is 0",
        lambda x: hipgrad.kernel_matmul(x, x, x, lengthscale=0),
    ),
    (RuntimeError, "but is nan", lambda x: hipgrad.kernel_logsumexp(x, x, lengthscale=math.nan)),
    (
        RuntimeError,
        "one for each of 2 features",
        lambda x: hipgrad.kernel_logsumexp(x, x, lengthscale=x[0, :, 0]),
    ),
    (RuntimeError, "values must have the shape", lambda x: hipgrad.kernel_matmul(x, x, x[:, 0, 0])),
    (
        RuntimeError,
        "with the batch",
        lambda x: hipgrad.kernel_logsumexp(x, x, lengthscale=x[:2, :1]),
    ),
    (
        RuntimeError,
        "lengths must hold",
        lambda x: hipgrad.kernel_logsumexp(x, x, lengths=x[:, 0, 0]),
    ),
    (RuntimeError, "values must have the shape", lambda x: hipgrad.kernel_matmul(x, x, x[:2])),
    (RuntimeError, "values must have dtype", lambda x: hipgrad.kernel_matmul(x, x, x.double())),
    (RuntimeError, "bias must have the shape", lambda x: hipgrad.kernel_logsumexp(x, x, x)),
    (RuntimeError, "same number of features", lambda x: hipgrad.kernel_logsumexp(x, x[..., :1])),
    (
        RuntimeError,
        "u must have",
        lambda x: torch.ops.hipgrad._kernel_gradients(
            [x, x, x[:1], x, x[:, :1, :0]], None, 0, 1, False, 0, 15
        ),
    ),
]


@pytest.mark.parametrize(
    ("error", "message", "call"), BAD_CALLS, ids=[each[1] for each in BAD_CALLS]
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=f"hipgrad.kernel_.*{message}"):
        call(randn(3, 4, 2))
