"""pdist and cdist."""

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
from support import (
    BOTH,
    DEVICE,
    DTYPES,
    HALVES,
    LAYOUTS,
    any_layout,
    assert_accurate,
    assert_same_bits,
    assert_step_accurate,
    aten_cdist,
    hessian_and_products,
    kernels_of,
    opinfo_samples,
    pairwise,
    randn,
    tensor,
)

INF = math.inf
METRICS = [0, 0.5, 1, 1.5, 2, "squared", 3, 4, 7, INF]
SMOOTH = [1.5, 2, "squared", 3, 4, 7]
ops = torch.ops.hipgrad


def ours(metric, *points):
    function = hipgrad.pdist if len(points) == 1 else hipgrad.cdist
    return function(*points, squared=True) if metric == "squared" else function(*points, metric)


def upper(square):
    rows, columns = torch.triu_indices(*square.shape[-2:], 1, device=square.device)
    return square[..., rows, columns]


def aten(metric, *points):
    p = 2 if metric == "squared" else metric
    result = aten_cdist(points[0], points[-1], p)
    result = upper(result) if len(points) == 1 else result
    return result.square() if metric == "squared" else result


def formula(metric, *points):
    """Unlike ATen's operators, it has a second derivative, and takes empty inputs."""
    delta = points[0].unsqueeze(-2) - points[-1].unsqueeze(-3)
    delta = upper(delta.movedim(-1, 0)).movedim(0, -1) if len(points) == 1 else delta
    if metric in (2, "squared"):  # abs() would lose the curvature where a difference is 0
        return delta.square().sum(-1) ** (0.5 if metric == 2 else 1)
    return (
        delta.abs().amax(-1) if metric == INF else delta.abs().pow(metric).sum(-1) ** (1 / metric)
    )


def check(metric, *points, **options):
    assert_step_accurate(partial(ours, metric), partial(aten, metric), points, **options)


def second_derivatives(function, points, grad, directions):
    leaves = [x.detach().requires_grad_() for x in (grad, *points)]
    first = torch.autograd.grad(function(*leaves[1:]), leaves[1:], leaves[0], create_graph=True)
    return torch.autograd.grad(first, leaves, directions)


def check_second(metric, *points):
    dtype = points[0].dtype
    arguments = [
        points,
        [randn(*ours(metric, *points).shape, dtype=dtype)],
        [randn(*x.shape, dtype=dtype) for x in points],
    ]
    actual = second_derivatives(partial(ours, metric), points, *arguments[1], arguments[2])
    points, (grad,), directions = ([x.double() for x in group] for group in arguments)
    expected = second_derivatives(partial(formula, metric), points, grad, directions)
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_accurate(*pair, what=f"second derivative {index}")


def assert_each_within(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=0)


# A ragged case for each strategy, and the kernels that it has to reach.
STRATEGIES = {
    "tiles": ([(131, 23)], ["pair_tiles", "point_tiles.*Width.1"]),
    "wide": ([(61, 119), (125, 119)], ["pair_tiles", "point_tiles.*Width.2"]),
    "vectorized": ([(2, 63, 120)], ["pair_tiles", "point_tiles"]),
    "narrow": ([(251, 2)], ["pair_strips", "point_strips.* 2>"]),
    "strips": ([(531, 7)], ["pair_strips", "point_strips.* 8>"]),
    "batched-strips": ([(2, 35, 13), (301, 13)], ["pair_strips", "point_strips.* 16>"]),
    "short-strips": ([(3, 700, 3), (3, 13, 3)], ["pair_strips", "point_strips"]),
    "skinny": ([(2, 301, 22), (2, 7, 22)], ["pair_skinny", "point_skinny"]),
    "few-queries": ([(13, 331), (70, 331)], ["pair_skinny", "join_norms", "point_skinny"]),
    "shared-centres": ([(3, 150, 18), (7, 18)], ["pair_skinny", "point_skinny", "sum_partials"]),
    "split-features": ([(61, 1203)], ["pair_tiles", "join_norms"]),
    "split-points": ([(35, 19), (900, 19)], ["point_tiles", "sum_partials"]),
    "lanes": ([(1, 150), (37, 150)], ["pair_lanes"]),
    "split-lanes": ([(3, 9001)], ["pair_lanes", "join_norms"]),
    "threads": ([(41, 3, 5)], ["pair_lanes", "point_threads"]),
    "broadcast": ([(3, 1, 35, 19), (2, 70, 19)], ["point_tiles"]),
    "broadcast-wide": ([(2, 31, 119), (61, 119)], ["point_tiles.*Width.2"]),
    "broadcast-strips": ([(3, 1, 35, 9), (2, 70, 9)], ["point_strips"]),
    "broadcast-threads": ([(3, 1, 2, 5), (4, 3, 5)], ["point_threads"]),
}


