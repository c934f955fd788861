"""Each route beside ATen on seeded random calls: values, gradients, dtypes, strides and errors.

`make coverage` shows which branches of the routes and of the autograd rules these leave out.
"""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import func

from calls import WithoutGradient
from hipgrad._accuracy import TOLERANCE
from hipgrad._routing import force
from support import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    ON_GPU,
    error_of,
    laid_out,
    randn,
    routed_functions,
    routing,
    tensor,
    tf32,
)

pytestmark = pytest.mark.kernels
aten = torch.ops.aten
CALLS = 200 if ON_GPU else 60


class Draw(random.Random):
    """Makes a call's arguments. Now and then one of them is such that torch refuses the call."""

    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.choice([*DTYPES, torch.float32, torch.float32])

    def rarely(self, usual, *unusual):
        return self.choice(unusual) if self.random() < 0.04 else usual

    def size(self):
        return self.rarely(self.choice([1, 2, 3, 8, 17, 40]), 0)

    def shape(self, least=1, most=3):
        return [self.size() for _ in range(self.randint(least, most))]

    def dim(self, shape):
        return self.rarely(self.randint(-len(shape), len(shape) - 1) if shape else 0, 7)

    def factor(self):
        return self.rarely(self.choice([1, 1, 0, -2, 0.3]), 1e300, 1j, True)

    def broadcast(self, shape):
        return [self.choice([size, size, 1]) for size in shape][self.choice([0, 0, 1]) :]

    def laid_out(self, x):
        return LAYOUTS[self.choice(["contiguous"] * 4 + list(LAYOUTS))](x) if x.numel() else x

    def tensor(self, shape, dtype=None):
        shape = self.rarely(shape, [*shape[:-1], 5], [2, *shape], shape[1:])
        dtype = self.rarely(dtype or self.dtype, torch.float64, torch.float16)
        return self.laid_out(randn(*shape, dtype=dtype))

    def mask(self, shape):
        """Its bytes are not all 0 or 1."""
        return self.laid_out(torch.randint(3, shape, device=DEVICE).byte()).view(torch.bool)


def softmax(draw, name="softmax"):
    shape = draw.shape(0)
    x, dim = draw.tensor(shape), draw.dim(shape)
    if draw.random() < 0.15:
        backward = getattr(aten, f"_{name}_backward_data")
        dtype = draw.rarely(x.dtype, torch.bfloat16)
        # The CPU's kernel does not check its shapes, and so may read out of bounds.
        y = getattr(draw.laid_out(torch.randn_like(x)), name)(-1)
        return lambda g, y: backward(g, y, dim, y.dtype if dtype == x.dtype else dtype), [x, y]
    dtype = draw.choice([None, None, torch.float32])
    hidden = torch.rand(x.shape, device=DEVICE) < draw.choice([0, 0, 0.3])
    return lambda x: getattr(x, name)(dim, None if x.dtype == torch.float64 else dtype), [
        draw.laid_out(x.masked_fill(hidden, -math.inf))
    ]


def cross_entropy(draw):
    classes, rows = draw.choice([1, 2, 21, 64, 301]), draw.shape()
    ignore_index = draw.choice([-100, -100, 0, 255])
    target = torch.randint(classes, draw.rarely(rows, [*rows, 2]), device=DEVICE)
    target[torch.rand(target.shape, device=DEVICE) < draw.choice([0, 0.3, 0.3, 1])] = ignore_index
    target = draw.laid_out(target).to(draw.rarely(torch.long, torch.int))
    weight = draw.choice([None, randn(draw.rarely(classes, 400), dtype=draw.dtype).abs()])
    options = {
        "ignore_index": ignore_index,
        "reduction": draw.choice(["mean", "sum", "none"]),
        "label_smoothing": draw.rarely(draw.choice([0, 0, 0.2, 1]), 2),
    }

    def loss(x):
        return F.cross_entropy(x, target, weight if weight is None else weight.to(x), **options)

    return loss, [draw.laid_out(3 * randn(rows[0], classes, *rows[1:], dtype=draw.dtype))]


def metric(draw):
    return draw.rarely(draw.choice([2, 2, 2, 1, 0, 1.5, 3, 2.5, math.inf]), -1)


def pdist(draw):
    return partial(torch.pdist, p=metric(draw)), [draw.tensor([2 + draw.size(), 1 + draw.size()])]


def cdist(draw):
    batch, features = draw.shape(0, 1), draw.size()
    mode = draw.choice(["use_mm_for_euclid_dist_if_necessary", "donot_use_mm_for_euclid_dist"])
    sides = [draw.tensor([*draw.broadcast(batch), draw.size(), features]) for _ in range(2)]
    return partial(torch.cdist, p=metric(draw), compute_mode=mode), sides


