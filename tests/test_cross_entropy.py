"""cross_entropy."""

import math
import re
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close

import hipgrad
import test_softmax
from hipgrad._measure import peak_bytes, step
from support import (
    BOTH,
    DEVICE,
    DTYPES,
    LAYOUTS,
    any_layout,
    assert_accurate,
    assert_same_bits,
    assert_stops_the_program,
    derivatives_along,
    kernels_of,
    opinfo_samples,
    pairwise,
    randn,
    tensor,
)

ops = torch.ops.hipgrad
REDUCTIONS = ["mean", "sum", "none"]
# Softmax's cases, each as (N, C, ...).
SHAPES = {
    name: shape if dim == 1 else (1, *shape) if dim == 0 else (math.prod(shape[:-1]), shape[-1])
    for name, (shape, dim, _) in test_softmax.STRATEGIES.items()
    if name != "scattered"
} | {
    "thread-rows": (3, 7, 1501),
    "thread-pairs": (2, 2, 301),
    "thread-vectors": (3, 21, 364),
    "thread-parts": (2, 301, 260),
}
OPTIONS = {
    "plain": (False, 0.0),
    "weighted": (True, 0.0),
    "smoothed": (False, 0.2),
    "both": (True, 0.2),
}


def targets_for(x, ignored=0.2):
    target = torch.randint(x.shape[1], x.select(1, 0).shape)
    target[torch.rand(target.shape) < ignored] = -100
    target.view(-1)[0], target.view(-1)[-1] = 0, x.shape[1] - 1
    return target.to(DEVICE)


def aten(x, target, weight=None, label_smoothing=0.0, **options):
    """Over long smoothed rows, the gradient of ATen's own log_softmax drifts by 1e-13."""
    weight = None if weight is None else weight.double()
    if label_smoothing:  # This projects the drift out.
        x = x - x.logsumexp(min(x.dim() - 1, 1), True)
    return functional.cross_entropy(x, target, weight, label_smoothing=label_smoothing, **options)


def check(x, target, options="plain", reduction="mean", **more):
    weighted, smoothing = OPTIONS[options]
    weight = randn(x.shape[1], dtype=x.dtype).abs() + 0.5 if weighted else None
    more |= {
        "target": target,
        "weight": weight,
        "reduction": reduction,
        "label_smoothing": smoothing,
    }
    grad = randn(*target.shape, dtype=x.dtype) if reduction == "none" else tensor(48, x.dtype)
    loss, gradient = step(partial(hipgrad.cross_entropy, **more), [x], grad)
    expected = step(partial(aten, **more), [x.double()], grad)
    assert loss.dtype == gradient.dtype == x.dtype
    assert_accurate(loss, expected[0], what="loss")
    assert_accurate(gradient.movedim(1, -1), expected[1].movedim(1, -1), what="gradient")


@pairwise(strategy=SHAPES, dtype=DTYPES, options=OPTIONS, reduction=REDUCTIONS, tiny=BOTH)
def test_strategy(strategy, dtype, options, reduction, tiny):
    x = 3 * randn(*SHAPES[strategy], dtype=dtype)
    check(x, targets_for(x), options, reduction)


@pairwise(strategy=SHAPES, smoothing=[0.0, 0.2])
def test_backward_without_saved_summaries(strategy, smoothing):
    x = 3 * randn(*SHAPES[strategy])
    target = targets_for(x)
    found = ops._cross_entropy_backward(tensor(2), x, target, None, None, None, -100, smoothing)
    reference = partial(aten, target=target, reduction="sum", label_smoothing=smoothing)
    expected = step(reference, [x.double()], tensor(2))[1]
    assert_accurate(found.movedim(1, -1), expected.movedim(1, -1))


@pytest.mark.kernels
@pytest.mark.parametrize(
    "strategy", ["cluster-rows", "split-columns", "split-boxes", "thread-parts"]
)
def test_long_rows_are_read_once_each_way(strategy):
    x = randn(*SHAPES[strategy])
    loss = partial(hipgrad.cross_entropy, target=targets_for(x))
    launched = kernels_of(lambda: step(loss, [x], tensor(1)))
    assert len(re.findall("softmax_(?:rows|columns|boxes|threads)", launched)) == 2


@pairwise(
    strategy=["short-rows", "block-rows", "columns", "boxes"], layout=LAYOUTS, options=OPTIONS
)
def test_layout(strategy, layout, options):
    x = randn(*SHAPES[strategy], dtype=torch.bfloat16)
    check(LAYOUTS[layout](x), LAYOUTS[layout](targets_for(x)), options, "none")