def points_of(strategy, dtype=torch.float32):
    return [randn(*shape, dtype=dtype) for shape in STRATEGIES[strategy][0]]


@pytest.mark.kernels
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_is_reached(strategy):
    points = points_of(strategy)
    launched = kernels_of(lambda: step(partial(ours, 2), points, aten(2, *points)))
    assert [name for name in STRATEGIES[strategy][1] if not re.search(name, launched)] == []


@pairwise(strategy=STRATEGIES, dtype=DTYPES, tiny=BOTH)
def test_strategy(strategy, dtype, tiny):
    check(2, *points_of(strategy, dtype))
    check_second(2, *points_of(strategy, dtype))


@pairwise(strategy=STRATEGIES, metric=METRICS, dtype=DTYPES[1:])
def test_metric(strategy, metric, dtype):
    check(metric, *points_of(strategy, dtype))


@pytest.mark.parametrize("metric", [1, 1.5, 3, 4, INF])
@pytest.mark.parametrize("features", [8, 9, 16])
def test_float64_around_the_widest_strips(features, metric):
    check(metric, randn(70, features, dtype=torch.float64))


@pytest.mark.parametrize("metric", [1, 1.5, "squared", 3, 4, 7, INF])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_second_derivatives(strategy, metric):
    # Below p=2 the curvature is infinite at equal coordinates, which float32 draws by chance.
    check_second(metric, *points_of(strategy, torch.float64 if metric == 1.5 else torch.float32))


@pytest.mark.parametrize("metric", [2, 3])
@pytest.mark.parametrize("strategy", ["tiles", "wide", "short-strips", "threads"])
def test_second_derivatives_along_a_feature_that_all_points_share(strategy, metric):
    """The curvature there is 0 above p=2, but not at p=2, which has the same kernels."""
    points = points_of(strategy)
    for each in points:
        each[..., 0] = 0
    check_second(metric, *points)


def test_second_derivatives_over_several_chunks():
    check_second(2, randn(1300, 2, dtype=torch.float64))
    check_second(3, randn(2, 1100, 2, dtype=torch.float64), randn(1500, 2, dtype=torch.float64))


@pairwise(
    strategy=[
        *("vectorized", "wide", "narrow", "batched-strips", "skinny", "few-queries", "lanes"),
        "broadcast-threads",
    ],
    layout=LAYOUTS,
    dtype=[torch.float16, torch.float32],
)
def test_layout(strategy, layout, dtype):
    check(2, *map(LAYOUTS[layout], points_of(strategy, dtype)), grad_layout=LAYOUTS[layout])


@given(st.data())
def test_any_shape_and_layout(data):
    dtype = data.draw(st.sampled_from(DTYPES))
    batch = data.draw(st.lists(st.integers(1, 3), max_size=2))
    features = data.draw(st.integers(2, 70))
    torch.manual_seed(features)
    points = []
    for _ in range(data.draw(st.integers(1, 2))):
        own = [data.draw(st.sampled_from([size, 1])) for size in batch]
        shape = (*own[data.draw(st.integers(0, len(own))) :], data.draw(st.integers(2, 80)))
        points.append(data.draw(any_layout(randn(*shape, features, dtype=dtype))))
    metric = data.draw(st.sampled_from([0, 2, "squared", 3, 2.5]))
    if all(0 not in x.stride()[-2:] for x in points):
        return check(metric, *points, grad_layout=lambda grad: data.draw(any_layout(grad)))

    # Equal features or points make a row of the gradient a multiple of one sum, which may cancel.
    # So this measures each element against the whole gradient, and not against its row.
    grad = data.draw(any_layout(torch.randn_like(ours(metric, *points))))
    actual = step(partial(ours, metric), points, grad)
    expected = step(partial(aten, metric), [x.double() for x in points], grad)
    assert_accurate(actual[0], expected[0])
    for found, reference in zip(actual[1:], expected[1:], strict=True):
        assert_accurate(found.flatten(), reference.flatten())


