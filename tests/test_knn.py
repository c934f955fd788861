"""knn: exact neighbours through every strategy, on hard data too, and their gradients."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import hipgrad
from hipgrad._measure import peak_bytes, step
from support import (
    BOTH,
    DEVICE,
    DTYPES,
    HAS_MATRIX_CORES,
    LAYOUTS,
    ON_GPU,
    any_layout,
    assert_accurate,
    assert_same_bits,
    assert_step_accurate,
    assert_stops_the_program,
    aten_cdist,
    emulating,
    kernels_of,
    pairwise,
    randn,
    tensor,
)

# The filters need enough work for the card. In the emulator they run on the tiny device.
MANY = 1061 if ON_GPU else 133
# For each: the shapes of the queries and of the gallery, k, and a kernel that it must reach.
STRATEGIES = {
    "direct": ((MANY, 3), (2203, 3), 5, "direct_filter"),
    "direct-one": ((2, MANY, 8), (2, 701, 8), 1, "refine_nearest"),
    "gram": ((MANY, 40), (1301, 40), 7, "gram_filter"),
    "gram-one": ((2, MANY, 13), (611, 13), 1, "gram_filter"),
    "gram-spans": ((MANY // 2, 9), (5003, 9), 2, "gram_filter"),
    "gram-deep": ((MANY // 4, 203), (1301, 203), 3, "gram_filter"),
    "chunks": ((3, 21, 19), (3, 301, 19), 270, "select_kernel"),
    "chunks-short": ((3, 21, 19), (3, 101, 19), 20, "select_short"),
    "chunks-split": ((2, 12), (20011, 12), 9, "merge_lists"),
}
METRICS = ["minkowski", "cosine", "inner_product"]
FILTERS = ["direct", "direct-one", "gram", "gram-one", "gram-spans"]


@pytest.fixture(autouse=True)
def _tiny_device():
    with emulating(tiny=True):
        yield


def case(strategy, dtype=torch.float32):
    *shapes, k, _ = STRATEGIES[strategy]
    return *(randn(*shape, dtype=dtype) for shape in shapes), k


def angular(a, b, metric):
    """The distances of rows that are paired by broadcasting."""
    if metric == "inner_product":
        return -(a * b).sum(-1)
    squares = a.square().sum(-1) * b.square().sum(-1)
    return 1 - (a * b).sum(-1) * squares.where(squares != 0, 1).rsqrt() * (squares != 0)


def beyond(lengths, x):
    return torch.arange(x.shape[-2], device=DEVICE) >= lengths[..., None]


def all_distances(
    x1, x2, p=2.0, exclude_self=False, lengths=None, metric="minkowski", query_lengths=None
):
    """In float64, with NaN for a pair that is left out."""
    a, b = x1.double(), x2.double()
    if metric == "minkowski":
        exact = aten_cdist(a, b, p)
    else:
        rows = [angular(each[..., None, :], b[..., None, :, :], metric) for each in a.split(16, -2)]
        exact = torch.cat(rows, -2)
    if exclude_self:
        exact.diagonal(0, -2, -1).fill_(math.nan)
    if lengths is not None:
        exact = exact.masked_fill(beyond(lengths, x2)[..., None, :], math.nan)
    if query_lengths is not None:
        exact = exact.masked_fill(beyond(query_lengths, x1)[..., None], math.nan)
    return exact


def check(x1, x2, k, p=2.0, *, ties_are_exact=False, squared=False, **options):
    distances, indices = hipgrad.knn(x1, x2, k, p, squared=squared, **options)
    exact = torch.nn.functional.pad(all_distances(x1, x2, p, **options), (0, k + 1), value=math.nan)
    nearest, order = (x[..., :k] for x in exact.sort(stable=True))
    assert indices.dtype == torch.int64
    assert torch.equal(indices < 0, nearest.isnan())
    if ties_are_exact:
        assert torch.equal(indices, order.where(~nearest.isnan(), -1))
    found = exact.gather(-1, indices % exact.shape[-1])
    ordered = indices.sort().values
    assert not ((ordered.diff() == 0) & (ordered[..., 1:] >= 0)).any()
    assert distances.dtype == x1.dtype
    has_nan = x1.isnan().any(-1, True)
    if options.get("query_lengths") is not None:
        has_nan = has_nan & ~beyond(options["query_lengths"], x1)[..., None]
    expected = nearest.where(~nearest.isnan() | has_nan, math.inf)
    metric = options.get("metric", "minkowski")
    if metric == "minkowski":
        assert_close(found, nearest, rtol=1e-5, atol=0, equal_nan=True)
        assert_accurate(distances, expected ** (2 if squared else 1))
        return distances, indices
    # An angular distance has an absolute error, in units of |a| |b|.
    unit = torch.ones_like(nearest)
    if metric == "inner_product":
        sizes = [x.double().norm(dim=-1).nan_to_num(0, 0) for x in (x1, x2)]
        both = torch.nn.functional.pad(sizes[0][..., None] * sizes[1][..., None, :], (0, k + 1))
        unit = torch.maximum(*(both.gather(-1, i % both.shape[-1]) for i in (indices, order)))
    assert not ((found - nearest).abs() > 1e-5 * unit).any()
    rounded = found.where(indices >= 0, expected).to(x1.dtype).double()
    info = torch.finfo(x1.dtype)
    allowed = (1e-13 if x1.dtype == torch.float64 else 2e-6) * unit + info.eps * rounded.abs()
    is_near = (distances - rounded).abs() <= allowed + info.eps * info.tiny
    assert (is_near | (distances == rounded) | (distances.isnan() & rounded.isnan())).all()
    return distances, indices


@pytest.mark.kernels
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_is_reached(strategy):
    kernel = STRATEGIES[strategy][-1]
    expected = "select" if kernel == "gram_filter" and not HAS_MATRIX_CORES else kernel
    assert expected in kernels_of(partial(hipgrad.knn, *case(strategy)))


@pairwise(strategy=STRATEGIES, dtype=DTYPES, squared=BOTH, exclude_self=BOTH)
def test_strategy(strategy, dtype, squared, exclude_self):
    x1, x2, k = case(strategy, dtype)
    x2[..., -1, :], x2[..., 0, :] = x1.flatten(0, -2)[0], x1.flatten(0, -2)[-1]
    check(x1, x2, k, squared=squared, exclude_self=exclude_self)


@pairwise(rows=[3, 700], points=[7, 33, 300], k=[1, 7, 9, 33, 200], dtype=DTYPES[2:])
def test_short_rows(rows, points, k, dtype):
    x1, x2 = (randn(count, 4, dtype=dtype).random_(5) for count in (rows, points))
    check(x1, x2, min(k, points), 1, ties_are_exact=True)


@pairwise(p=[0, 0.5, 1, 1.5, 3, 7, math.inf], dtype=DTYPES)
def test_any_p(p, dtype):
    check(randn(2, 9, 21, dtype=dtype), randn(150, 21, dtype=dtype), 6, p)


@pairwise(strategy=["direct", "gram", "chunks"], layout=LAYOUTS)
def test_layout_changes_no_bit(strategy, layout):
    x1, x2, k = case(strategy)
    x1, x2 = LAYOUTS[layout](x1), LAYOUTS["odd-padded" if layout == "expanded" else layout](x2)
    found = check(x1, x2, k)
    if strategy != "chunks":
        for pair in zip(found, hipgrad.knn(x1.contiguous(), x2.contiguous(), k), strict=True):
            assert_same_bits(*pair)


@given(data=st.data())
def test_any_shape_and_layout(data):
    def size(most):
        return data.draw(st.integers(0, most))

    batch, features = [size(3) for _ in range(size(2))], size(20)
    sides = [
        data.draw(
            any_layout(
                randn(*(data.draw(st.sampled_from([b, 1])) for b in batch), size(70), features)
            )
        )
        for _ in range(2)
    ]
    points, k, exclude_self = sides[1].shape[-2], size(40), bool(size(1))
    lengths = torch.randint(points + 1, sides[1].shape[:-2], device=DEVICE) if size(1) else None
    k = min(k, max(points - exclude_self, 0)) if lengths is None else k
    queries = torch.randint(sides[0].shape[-2] + 1, sides[0].shape[:-2], device=DEVICE)
    options = {"metric": data.draw(st.sampled_from(METRICS)), "exclude_self": exclude_self}
    check(*sides, k, lengths=lengths, query_lengths=queries if size(1) else None, **options)


def clusters(x, spread):
    centres = torch.randn(4, x.shape[-1], generator=torch.Generator().manual_seed(1)).to(DEVICE)
    return spread * x + centres[torch.randint(4, x.shape[:-1], device=DEVICE)]


HARD = {
    "offset": lambda x: 1000 + 0.01 * x,
    "clusters": partial(clusters, spread=0.03),
    "tight-clusters": partial(clusters, spread=1e-5),
    "sorted": lambda x: x.sort(-2).values,
    "every-scale": lambda x: x * 10 ** (4 * torch.randn_like(x[..., :1]).clamp(-3, 3)),
    "outliers": lambda x: x.where(torch.rand_like(x[..., :1]) > 0.01, 1e19 * x),
}


@pytest.mark.parametrize("data", HARD)
@pytest.mark.parametrize("strategy", [*FILTERS, "chunks"])
def test_hard_data(strategy, data):
    x1, x2, k = case(strategy)
    check(HARD[data](x1), HARD[data](x2), k)


@pairwise(strategy=STRATEGIES, values=[1, 2, 5], dtype=[torch.bfloat16, torch.float32])
def test_equal_distances_go_to_the_lowest_index(strategy, values, dtype):
    x1, x2, k = case(strategy, dtype)
    check(x1.random_(values), x2.random_(values), k, ties_are_exact=True, squared=True)


@pytest.mark.parametrize("strategy", ["direct", "gram", "chunks"])
def test_repeated_points_are_each_others_neighbours(strategy):
    x, _, k = case(strategy)
    count, twice = x.shape[-2], torch.cat([x, x], -2)
    distances, indices = check(twice, twice, min(k, count), exclude_self=True)
    assert not distances[..., 0].any()
    assert (indices[..., 0] == torch.arange(2 * count, device=DEVICE).roll(count)).all()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_lengths_and_nan(strategy):
    x1, x2, k = case(strategy)
    x1, x2 = (x.flatten(0, -2)[-x.shape[-2] :].clone() for x in (x1, x2))
    x1[1, -1] = x2[5, 0] = math.nan
    lengths = torch.tensor([0, k // 2, len(x2) // 3, len(x2)], device=DEVICE).int()
    distances, indices = check(x1, x2.expand(4, -1, -1), k, lengths=lengths)
    assert distances[:, 1].isnan().all()
    assert (indices[:, 1] == -1).all()
    assert (indices != 5).all()


@pairwise(name=["lengths", "query_lengths"], length=[-1, 6])
def test_a_length_out_of_range_stops_the_program(name, length):
    code = f"x = torch.ones(2, 5, 3); hipgrad.knn(x, x, 2, {name}=torch.tensor([5, {length}]))"
    assert_stops_the_program(code, f"hipgrad.knn: {name} must be from 0")


def test_the_result_has_names():
    found = hipgrad.knn(randn(4, 3), randn(5, 3), 2)
    assert (found.distances, found.indices) == tuple(found)


@pytest.mark.parametrize("p", [2, 3, 2.5])
@pytest.mark.parametrize("features", [148, 1100])
def test_equal_distances_where_features_may_be_split(features, p):
    with emulating(tiny=False):
        x1, x2 = ((randn(count, features) > 0).float() for count in (32, 730))
        counts = aten_cdist(x1, x2, 1)
        assert torch.equal(hipgrad.knn(x1, x2, 20, p)[1], counts.argsort(stable=True)[:, :20])


@pytest.mark.kernels
def test_float64_squares_that_overflow():
    x1, x2 = randn(5, 3, dtype=torch.float64), randn(40, 3, dtype=torch.float64)
    distances, indices = hipgrad.knn(2.0**600 * x1, 2.0**600 * x2, 4)
    assert_close((distances / 2.0**600, indices), hipgrad.knn(x1, x2, 4))


def test_a_gallery_of_the_largest_size_is_taken():
    x = torch.empty(2**30, 1, device="meta")
    assert hipgrad.knn(x[:2], x, 1)[1].shape == (2, 1)


@pytest.mark.large(8)
def test_a_gallery_of_the_largest_size():
    x = torch.ones(2**30, 1, dtype=torch.float16, device=DEVICE)
    x[-1] = 0
    assert hipgrad.knn(x[-1:], x, 2)[1].tolist() == [[2**30 - 1, 0]]


@pytest.mark.parametrize("squared", BOTH)
@pytest.mark.parametrize("strategy", ["direct", "gram-one", "chunks", "chunks-short"])
def test_squares_that_overflow(strategy, squared):
    x1, x2, k = case(strategy)
    distances = check(1e21 * x1, 1e21 * x2, k, squared=squared)[0]
    assert distances[..., -1].isinf().all() == squared


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("points", [700, 40000])
def test_the_largest_k(points, dtype):
    check(
        randn(2, 2, dtype=dtype),
        randn(points, 2, dtype=dtype),
        1024,
        exclude_self=True,
        lengths=torch.tensor(points, device=DEVICE),
    )


def gathered(x1, x2, indices, p, squared):
    neighbours = torch.take_along_dim(
        x2.expand(*indices.shape[:-2], -1, -1)[..., None, :, :], indices.clamp(min=0)[..., None], -2
    )
    delta = (x1[..., None, :] - neighbours).where(indices[..., None] >= 0, 1)
    distances = delta.square().sum(-1) if squared else torch.linalg.vector_norm(delta, p, -1)
    if p == math.inf:  # Each feature that ties gets the whole gradient.
        below = delta.abs() - distances.detach()[..., None]
        distances = distances.detach() + (below * (below == 0)).sum(-1)
    return distances.where(indices >= 0, math.inf)


@pairwise(
    metric=[(2, False), (2, True), (1, False), (0.5, False), (3, False), (math.inf, False)],
    dtype=DTYPES,
    batches=[((2,), (2,)), ((3,), ()), ((), (3,)), ((2, 1), (3,))],
    k=[4, 33],
)
def test_gradients(metric, dtype, batches, k):
    p, squared = metric
    inputs = [
        randn(*batch, count, 19, dtype=dtype)
        for batch, count in zip(batches, (11, 30), strict=True)
    ]
    knn = partial(hipgrad.knn, k=k, p=p, squared=squared, lengths=torch.tensor(30, device=DEVICE))
    indices = knn(*inputs)[1]
    reference = partial(gathered, indices=indices, p=p, squared=squared)
    assert_step_accurate(
        lambda a, b: knn(a, b)[0],
        reference,
        inputs,
        LAYOUTS["reversed"],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_many_queries_share_one_neighbour(dtype):
    x1, x2 = randn(100000 if ON_GPU else 3000, 5, dtype=dtype), 1000 * randn(3, 5, dtype=dtype)
    grad = randn(len(x1), 1, dtype=dtype).exp()
    first, second = (step(lambda a, b: hipgrad.knn(a, b, 1)[0], [x1, x2], grad) for _ in range(2))
    assert_same_bits(first[2], second[2])
    expected = step(lambda a, b: torch.cdist(a, b).amin(1, True), [x1.double(), x2.double()], grad)
    assert_accurate(first[2], expected[2])


def test_gradient_rows_have_scales_of_their_own():
    x1, x2 = tensor([[1.0], [101.0], [200.0]]), tensor([[0.0], [100.0], [200.0], [999.0]])
    found = step(lambda a, b: hipgrad.knn(a, b, 1)[0], [x1, x2], tensor([[1e30], [1e-30], [1.0]]))
    assert_close(found[2], tensor([[-1e30], [-1e-30], [0], [0]]), rtol=1e-6, atol=0)


def test_a_term_that_is_not_finite_stays_in_its_element():
    x1, x2 = tensor([[1.0, 1e30, -1e30], [2.0, 0.0, 0.0]]), tensor([[0.0, 0.0, 0.0]])
    found = step(
        lambda a, b: hipgrad.knn(a, b, 1, squared=True)[0], [x1, x2], tensor([[1e10], [1e10]])
    )
    assert_close(found[2], tensor([[-6e10, -math.inf, math.inf]]))


@pytest.mark.parametrize("squared", BOTH)
def test_second_derivatives_with_missing_neighbours(squared):
    x = randn(2, 4, 3, dtype=torch.float64).requires_grad_()
    lengths = torch.tensor([4, 2], device=DEVICE)

    def near(x):
        distances, indices = hipgrad.knn(
            x, x, 3, squared=squared, exclude_self=True, lengths=lengths
        )
        return distances.where(indices >= 0, 0)

    assert torch.autograd.gradcheck(near, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(near, x, check_fwd_over_rev=True, fast_mode=True)


def test_vmap_over_lengths_and_autocast():
    x, lengths = randn(6, 3, dtype=torch.bfloat16), torch.tensor([1, 6], device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = torch.vmap(lambda length: hipgrad.knn(x, x, 2, lengths=length))(lengths)
    assert_close(found, hipgrad.knn(x.float(), x.float().expand(2, 6, 3), 2, lengths=lengths))


def test_opcheck():
    points = [randn(2, 5, 3, dtype=torch.float16).requires_grad_() for _ in range(2)]
    torch.library.opcheck(torch.ops.hipgrad._knn, (points, None, None, 2, 0, 2.0, False, 0, False))


@pytest.mark.large(8)
@pytest.mark.parametrize(("features", "k", "p"), [(3, 64, 2), (128, 10, 2), (5, 200, 1)])
def test_memory_and_several_chunks(features, k, p):
    x1, x2 = randn(100003, features), randn(60001, features)
    allowed = 12 * len(x1) * k + 2**26 + 8 * (x1.nbytes + x2.nbytes)
    assert peak_bytes(lambda: hipgrad.knn(x1, x2, k, p), DEVICE) <= allowed
    exact = all_distances(x1[::1000], x2, p)
    found = exact.gather(1, hipgrad.knn(x1, x2, k, p)[1][::1000])
    assert_close(found, exact.topk(k, largest=False).values, rtol=1e-5, atol=0)


BAD_CALLS = [
    ("k must be from 0 to 1024, but is 1025", lambda x: hipgrad.knn(x, x, 1025)),
    ("k must be from 0 to 1024, but is -1", lambda x: hipgrad.knn(x, x, -1)),
    ("k is 5, but x2 has only 4 points", lambda x: hipgrad.knn(x, x, 5)),
    ("exclude_self leaves one out", lambda x: hipgrad.knn(x, x, 4, exclude_self=True)),
    ("p must be non-negative", lambda x: hipgrad.knn(x, x, 1, -1)),
    ("squared=True needs p=2", lambda x: hipgrad.knn(x, x, 1, 1, squared=True)),
    ("same number of features", lambda x: hipgrad.knn(x, x[..., :1], 1)),
    ("must broadcast", lambda x: hipgrad.knn(x, x[:2], 1)),
    ("metric='cosine' takes no p", lambda x: hipgrad.knn(x, x, 1, 1, metric="cosine")),
    ("query_lengths must hold", lambda x: hipgrad.knn(x, x, 1, query_lengths=x[:, 0, 0])),
    ("lengths must hold integers", lambda x: hipgrad.knn(x, x, 1, lengths=x[:, 0, 0])),
    ("lengths must broadcast", lambda x: hipgrad.knn(x, x, 1, lengths=x[0, :, 0].long())),
    (
        "indices must have",
        lambda x: torch.ops.hipgrad._knn_backward(
            x, [x, x], x[0].long(), x, 0, 2, False, [True, True]
        ),
    ),
]


@pytest.mark.parametrize(("message", "call"), BAD_CALLS, ids=[each[0] for each in BAD_CALLS])
def test_bad_input(message, call):
    with pytest.raises(RuntimeError, match=f"hipgrad.knn: .*{message}"):
        call(randn(3, 4, 2))