@given(st.data())
def test_any_shape_and_layout(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 16, 21]), min_size=1, max_size=3))
    shape.insert(1, data.draw(st.integers(2, 140)))
    torch.manual_seed(sum(shape))
    x = data.draw(any_layout(randn(*shape, dtype=data.draw(st.sampled_from(DTYPES)))))
    options = data.draw(st.sampled_from(list(OPTIONS)))
    check(x, targets_for(x), options, data.draw(st.sampled_from(REDUCTIONS)))


def test_shifted_logits_of_a_language_model():
    x = randn(2, 6, 1003, dtype=torch.bfloat16)[:, :-1].transpose(1, 2)
    check(x, targets_for(x))


def test_opinfo_samples():
    for sample in opinfo_samples("nn.functional.cross_entropy", torch.float32):
        actual, expected = (
            step(
                lambda x, f=f, s=sample: f(x, *s.args, **s.kwargs).sum(), [sample.input], tensor(1)
            )
            for f in (hipgrad.cross_entropy, functional.cross_entropy)
        )
        assert_close(actual, expected, equal_nan=True)


@pairwise(shape=[(5,), (3, 5), (2, 5, 3)], options=OPTIONS, reduction=REDUCTIONS, soft=BOTH)
def test_derivatives(shape, options, reduction, soft):
    weighted, smoothing = OPTIONS[options]
    x = randn(*shape, dtype=torch.float64).requires_grad_()
    target = targets_for(x, 0.4) if x.dim() > 1 else tensor(3, torch.long)
    settings = {
        "target": torch.rand_like(x) if soft else target,
        "weight": randn(5, dtype=torch.float64).abs() if weighted else None,
        "reduction": reduction,
        "label_smoothing": smoothing,
    }
    ours = partial(hipgrad.cross_entropy, **settings)
    assert_close(ours(x), aten(x, **settings))
    assert gradcheck(ours, x, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(ours, x, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("weight_dim", [None, 0])
def test_vmap_over_targets_and_weights(weight_dim, reduction):
    x, weights = randn(3, 4, 200, dtype=torch.float64), randn(3, 200, dtype=torch.float64).abs()
    target = torch.stack([targets_for(each) for each in x])

    def both(function):
        options = {"reduction": reduction, "label_smoothing": 0.1}
        return torch.func.grad_and_value(lambda *xs: function(*xs, **options).sin().sum())

    weight = weights if weight_dim == 0 else weights[0]
    found = torch.vmap(both(hipgrad.cross_entropy), (0, 0, weight_dim))(x, target, weight)
    each = map(both(aten), x, target, weight.expand(3, -1))
    assert_close(found, tuple(map(torch.stack, zip(*each, strict=True))))


def test_opcheck():
    x = LAYOUTS["channels-last"](randn(2, 300, 3, dtype=torch.float16)).requires_grad_()
    target, weight = targets_for(x), randn(300).abs()
    torch.library.opcheck(ops.cross_entropy, (x, target, weight), {"label_smoothing": 0.1})
    torch.library.opcheck(ops.cross_entropy, (x, target), {"reduction": "none"})
    arguments = (randn(2, 3), x, target, weight, None, None, -100, 0.0)
    torch.library.opcheck(ops._cross_entropy_backward, arguments)


def test_autocast_reads_half_logits_and_gives_float32():
    x = randn(7, 300, dtype=torch.bfloat16).requires_grad_()
    target, saved = targets_for(x), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with torch.autocast(DEVICE, torch.bfloat16), hooks:
        loss = hipgrad.cross_entropy(x, target)
    expected = step(partial(aten, target=target), [x.double()], tensor(1))
    assert loss.dtype == torch.float32
    assert_accurate(loss, expected[0])
    assert_accurate(torch.autograd.grad(loss, x)[0], expected[1])
    assert [t.data_ptr() for t in saved if t.numel() > 3 * len(x)] == [x.data_ptr()]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 50257), (4, 21, 128, 128)])
def test_peak_memory_is_the_gradient(shape):
    x = randn(*shape, dtype=torch.bfloat16)
    target, grad = targets_for(x), tensor(1, x.dtype)
    peak = peak_bytes(
        lambda: step(partial(hipgrad.cross_entropy, target=target), [x], grad), DEVICE
    )
    assert peak <= x.nbytes + 16 * target.numel() + 64


# Hard inputs.