@pytest.mark.long
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("features", [2, 4, 5, 31, 32, 33, 127, 128, 129, 260])
@pytest.mark.parametrize("rows", [2, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257])
def test_tile_edges(rows, features, dtype):
    check(2, randn(rows, features, dtype=dtype))
    check(2.5, randn(rows, features, dtype=dtype), randn(rows + 1, features, dtype=dtype))


@pytest.mark.parametrize("place", [0, 64, -1])
def test_dominant_value_is_not_lost(place):
    x = randn(67, 67)
    x[place, place] = 1e4
    check(2, x)
    check(INF, x, randn(5, 67))


@pytest.mark.parametrize(
    ("name", "function", "reference"),
    [("cdist", hipgrad.cdist, torch.cdist), ("nn.functional.pdist", hipgrad.pdist, torch.pdist)],
    ids=["cdist", "pdist"],
)
def test_opinfo_samples(name, function, reference):
    for sample in opinfo_samples(name, torch.float64):
        arguments = (sample.input, *sample.args)
        torch.testing.assert_close(
            function(*arguments, **sample.kwargs), reference(*arguments, **sample.kwargs)
        )


@pytest.mark.parametrize("shapes", [[(2, 4, 3)], [(2, 1, 3, 2), (2, 2, 2)]], ids=["pdist", "cdist"])
@pytest.mark.parametrize("metric", METRICS)
def test_gradcheck(metric, shapes):
    points = [randn(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    assert gradcheck(partial(ours, metric), points, check_forward_ad=True)
    assert gradgradcheck(partial(ours, metric), points, check_fwd_over_rev=True)


@pytest.mark.parametrize("metric", [*SMOOTH, 1])
def test_hessian_products(metric):
    points = tuple(randn(rows, 3, dtype=torch.float64) for rows in (4, 5))
    directions = tuple(torch.randn_like(x) for x in points)

    def derivatives(distance):
        def loss(a, b):
            return distance(metric, a, b).sin().sum() + distance(metric, a).cos().sum()

        return hessian_and_products(loss, points, directions)

    torch.testing.assert_close(derivatives(ours), derivatives(formula))


def test_third_derivative_raises():
    x = randn(4, 3).requires_grad_()
    (first,) = torch.autograd.grad(hipgrad.pdist(x).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="third derivative"):
        second.sum().backward()


@pairwise(
    strategy=["tiles", "vectorized", "split-features", "lanes", "split-lanes", "broadcast"],
    metric=[2, "squared", 3, 2.5, 1],
    dtype=[torch.float32, torch.float64],
)
def test_first_and_second_tangents(strategy, metric, dtype):
    points = points_of(strategy, dtype)
    groups = [points, *([torch.randn_like(x) for x in points] for _ in range(2))]

    def tangents(distance, points, first, second):
        def tangent(*points):
            return torch.func.jvp(partial(distance, metric), points, tuple(first))[1]

        return torch.func.jvp(tangent, tuple(points), tuple(second))

    expected = tangents(formula, *([x.double() for x in group] for group in groups))
    for found, reference in zip(tangents(ours, *groups), expected, strict=True):
        assert_accurate(found, reference + 0)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("strategy", ["broadcast", "broadcast-strips", "skinny", "shared-centres"])
def test_one_gradient_alone(strategy, side):
    points = points_of(strategy)
    grad = torch.randn_like(hipgrad.cdist(*points))
    expected = step(hipgrad.cdist, points, grad)[1 + side]
    points[side].requires_grad_()
    hipgrad.cdist(*points).backward(grad)
    assert_same_bits(points[side].grad, expected)
    assert points[1 - side].grad is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_few_features_save_nothing_for_a_pair(dtype):
    saved = []
    x = randn(40, 16, dtype=dtype).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        hipgrad.pdist(x)
    assert [tensor.shape for tensor in saved] == [x.shape]


@pytest.mark.parametrize("features", range(1, 18))
def test_every_number_of_few_features(features):
    x = randn(45, features)
    grad = 1 + randn(45, 37).abs()  # With one feature, a sum of signs could cancel.
    check(2, x, 9 + randn(37, features), grad_layout=lambda _: grad)


@pairwise(few=[1, 3, 4, 5, 8, 9, 16, 17, 32, 33], dtype=[torch.float32, torch.float64])
def test_every_number_of_few_points(few, dtype):
    check(2, randn(131, 37, dtype=dtype), randn(few, 37, dtype=dtype))


@pytest.mark.parametrize("scale", [1e-18, 1e-14, 1e9, 1e18])
def test_few_features_at_any_scale(scale):
    x = scale * torch.arange(150.0, device=DEVICE).view(50, 3).sin()
    x[7] = x[3]
    check(2, x)
    check(2, x[:40], x, grad_layout=lambda grad: 1e12 * grad)


def test_result_of_a_plain_sum_may_be_changed_in_place():
    x = randn(5, 3).requires_grad_()
    hipgrad.pdist(x, squared=True).mul_(2).sum().backward()
    assert_accurate(x.grad, 20 * (x.double() - x.double().mean(0)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_opcheck(dtype):
    a, b = (randn(*shape, dtype=dtype).requires_grad_() for shape in [(2, 4, 3), (5, 3)])
    torch.library.opcheck(ops.pdist, (a,))
    torch.library.opcheck(ops.cdist, (a, b, 1.0))
    distance = ops._distance([a, b], 2.0, False, True)[-1].detach()
    grad = torch.randn_like(distance, dtype=dtype)
    torch.library.opcheck(ops._distance, ([a, b], 2.0, False, True))
    torch.library.opcheck(
        ops._distance_backward, (grad, [a, b], distance, 2.0, False, [False, True])
    )
    torch.library.opcheck(ops._distance_tangent, ([a, b], [a, b], distance, 2.0, False))
    fixed = [a.detach(), b.detach()]
    torch.library.opcheck(ops._distance_curvature, (grad, fixed, [a, b], distance, 2.0, [True] * 2))


def test_autocast_computes_in_float32():
    a, b = randn(5, 3, dtype=torch.bfloat16), randn(4, 3)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same_bits(hipgrad.pdist(a), hipgrad.pdist(a.float()))
        assert_same_bits(hipgrad.cdist(a, b), hipgrad.cdist(a.float(), b))


@pytest.mark.parametrize("strategy", ["split-features", "split-points"])
def test_repeatable(strategy):
    points = points_of(strategy)
    grad = torch.randn_like(ours(2, *points))
    for pair in zip(*(step(partial(ours, 2), points, grad) for _ in range(2)), strict=True):
        assert_same_bits(*pair)


# Hard inputs.


def test_large_coordinates():
    assert hipgrad.cdist(tensor([[512695]]), tensor([[512804]])).item() == 109


def test_close_points_far_from_the_origin():
    x = 10 + 0.01 * randn(512, 128)
    assert_each_within(hipgrad.pdist(x), torch.pdist(x.double()))


@pairwise(p=[1, 2, 3, 2.5], rows=[2, 64], tiny=BOTH)
def test_long_sums_do_not_drift(p, rows, tiny):
    x = torch.zeros(rows, 16384, device=DEVICE)
    x[0] = 0.1
    assert_each_within(hipgrad.pdist(x, p), torch.pdist(x.double(), p))


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("metric", METRICS)
def test_repeated_rows(metric, rows):
    x = randn(1, 9).repeat(rows, 1)
    grad = randn(rows * (rows - 1) // 2)
    assert not any(value.any() for value in step(partial(ours, metric), [x], grad))
    second = second_derivatives(partial(ours, metric), [x], grad, [randn(rows, 9)])
    assert not second[0].any()
    assert second[1].any() == (metric == "squared")
    y = randn(rows, 9)
    assert not ours(metric, y, y).diagonal().any()


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize(
    ("p", "scale"),
    [
        (50, 30),
        (50, 1e-3),
        (3, 1e20),
        (3, 1e-20),
        (4, 1e12),
        (4, 1e-12),
        (2.5, 1e-30),
        (1.5, 1e-30),
        (1.5, 1e30),
    ],
)
def test_powers_stay_in_range(p, scale, rows):
    x = randn(rows, 11) * scale
    grad = randn(rows * (rows - 1) // 2)
    distance, gradient = step(partial(ours, p), [x], grad)
    expected = step(partial(aten, p), [x.double() / scale], grad)
    assert_each_within(distance, expected[0] * scale)
    assert_accurate(gradient, expected[1])


@pytest.mark.parametrize(("p", "large"), [(0.1, 1e10), (0.5, 1e25), (1.05, 1e10)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_difference_counts_even_if_its_share_of_the_distance_underflows(strategy, p, large):
    points = [1e-32 * x for x in points_of(strategy)]
    for x in points:
        x[..., 0] = large * torch.randn_like(x[..., 0])
    grad = torch.randn_like(ours(p, *points))
    found = step(partial(ours, p), points, grad)
    exact = step(partial(aten, p), [x.double() for x in points], grad)
    assert_each_within(found[0], exact[0], 1e-5 / min(p, 1))
    if p >= 0.5:  # Below, the slopes overflow.
        for side, expected in zip(found[1:], exact[1:], strict=True):
            assert_accurate(side[..., 1:], expected[..., 1:])


OUT_OF_RANGE = [(1e17, 1e-30), (1e-10, 1e30)]


@pytest.mark.parametrize(("distance", "grad"), OUT_OF_RANGE)
def test_gradient_over_distance_may_leave_the_range(distance, grad):
    _, first, second = step(hipgrad.cdist, [tensor([[distance]]), tensor([[0]])], tensor([[grad]]))
    assert [first.item(), -second.item()] == pytest.approx([grad, grad], rel=1e-6, abs=0)


@pytest.mark.parametrize(
    "strategy", ["tiles", "wide", "narrow", "broadcast", "broadcast-strips", "skinny", "threads"]
)
@pytest.mark.parametrize(
    ("p", "scale", "grad"),
    [*((2, *case) for case in OUT_OF_RANGE), (3, 1e30, 1e-30), (3, 1e-30, 1e30)],
)
def test_every_strategy_with_weights_out_of_range(p, scale, grad, strategy):
    points = [scale * x for x in points_of(strategy)]
    check(p, *points, grad_layout=lambda values: grad * values)


def test_curvature_with_weights_out_of_range():
    points, directions = ([1e17 * randn(40, 9)] for _ in range(2))
    grad = 1e-30 * randn(780)
    found = second_derivatives(hipgrad.pdist, points, grad, directions)
    expected = second_derivatives(
        partial(formula, 2), [points[0].double()], grad.double(), [directions[0].double()]
    )
    assert_accurate(found[1], expected[1])


def test_ties_share_the_gradient_as_in_torch():
    distance, gradient = step(partial(ours, INF), [tensor([[0, 0], [1, -1]])], tensor([1]))
    assert distance.tolist() == [1]
    assert gradient.tolist() == [[-1, 1], [1, -1]]


@pytest.mark.parametrize("dtype", HALVES)
def test_largest_difference_is_found_after_rounding(dtype):
    check(INF, randn(64, 300, dtype=dtype))


@pytest.mark.parametrize("strategy", ["tiles", "strips", "split-features", "split-lanes"])
@pytest.mark.parametrize("metric", METRICS)
def test_nan_stays_in_its_row(metric, strategy):
    (x,) = points_of(strategy)
    x[1, 2] = math.nan
    spoiled = torch.arange(len(x), device=DEVICE) == 1
    assert torch.equal(ours(metric, x).isnan(), upper(spoiled[:, None] | spoiled))


@pytest.mark.parametrize("strategy", ["tiles", "strips", "split-lanes", "shared-centres"])
@pytest.mark.parametrize("metric", METRICS[1:])
def test_infinite_coordinate(metric, strategy):
    points = points_of(strategy)
    points[0][..., 1, 2] = INF
    assert_accurate(ours(metric, *points), formula(metric, *(x.double() for x in points)))


@pytest.mark.parametrize(
    "shapes",
    [
        [(0, 4)],
        [(1, 4)],
        [(3, 0)],
        [(0, 3, 4)],
        [(0, 4), (3, 4)],
        [(2, 0), (3, 0)],
        [(0, 2, 4), (3, 4)],
    ],
    ids=str,
)
@pytest.mark.parametrize("metric", [1, 2, 2.5, INF])
def test_empty(metric, shapes):
    points = [randn(*shape) for shape in shapes]
    grad = torch.ones_like(formula(1, *points))
    distance, *gradients = step(partial(ours, metric), points, grad)
    assert_same_bits(distance, torch.zeros_like(grad))
    for gradient, x in zip(gradients, points, strict=True):
        assert_same_bits(gradient, torch.zeros_like(x))


def test_float16_sums_do_not_overflow():
    check(2, 100 * randn(5, 4096, dtype=torch.float16))
    check(2, randn(4096, 3, dtype=torch.float16), randn(5, 3, dtype=torch.float16))


def test_gradients_that_other_kernels_drop():
    check(2, randn(1449, 3))
    check(1, randn(4, 512, 32), randn(4, 512, 32))


@pytest.mark.gpu
def test_more_results_than_threads_in_a_launch():
    x = randn(5794, 8)
    assert_each_within(hipgrad.pdist(x), formula(2, x.double()))
    a, b = randn(4096, 8), randn(4096, 8)
    assert_each_within(hipgrad.cdist(a, b), formula(2, a.double(), b.double()))


@pytest.mark.large(32)
@pytest.mark.parametrize("shape", [(46342, 4), (70000, 2)])
def test_pair_index_past_32_bits(shape):
    x, rows = randn(*shape), shape[0]
    grad = torch.randn(rows * (rows - 1) // 2, device=DEVICE)
    distance, gradient = step(hipgrad.pdist, [x], grad)
    for row in (0, rows // 2, rows - 2, rows - 1):
        others = torch.arange(rows - 1, device=DEVICE)
        others[row:] += 1
        low, high = others.clamp(max=row), others.clamp(min=row)
        index = low * rows - low * (low + 1) // 2 + high - low - 1
        delta = x[row].double() - x[others].double()
        assert_each_within(distance[index], delta.norm(dim=1))
        expected = (grad[index] / delta.norm(dim=1)) @ delta
        torch.testing.assert_close(gradient[row].double(), expected, rtol=2e-5, atol=2e-3)


@pytest.mark.large(4)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(16384, 512), (128, 16384), (16384, 3)])
def test_memory_bound(shape, dtype):
    x, direction = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype)
    grad = torch.randn(shape[0] * (shape[0] - 1) // 2, dtype=dtype, device=DEVICE)
    allowed = 64 * 2**20 + 8 * x.nbytes + (4 * grad.numel() if dtype in HALVES else 0)
    assert (
        peak_bytes(lambda: step(hipgrad.pdist, [x], grad), DEVICE)
        <= allowed + grad.nbytes + x.nbytes
    )
    second = peak_bytes(lambda: second_derivatives(hipgrad.pdist, [x], grad, [direction]), DEVICE)
    assert second <= allowed + 2 * (grad.nbytes + x.nbytes)


# Bad input.

X, GRAD = randn(4, 3), randn(6)
BAD_CALLS = {
    "p must be non-negative, but is -1": lambda: hipgrad.pdist(X, -1),
    "p must be non-negative, but is nan": lambda: hipgrad.cdist(X, X, math.nan),
    "squared=True needs p=2, but p is 1": lambda: hipgrad.pdist(X, 1, squared=True),
    "input must have at least 2 dimensions, but has shape [3]": lambda: hipgrad.pdist(X[0]),
    "float16, bfloat16, float32 or float64, but is torch.int64": lambda: hipgrad.pdist(X.long()),
    "x2 must have dtype torch.float32, but has torch.float16": lambda: hipgrad.cdist(X, X.half()),
    "features, but have shapes [4, 3] and [3, 4]": lambda: hipgrad.cdist(X, X.T),
    "must broadcast": lambda: hipgrad.cdist(X.expand(2, 4, 3), X.expand(3, 4, 3)),
    "x2 must be on the device of x1": lambda: hipgrad.cdist(X, X.to("meta")),
    "input must be a dense tensor": lambda: hipgrad.pdist(X.to_sparse()),
    "too large to index": lambda: hipgrad.pdist(X[0].expand(2**33, 3)),
    "one or two tensors": lambda: ops._distance([X, X, X], 2, False, False),
    "grad must have shape [6], but has [5]": lambda: ops._distance_backward(
        GRAD[1:], [X], GRAD, 2, False, [True, False]
    ),
    "distance is needed": lambda: ops._distance_backward(GRAD, [X], None, 2, False, [True, False]),
    "a second gradient": lambda: ops._distance_backward(GRAD, [X], GRAD, 2, False, [True, True]),
    "directions must have shape": lambda: ops._distance_tangent([X], [X.T], GRAD, 2, False),
    "p must not be 0, 1": lambda: ops._distance_curvature(GRAD, [X], [X], GRAD, 1, [True, False]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        BAD_CALLS[message]()
    assert_each_within(hipgrad.pdist(X), torch.pdist(X.double()))


def test_bad_compute_mode():
    with pytest.raises(ValueError, match=r'compute_mode must be one of .*, but is "fast"'):
        hipgrad.cdist(X, X, compute_mode="fast")