def product(draw, name):
    batch = [draw.size()] if "b" in name else []
    m, n, k = draw.shape(3, 3)
    inputs, options = [draw.tensor([*batch, m, k]), draw.tensor([*batch, k, n])], {}
    if "add" in name:
        inputs.insert(0, draw.tensor(draw.broadcast([*batch, m, n])))
        options = {"alpha": draw.factor(), "beta": draw.factor()}
    function = partial(getattr(torch, name), **options)
    if draw.random() < 0.7:
        return function, inputs
    layout = draw.choice([{}, {}, {"offset": 1}, {"offset": 3}, {"padding": 8}])

    def with_out(*inputs):
        out = laid_out(inputs[-1].new_zeros(*batch, m, n), **layout)
        assert function(*(x.detach() for x in inputs), out=out) is out
        return out

    return with_out, inputs


def binary(draw, name):
    shape = draw.shape(0, 4)
    first = draw.tensor(draw.broadcast(shape))
    second = draw.choice(
        [
            lambda: draw.tensor(draw.broadcast(shape)),
            lambda: draw.tensor(draw.broadcast(shape), draw.choice(DTYPES)),
            lambda: draw.mask(draw.broadcast(shape)),
            lambda: draw.choice([3, 0.1, 1e3]),
            lambda: tensor(draw.choice([3, 65536.0]), draw.choice([torch.float32, torch.long])),
        ]
    )()
    options = {"alpha": draw.factor()} if name in ("add", "sub") else {}
    if not isinstance(second, torch.Tensor):
        return lambda x: getattr(torch, name)(x, second, **options), [first]
    return partial(getattr(torch, name), **options), draw.sample([first, second], 2)


def summed(draw):
    shape = draw.shape(1, 4)
    dims = draw.rarely(sorted({draw.dim(shape) for _ in range(2)}), [], None)
    dtype = draw.rarely(None, torch.float64)
    options = {"dim": dims, "keepdim": draw.choice([False, True]), "dtype": dtype}
    return partial(torch.sum, **options), [draw.tensor(shape)]


def copy(draw):
    shape, dtype = draw.shape(0, 4), draw.choice(DTYPES)
    layout = LAYOUTS[draw.choice(list(LAYOUTS)) if all(shape) else "contiguous"]
    source = draw.tensor(draw.broadcast(shape))
    source = draw.rarely(source, source > 0, source.long())

    def copied(x):
        target = x.new_zeros(shape, dtype=x.dtype if x.dtype == torch.float64 else dtype)
        return layout(target).copy_(x)

    return copied, [source]


ROUTES = {
    "softmax": softmax,
    "log_softmax": partial(softmax, name="log_softmax"),
    "cross_entropy": cross_entropy,
    "pdist": pdist,
    "cdist": cdist,
    **{name: partial(product, name=name) for name in ("baddbmm", "bmm", "mm", "addmm")},
    **{name: partial(binary, name=name) for name in ("add", "sub", "mul", "div")},
    "sum": summed,
    "copy_": copy,
}


def grad_for(result):
    steps = torch.arange(result.numel(), device=DEVICE).view(result.shape)
    return (steps * 5 % 7 - 2.5).to(result.dtype)


def trained(function, inputs, wanted, after=lambda result: result):
    leaves = [x.detach().requires_grad_(w) for x, w in zip(inputs, wanted, strict=True)]
    result = function(*leaves)
    if not result.requires_grad:
        return [result]
    leaves = [x for x in leaves if x.requires_grad]
    return [
        result,
        *torch.autograd.grad(after(result), leaves, grad_for(result), allow_unused=True),
    ]


def transformed(function, inputs, wanted):
    def loss(*inputs):
        result = function(*inputs)
        return (result * grad_for(result)).sum()

    return list(func.jacrev(loss, tuple(i for i, w in enumerate(wanted) if w))(*inputs))


def inferred(function, inputs, wanted):
    with torch.inference_mode():
        return [function(*inputs)]


def under_autocast(function, inputs, wanted):
    return trained(torch.autocast(DEVICE, torch.bfloat16)(function), inputs, wanted)


USES = [
    *[trained] * 4,
    partial(trained, after=WithoutGradient.apply),
    *(transformed, inferred, under_autocast),
]


def outcome(use, function, inputs, wanted):
    try:
        return use(function, inputs, wanted)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        return type(error), str(error).splitlines()[0]


def described(x):
    """The stride of a dimension matters only if there is a step to take along it."""
    if x is None:
        return None
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return x.dtype, x.shape, x.requires_grad, strides if x.numel() else None