@pairwise(strategy=["short-rows", "cluster-rows", "columns", "boxes"], smoothing=[0.0, 0.2])
def test_every_target_ignored(strategy, smoothing):
    x = randn(*SHAPES[strategy])
    target = torch.full_like(targets_for(x), -100)
    loss = partial(hipgrad.cross_entropy, target=target, label_smoothing=smoothing)
    mean, gradient = step(loss, [x], tensor(1))
    assert mean.isnan()
    assert not gradient.any()
    assert loss(x, reduction="sum") == 0


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_a_mean_over_targets_of_no_weight_is_nan(smoothing):
    options = {"target": tensor([0, 0], torch.long), "weight": tensor([0, 1, 1])}
    loss = partial(hipgrad.cross_entropy, label_smoothing=smoothing, **options)
    assert loss(randn(2, 3)).isnan()
    assert torch.vmap(loss)(randn(4, 2, 3)).isnan().all()
    assert torch.autograd.functional.vhp(loss, randn(2, 3), randn(2, 3))[1].isnan().all()


@pairwise(strategy=["short-rows", "cluster-rows", "columns", "boxes"], dtype=DTYPES[1:3])
def test_smoothing_over_classes_masked_with_the_least_float(strategy, dtype):
    x = randn(*SHAPES[strategy], dtype=dtype)
    x[:, -2:] = torch.finfo(dtype).min
    options = {"target": targets_for(x[:, :-2]), "reduction": "none", "label_smoothing": 0.1}
    assert_accurate(hipgrad.cross_entropy(x, **options), aten(x.double(), **options))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.long])
def test_ignore_index_beyond_the_classes(dtype):
    x, weight = randn(5, 3), randn(3).abs()
    target = tensor([255, 0, 2, 255, 1], dtype)
    options = {"weight": weight, "ignore_index": 255, "label_smoothing": 0.2}
    assert_accurate(
        hipgrad.cross_entropy(x, target, **options), aten(x.double(), target.long(), **options)
    )


@pytest.mark.parametrize(
    ("strategy", "bad"),
    [
        ("short-rows", -1),
        ("cluster-rows", 2**32),
        ("columns", 2**62),
        ("boxes", None),
        ("thread-rows", None),
    ],
)
def test_a_target_out_of_range_stops_the_program(strategy, bad):
    shape = SHAPES[strategy]
    code = (
        f"x = torch.ones{shape}; target = x[:, 0].long(); target.view(-1)[-1] = {bad or shape[1]}; "
        "hipgrad.cross_entropy(x, target)"
    )
    assert_stops_the_program(code, "hipgrad.cross_entropy: target must be a class")


@pairwise(strategy=SHAPES, value=[math.nan, -math.inf, math.inf], options=OPTIONS)
def test_an_ignored_row_has_no_effect_whatever_it_holds(strategy, value, options):
    weighted, smoothing = OPTIONS[options]
    x = randn(*SHAPES[strategy])
    target, grad = targets_for(x), randn(*x.select(1, 0).shape)
    target.view(-1)[0] = -100
    weight = randn(x.shape[1]).abs() if weighted else None
    loss = partial(
        hipgrad.cross_entropy,
        target=target,
        weight=weight,
        reduction="none",
        label_smoothing=smoothing,
    )
    ignored = target == -100
    spoiled = step(
        loss, [x.masked_fill(ignored.unsqueeze(1), value)], grad.masked_fill(ignored, value)
    )
    assert_close(spoiled, step(loss, [x], grad), rtol=0, atol=0)


@pairwise(value=[math.nan, -math.inf], reduction=REDUCTIONS, smoothing=[0.0, 0.2])
def test_an_ignored_row_has_no_higher_derivative(value, reduction, smoothing):
    x, direction, target = randn(3, 5), randn(3, 5), tensor([1, -100, 4], torch.long)
    loss = partial(
        hipgrad.cross_entropy, target=target, reduction=reduction, label_smoothing=smoothing
    )
    spoiled = (each.index_fill(0, target[:1], value) for each in (x, direction))
    assert_close(derivatives_along(loss, *spoiled), derivatives_along(loss, x, direction))


@pytest.mark.parametrize("strategy", SHAPES)
def test_confident_predictions_and_a_large_offset(strategy):
    x = randn(*SHAPES[strategy])
    target = targets_for(x, ignored=0)
    x.scatter_(1, target.unsqueeze(1), 24)
    check(x + 1e4, target, reduction="none")


