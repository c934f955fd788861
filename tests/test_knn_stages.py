"""knn's filters and the stages after them, for every metric, on data that reaches each stage."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import hipgrad
from hipgrad._measure import peak_bytes, step
from hipgrad._tuning import tuned
from support import (
    ARITHMETICS,
    BOTH,
    DEVICE,
    DTYPES,
    HAS_MATRIX_CORES,
    LAYOUTS,
    ON_GPU,
    assert_same_bits,
    assert_step_accurate,
    emulating,
    kernels_of,
    limits,
    pairwise,
    randn,
    tensor,
)
from test_data import KINDS, points_of
from test_knn import METRICS, angular, check

GRAM_KEYS = {
    f"neighbours.gram_keys_{field}": 0 for field in ("features", "queries", "terms_per_unit")
} | {"distance.anchor_point_terms": 0}
# For each: the first filter, the type, the features, and whether the gram keys follow.
ROUTES = {
    "direct": ("direct_filter", torch.float32, 5, False),
    "gram": ("gram_filter", torch.float32, 75, True),
    "gram-half": ("gram_filter", torch.bfloat16, 40, True),
    "gram-direct": ("gram_filter", torch.float16, 21, False),
    "in-place": ("in_place_filter", torch.bfloat16, 72, False),
    "in-place-gram": ("in_place_filter", torch.float16, 136, True),
    "keys": ("direct_keys", torch.float32, 70, False),
    "keys-double": ("direct_keys", torch.float64, 19, False),
}
QUERIES, POINTS = (301, 20011) if ON_GPU else (70, 1103)
ANGULAR = METRICS[1:]


def taking(route):
    first, _, _, has_gram_keys = ROUTES[route]
    later = GRAM_KEYS if has_gram_keys else {"neighbours.gram_keys_queries": 1024}
    return tuned({"neighbours.strategy": first, **later})


def points_for(route, kind=None, batch=()):
    _, dtype, features, _ = ROUTES[route]
    shapes = [(*batch, QUERIES, features), (*batch, POINTS, features)]
    return points_of(kind, shapes, dtype) if kind else [randn(*s, dtype=dtype) for s in shapes]


@pytest.fixture(autouse=True)
def _tiny_device():
    with emulating(tiny=True):
        yield


@pytest.mark.kernels
@pytest.mark.parametrize("route", ROUTES)
def test_strategy_has_its_stages(route):
    first, dtype, _, has_gram_keys = ROUTES[route]
    if not HAS_MATRIX_CORES and "direct" not in first:
        pytest.skip("needs matrix cores")
    metric = "cosine" if dtype == torch.float64 else "minkowski"
    with taking(route):
        kernels = kernels_of(partial(hipgrad.knn, *points_for(route), 5, metric=metric))
    assert first in kernels
    assert "direct_keys" in kernels
    assert ("gram_keys" in kernels) == (has_gram_keys and limits().sums_integers_exactly)


@pairwise(route=ROUTES, metric=METRICS)
def test_strategy_on_equal_points(route, metric):
    """Most queries reach the last stage that the route has."""
    x1, x2 = points_for(route, "zeros")
    with taking(route):
        indices = check(x1, x2, 4, metric=metric)[1]
    expected = (x2 == 0).all(-1).nonzero()[:4, 0] if metric == "minkowski" else range(4)
    assert all(row == list(expected) for row in indices[(x1 == 0).all(-1)].tolist())


@pytest.mark.matrix_cores
@pairwise(
    k=[1, 4, 5, 17],
    exclude_self=BOTH,
    batches=["none", "both", "queries"],
    metric=METRICS[:2],
    copies=["run", "spread"],
)
def test_surplus_copies_leave_the_first_ones(k, exclude_self, batches, metric, copies):
    x = randn(*((2,) if batches == "both" else ()), 520, 40)
    equal = slice(60, 400) if copies == "run" else slice(3, None, 7)
    x[..., equal, :] = x[..., 60:61, :]
    x[..., 500, 0] += 1  # This is no copy, though it may be among them.
    queries = x[:70].expand(2, -1, -1) if batches == "queries" else x
    with taking("gram"):
        check(queries, x, k, metric=metric, exclude_self=exclude_self, ties_are_exact=True)
        kernels = kernels_of(partial(hipgrad.knn, queries, x, k, metric=metric))
    assert ("copies_mark" in kernels) == limits().sums_integers_exactly


@pairwise(route=ROUTES, kind=[None, *KINDS], metric=METRICS, k=[1, 6])
def test_data(route, kind, metric, k):
    has_ties = kind == "distinct" or (kind == "binary" and metric != "cosine")
    with taking(route):
        check(*points_for(route, kind), k, metric=metric, ties_are_exact=has_ties)


@pytest.mark.matrix_cores
@pairwise(
    strays=["none", "between", "copies", "huge", "nan"],
    queries=["members", "normal", "same"],
    dtype=DTYPES[:3],
    k=[1, 6],
    batch=[(), (2,)],
)
def test_strategy_with_anchors(strays, queries, dtype, k, batch):
    """The strays are neighbours across anchors, or have no distance from them."""
    count = POINTS // 2
    centres = randn(*batch, 5, 72)
    x2 = centres[..., torch.arange(count) % 5, :] + 0.01 * randn(*batch, count, 72)
    some = x2[..., 3::16, :]
    if strays == "between":
        steps = torch.linspace(0, 1, some.shape[-2], device=DEVICE)[:, None]
        some[:] = centres[..., :1, :].lerp(centres[..., 1:2, :], steps)
    elif strays == "copies":
        some[:] = x2[..., :1, :]
    elif strays != "none":
        some[..., ::4, 7] = math.nan if strays == "nan" else torch.finfo(dtype).max / 1e4
    x2 = x2.to(dtype)
    x1 = {"members": x2[..., :QUERIES, :].clone(), "same": x2}.get(queries)
    x1 = randn(*batch, QUERIES, 72, dtype=dtype) if x1 is None else x1
    with taking("gram"):
        kernels = kernels_of(partial(hipgrad.knn, x1, x2, k))
        check(x1, x2, k, exclude_self=queries == "same")
    assert ("assign_anchors" in kernels) == limits().sums_integers_exactly


@pairwise(route=["gram", "gram-half", "keys", "direct"], metric=METRICS, k=[5, 30])
def test_no_point_comes_without_its_earlier_copies(route, metric, k):
    """All distances are within the tolerance of each other, and the keys round them differently."""
    x1, x2 = points_for(route)
    rows = (1 + (3e-7 if x2.dtype == torch.float32 else 2e-3) * x2[:150]) * x2[-1]
    which = torch.randint(len(rows), (len(x2),), device=DEVICE)
    with taking(route):
        indices = check(x1[:20], rows[which], k, metric=metric)[1]
    taken = torch.zeros(20, len(x2), device=DEVICE).scatter(1, indices, 1)
    earlier = (which[:, None] == which).triu(1).float()
    assert not (taken * ((1 - taken) @ earlier)).any()


@pytest.mark.matrix_cores
@pairwise(metric=METRICS, noise=[1e-2, 1e-3, 1e-5], dtype=DTYPES[::2], adds_as=ARITHMETICS)
def test_long_sums_of_one_sign(metric, noise, dtype, adds_as):
    centres = 1 + randn(3, 1000).abs()
    centres[1:] *= randn(2, 1000).sign()
    x = centres[torch.randint(3, (400,), device=DEVICE)] + noise * randn(400, 1000)
    first = "in_place_filter" if dtype == torch.float16 else "gram_filter"
    with emulating(tiny=True, adds_as=adds_as), tuned({"neighbours.strategy": first, **GRAM_KEYS}):
        check(x[:20].to(dtype), x.to(dtype), 3, metric=metric, exclude_self=True)


@pairwise(route=ROUTES, metric=METRICS, padding=[0, math.nan, 6e4])
def test_padding_changes_nothing(route, metric, padding):
    x1, x2 = points_for(route, "few-clusters", (3,))
    counts = [torch.tensor(c, device=DEVICE) for c in ([QUERIES, 0, 9], [POINTS // 2, 7, 2])]
    for x, count in zip((x1, x2), counts, strict=True):
        x[torch.arange(x.shape[1], device=DEVICE) >= count[:, None]] = padding
    knn = partial(check, k=3, metric=metric, query_lengths=counts[0], lengths=counts[1])
    with taking(route):
        indices = knn(x1, x2)[1]
    assert (indices[1] == -1).all()
    found = step(
        lambda a, b: hipgrad.knn(a, b, **knn.keywords)[0], [x1, x2], x1.new_ones(indices.shape)
    )
    assert all(each.isfinite().all() and not each[1].any() for each in found[1:])


@pairwise(route=ROUTES, metric=METRICS, kind=[None, "distinct"])
def test_points_that_are_not_ordinary(route, metric, kind):
    x1, x2 = points_for(route, kind)
    large = 1e3 if x1.dtype == torch.float16 else 1e17 if metric == "inner_product" else 1e30
    for x in (x1, x2):
        x[1, -1], x[2] = math.nan, 0
        x[3] *= large
        x[4] /= large
    with taking(route):
        check(x1, x2, 5, metric=metric)


@pairwise(route=["gram", "gram-half", "in-place", "keys"], scale=[1e-30, 1e-12, 1e12, 1e30])
def test_the_cosine_has_no_scale(route, scale):
    x1, x2 = points_for(route)
    with taking(route):
        check(x1[:5] * scale, x2[:300] * scale, 3, metric="cosine")


@pairwise(route=["gram", "in-place", "keys"], metric=ANGULAR, layout=LAYOUTS)
def test_layout_changes_no_bit(route, metric, layout):
    x1, x2 = points_for(route)
    x1, x2 = LAYOUTS[layout](x1), LAYOUTS["odd-padded" if layout == "expanded" else layout](x2)
    knn = partial(hipgrad.knn, k=3, metric=metric)
    with taking(route):
        for pair in zip(knn(x1, x2), knn(x1.contiguous(), x2.contiguous()), strict=True):
            assert_same_bits(*pair)


@pairwise(queries=[1, 5, 9, 17, 33], metric=METRICS)
def test_direct_keys_of_a_few_queries(queries, metric):
    x1, x2 = points_for("keys", "distinct")
    with taking("keys"):
        check(x1[:queries], x2, 3, metric=metric, ties_are_exact=True)


@pairwise(metric=ANGULAR, dtype=DTYPES, sizes=[(1, 1), (40, 40), (300, 100), (1500, 1024)])
def test_a_large_share_of_the_gallery(metric, dtype, sizes):
    points, k = sizes
    check(randn(2, 3, 24, dtype=dtype), randn(points, 24, dtype=dtype), k, metric=metric)


@pytest.mark.parametrize("dtype", DTYPES)
def test_equal_rows_have_a_cosine_distance_of_zero(dtype):
    x = randn(50, 37, dtype=dtype)
    distances, indices = hipgrad.knn(x, torch.cat([4 * x, x]), 2, metric="cosine")
    assert not distances.any()
    assert torch.equal(indices, torch.arange(100, device=DEVICE).view(2, 50).T)


def test_inner_products_that_are_all_negative():
    x1, x2 = points_for("gram")
    with taking("gram"):
        assert (check(x1.abs(), -x2.abs(), 4, metric="inner_product")[0] > 0).all()


@pairwise(metric=ANGULAR, dtype=DTYPES, batches=[((2,), (2,)), ((3,), ()), ((), (3,))], k=[4, 33])
def test_angular_gradients(metric, dtype, batches, k):
    inputs = [
        randn(*batch, count, 19, dtype=dtype)
        for batch, count in zip(batches, (11, 30), strict=True)
    ]
    inputs[0][..., 0, :] = inputs[1][..., 1, :] = 0
    knn = partial(hipgrad.knn, k=k, metric=metric, lengths=torch.tensor(30, device=DEVICE))
    indices = knn(*inputs).indices

    def formula(a, b):
        every = angular(a[..., None, :], b[..., None, :, :], metric)
        return every.gather(-1, indices.clamp(min=0)).where(indices >= 0, math.inf)

    assert_step_accurate(lambda a, b: knn(a, b)[0], formula, inputs, LAYOUTS["reversed"])


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_the_gradient_of_the_cosine_has_the_inverse_scale(scale):
    points, grad = [randn(7, 5), randn(9, 5)], randn(7, 3)
    near = lambda a, b: hipgrad.knn(a, b, 3, metric="cosine")[0]  # noqa: E731
    plain, scaled = step(near, points, grad), step(near, [scale * x for x in points], grad)
    assert_close([scaled[0], *(scale * each for each in scaled[1:])], list(plain))


def test_a_subnormal_row_leaves_the_gradient_of_its_query_finite():
    points = [tensor([[1.0, 2.0]]), tensor([[1e-39, 0.0], [0.0, 1.0]])]
    found = step(
        lambda a, b: hipgrad.knn(a, b, 2, metric="cosine")[0], points, tensor([[1.0, 1.0]])
    )
    assert_close(found[1], tensor([[-0.4, 0.2]]) / 5**0.5)


@pytest.mark.large(4)
@pairwise(metric=METRICS, dtype=[torch.float16, torch.float32])
def test_a_few_queries_copy_nothing(metric, dtype):
    x1, x2 = randn(16, 256, dtype=dtype), randn(500000, 256, dtype=dtype)
    assert peak_bytes(lambda: hipgrad.knn(x1, x2, 10, metric=metric), DEVICE) <= x2.nbytes // 8
    check(x1[:2], x2, 10, metric=metric)


def assert_copies_tie(queries, distinct, which, k, p=2.0):
    """The gallery is `distinct[which]`. Copies come with one distance, from the first one on."""
    distances, indices = check(queries, distinct[which], k, p)
    copies = which[indices]
    are_equal = copies[:, :, None] == copies[:, None]
    assert not (are_equal & (distances[:, :, None] != distances[:, None])).any()
    earlier_copies = (torch.nn.functional.one_hot(which).cumsum(0).gather(1, which[:, None]) - 1)[
        :, 0
    ]
    assert torch.equal(are_equal.tril(-1).sum(-1), earlier_copies[indices])


@pytest.mark.matrix_cores
@pairwise(
    dtype=[torch.float32, torch.float64],
    features=[64, 251, 384],
    anchors=[False, True],
    queries=["gallery", "rows", "near"],
)
def test_copies_tie_in_chunks_whichever_way_their_cells_go(dtype, features, anchors, queries):
    """The first cell is crowded with near copies, and the others have a few failed pairs each."""
    distinct = randn(60, features, dtype=dtype)
    distinct[:8] = distinct[0] + 1e-3 * randn(8, features, dtype=dtype)
    which = torch.cat([torch.randint(12, (64,)), torch.randint(60, (130,))]).to(DEVICE)
    x1 = distinct[which][: None if queries == "gallery" else 70]
    if queries == "near":
        x1 = x1 + 1e-3 * torch.randn_like(x1)
    fields = {"distance.strategy": "gram", "neighbours.strategy": "select"}
    if anchors:
        fields |= {"distance.remedy_launches": 0, "distance.anchor_point_terms": 0}
    with tuned(fields):
        assert_copies_tie(x1, distinct, which, 90)


@pytest.mark.kernels
@pytest.mark.parametrize(("p", "strategy"), [(2, "gram"), (2, 0), (1, 0)])
def test_copies_tie_across_chunks(p, strategy):
    distinct, which = randn(400, 18), torch.randint(400, (5700,), device=DEVICE)
    fields = {"neighbours.strategy": "select", "neighbours.chunk_rows": 1024}
    with tuned(fields | {"distance.strategy": strategy}):
        assert_copies_tie(randn(1024, 18), distinct, which, 20, p)