def compare(function, inputs, use, wanted, allows_tf32):
    """Returns the functions that were routed."""
    before = [(x.data_ptr(), x._version, x.clone()) for x in inputs]
    with tf32(allows_tf32 and ON_GPU):
        expected = outcome(use, function, inputs, wanted)
        with force():
            actual = outcome(use, function, inputs, wanted)
    routed = routed_functions()
    for x, (address, version, values) in zip(inputs, before, strict=True):
        assert (x.data_ptr(), x._version) == (address, version)
        assert torch.equal(x != 0, values != 0) if x.dtype == torch.bool else torch.equal(x, values)
    if isinstance(expected, tuple) or isinstance(actual, tuple):
        assert actual == expected
        return set()

    assert described(actual[0]) == described(expected[0])
    assert [x and x[:2] for x in map(described, actual)] == [
        x and x[:2] for x in map(described, expected)
    ]
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    types = [x.dtype for x in (*inputs, *expected) if x is not None and x.is_floating_point()]
    tolerance = max(
        [0] + [TOLERANCE[each] for each in types + [torch.bfloat16] * (use is under_autocast)]
    )
    for ours, torchs, exact in zip(actual, expected, use(function, wide, wanted), strict=True):
        if ours is None:
            continue
        ours, torchs, exact = (x.detach().double() for x in (ours, torchs, exact))
        finite = torchs.isfinite()
        # Where torch has no finite value, we have the same or the right one.
        same = (ours == torchs) | (ours.isnan() & torchs.isnan())
        assert (finite | same | (ours.isfinite() & exact.isfinite())).all()
        assert ours[finite].isfinite().all()
        ours, torchs, exact = (x[finite & exact.isfinite()] for x in (ours, torchs, exact))
        rounding = tolerance * (exact.norm().item() + math.sqrt(exact.numel()))
        assert error_of(ours, exact) <= 1.5 * error_of(torchs, exact) + rounding
    return routed


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ROUTES)
def test_route(name, request):
    calls, routed = CALLS * (20 if request.config.getoption("--long") else 1), 0
    for seed in range(calls):
        torch.manual_seed(seed)
        draw = Draw(f"{name} {seed}")
        function, inputs = ROUTES[name](draw)
        wanted = [x.is_floating_point() and draw.random() < 0.8 for x in inputs]
        use = draw.choice(USES) if any(wanted) else trained
        try:
            routed += name in compare(function, inputs, use, wanted, draw.random() < 0.3)
        except AssertionError as error:
            arguments = [(x.shape, x.stride(), x.dtype) for x in inputs]
            raise AssertionError(f"seed {seed}: {use} of {function} on {arguments}") from error
    assert routed > calls / 4


# Calls that the draws are unlikely to make.

half = partial(randn, dtype=torch.float16)
RARE = {
    "misaligned-out": lambda: (
        lambda c, a, b: torch.addmm(
            c.detach(), a.detach(), b.detach(), out=laid_out(c.detach(), offset=1)
        ),
        [half(64, 64), half(64, 4), half(4, 64)],
    ),
    "sum-of-cdist": lambda: (
        func.jacrev(lambda a, b: torch.cdist(a, b).sum()),
        [randn(5, 3), randn(4, 3)],
    ),
    "bytes-of-a-bool": lambda: (
        torch.mul,
        [randn(3, 64), torch.full((64,), 2, dtype=torch.uint8, device=DEVICE).view(torch.bool)],
    ),
    "wide-number": lambda: (torch.mul, [half(8, 8).T / 64, tensor(65536.0)]),
    "4-d-baddbmm": lambda: (torch.baddbmm, [randn(2, 2, 3, 3) for _ in range(3)]),
    "half-cdist": lambda: (partial(torch.cdist, p=1), [half(4, 3), half(5, 3)]),
    "half-pdist": lambda: (torch.pdist, [half(4, 3)]),
    "strided-pdist": lambda: (aten._pdist_forward, [randn(4, 3).T]),
    "no-such-mode": lambda: (lambda a: aten._cdist_forward(a, a, 1, 3), [randn(4, 3)]),
    "float-to-float": lambda: (lambda x: aten._softmax(x, 0, True), [randn(4, 3)]),
    "overlapping-copy": lambda: (lambda x: x.clone()[:1].expand(4, 3).copy_(x), [randn(4, 3)]),
}


@pytest.mark.parametrize("name", RARE)
def test_rare_call(name):
    function, inputs = RARE[name]()
    compare(function, inputs, trained, [False] * len(inputs), allows_tf32=False)


def test_a_wide_number_gives_torchs_bits():
    x, number = half(8, 8).T / 64, tensor(65536.0)
    with force():
        actual = x * number
    assert torch.equal(actual, x * number)


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_confident_half_loss_is_as_accurate_as_torchs(weighted, smoothing):
    x, target = randn(64, 300, dtype=torch.bfloat16), torch.arange(64, device=DEVICE)
    x[target, target] = 14
    weight = randn(300, dtype=torch.bfloat16).abs() + 1 if weighted else None

    def loss(x):
        options = {"reduction": "none", "label_smoothing": smoothing}
        return F.cross_entropy(x, target, weight if weight is None else weight.to(x), **options)

    with routing("cross_entropy"):
        actual = trained(loss, [x], [True])
    for ours, torchs, exact in zip(
        actual, trained(loss, [x], [True]), trained(loss, [x.double()], [True]), strict=True
    ):
        assert error_of(ours, exact) <= 1.2 * error_of(torchs, exact)