@pairwise(strategy=["short-rows", "cluster-rows", "columns", "boxes"], smoothing=[0.0, 0.2])
def test_non_finite_logits(strategy, smoothing):
    for value in (-math.inf, math.inf, math.nan):
        x = randn(*SHAPES[strategy])
        x[0, : x.shape[1] // 2] = value
        options = {"target": targets_for(x, 0), "reduction": "none", "label_smoothing": smoothing}
        assert_accurate(hipgrad.cross_entropy(x, **options), aten(x.double(), **options))


def test_float16_mean_of_two_million_positions():
    x = randn(2, 2, 2**20, dtype=torch.float16)
    target = targets_for(x)
    assert_accurate(hipgrad.cross_entropy(x, target), aten(x.double(), target))


def test_logits_are_unchanged():
    logits = randn(5, 700).requires_grad_().exp()
    before = logits.detach().clone()
    hipgrad.cross_entropy(logits, targets_for(logits)).backward()
    assert_same_bits(logits.detach(), before)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(0, 3), (2, 3, 0), (4, 1)])
def test_empty_and_one_class(shape, reduction):
    x = randn(*shape)
    target = torch.zeros_like(x.select(1, 0), dtype=torch.long)
    actual, expected = (
        step(lambda x, f=f: f(x, target, reduction=reduction).sum(), [x], tensor(1))
        for f in (hipgrad.cross_entropy, functional.cross_entropy)
    )
    assert_close(actual, expected, equal_nan=True)


@pytest.mark.large(24)
def test_more_than_four_billion_elements():
    x = torch.randn(98256, 50000, dtype=torch.float16, device=DEVICE)
    target, grad = targets_for(x), randn(len(x), dtype=x.dtype)
    found = step(partial(hipgrad.cross_entropy, target=target, reduction="none"), [x], grad)
    for rows in (slice(0, 9), slice(85890, 85910), slice(-9, None)):
        reference = partial(aten, target=target[rows], reduction="none")
        for ours, expected in zip(
            found, step(reference, [x[rows].double()], grad[rows]), strict=True
        ):
            assert_accurate(ours[rows], expected)


# Bad input.

X, T = randn(4, 3), tensor([0, 1, 2, 0], torch.long)
loss = hipgrad.cross_entropy
backward = partial(ops._cross_entropy_backward, ignore_index=-100, smoothing=0)
BAD_CALLS = [
    (ValueError, "batch size of input, 4, but has shape [3]", lambda: loss(X, T[1:])),
    (RuntimeError, "target must have shape [4], but has [4, 1]", lambda: loss(X, T[:, None])),
    (RuntimeError, "target must have dtype torch.int64", lambda: loss(X, T.int())),
    (RuntimeError, "target must be on the device", lambda: loss(X, T.to("meta"))),
    (TypeError, "target must be a tensor", lambda: loss(X, None)),
    (RuntimeError, "input must be float16", lambda: loss(X.long(), T)),
    (RuntimeError, "a dimension for its classes", lambda: loss(X[0, 0], T[0])),
    (RuntimeError, "classes, but has 0", lambda: loss(X[:, :0], T)),
    (RuntimeError, "weight must have shape [3]", lambda: loss(X, T, X[:, 0])),
    (RuntimeError, "weight has no derivative", lambda: loss(X, T, X[0].clone().requires_grad_())),
    (ValueError, 'but is "max"', lambda: loss(X, T, reduction="max")),
    (RuntimeError, "label_smoothing must be in [0, 1]", lambda: loss(X, T, label_smoothing=1.5)),
    (RuntimeError, "ignore_index needs targets", lambda: loss(X, X, ignore_index=1)),
    (RuntimeError, "grad must have shape [4]", lambda: backward(X[0], X, T, None, None, None)),
    (RuntimeError, "saved must have shape", lambda: backward(X[0, 0], X, T, None, None, X[1:])),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD_CALLS, ids=[c[1] for c in BAD_CALLS])
def test_bad_input(error, message, call):
    with pytest.raises(error, match=re.escape(message)):
        call()
    assert_accurate(loss(X, T), aten(X.double(), T))


@pairwise(probabilities=[False, True], of_loss=DTYPES[1:], dtype=DTYPES)
def test_the_type_of_the_loss(probabilities, of_loss, dtype):
    x = randn(6, 70, dtype=dtype).requires_grad_()
    target = randn(6, 70).softmax(1) if probabilities else torch.arange(6, device=DEVICE)
    exact = x.detach().double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(
        exact, target.double() if probabilities else target
    )
    loss = hipgrad.cross_entropy(x, target, dtype=of_loss)
    assert loss.dtype == of_loss
    assert_accurate(loss, expected)
    assert_accurate(*torch.autograd.grad(loss, x), *torch.autograd.grad(expected, exact))
    with pytest.raises(RuntimeError, match="dtype"):
        hipgrad.cross_entropy(x, target, dtype=torch.long)
