"""linear_cross_entropy against the formula in float64."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import hipgrad
from hipgrad._accuracy import accuracy
from hipgrad._measure import peak_bytes
from hipgrad._tuning import tuned
from support import (
    BOTH,
    DEVICE,
    DTYPES,
    HALVES,
    LAYOUTS,
    assert_accurate,
    assert_same_bits,
    assert_stops_the_program,
    pairwise,
    randn,
    routing,
)

# Tunings under which small problems reach each way of computing them.
WAYS = {
    "default": {},
    "medium-tiles": {"linear_loss.large_least_classes": 1 << 20},
    "rows": {"linear_loss.strategy": "rows"},
    "chunks": {"linear_loss.chunk_bytes": 40 << 10},
}
OPTIONS = {
    "plain": {},
    "scaled": {"scale": -0.7, "z_loss": 0.01},
    "capped": {"scale": 2.0, "softcap": 7.0},
    "smoothed": {"label_smoothing": 0.2, "softcap": 5.0, "z_loss": 1e-3},
}
REDUCTIONS = ["mean", "sum", "none"]


def assert_within_bound(actual, reference, what):
    """A half type's terms are rounded, so the manual allows an element more error."""
    assert actual.shape == reference.shape, what
    found = accuracy(actual, reference, element_slack=3 if actual.dtype in HALVES else 1)
    assert found.excess <= 1, f"{what}: {found}"


def formula(x, w, bias=None, *, target, scale=1.0, softcap=None, z_loss=0.0, **options):
    reduction, weight = options.pop("reduction", "mean"), options.pop("weight", None)
    counted = target != options.get("ignore_index", -100)
    logits = F.linear(x.where(counted[..., None], 0), w, bias) * scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    weight = None if weight is None else weight.to(logits.dtype)
    flat = logits.reshape(-1, len(w)), target.flatten(), weight
    losses = F.cross_entropy(*flat, reduction="none", **options).view(target.shape)
    losses = losses + z_loss * logits.logsumexp(-1).square() * counted if z_loss else losses
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    return losses.sum() / (counted.sum() if weight is None else weight[target[counted]].sum())


def ours(x, w, bias=None, *, target, **options):
    return hipgrad.linear_cross_entropy(x, w, target, linear_bias=bias, **options)


def early(x, w, bias=None, *, target, classes=None, reduction="sum", weight=None, **options):
    """The loss with early sums for the first `classes`, which small half types would not get."""
    counted = target != -100
    total = (counted if weight is None else weight[target] * counted).sum(dtype=torch.float64)
    settings = [options.get(key) or 0.0 for key in ("softcap", "label_smoothing", "z_loss")]
    bias = None if bias is None else bias.to(torch.promote_types(x.dtype, torch.float32))
    given = x, w, bias, target, weight, total if reduction == "mean" else None, -100
    wanted = 0b011 if bias is None else 0b111
    how = [options.get("scale", 1.0), *settings], True, False, wanted, classes or len(w)
    return torch.ops.hipgrad._linear_loss(*given, *how)[0]


LOSSES = {"mean": (ours, "mean"), "none": (ours, "none"), "early": (early, "mean")}


def check_as(loss, *arguments, **options):
    return check(*arguments, function=LOSSES[loss][0], reduction=LOSSES[loss][1], **options)


def problem(tokens, width, classes, dtype=torch.float32, *, biased=False):
    """The inputs and targets. The first and last class are targets, and every fifth is ignored."""
    inputs = [randn(tokens, width, dtype=dtype), randn(classes, width) * 2 / max(width, 1) ** 0.5]
    inputs = [x.to(dtype) for x in inputs + [randn(classes)] * biased]
    target = torch.randint(classes, (tokens,))
    target[:1], target[-1:], target[2:-1:5] = 0, classes - 1, -100
    return inputs, target.to(DEVICE)


def step(function, inputs, grad=None, wanted=None):
    leaves = [x.detach().requires_grad_(not wanted or i in wanted) for i, x in enumerate(inputs)]
    loss = function(*leaves)
    grad = torch.ones_like(loss) if grad is None else grad.to(loss.dtype).expand_as(loss)
    return loss.detach(), *torch.autograd.grad(loss, [x for x in leaves if x.requires_grad], grad)


def check(inputs, target, grad=None, wanted=None, function=ours, **options):
    if grad is None:
        grad = randn(*target.shape) if options.get("reduction") == "none" else torch.tensor(0.3)
    grad = grad.to(DEVICE)
    actual = step(partial(function, target=target, **options), inputs, grad, wanted)
    exact = [x.double() for x in inputs]
    expected = step(partial(formula, target=target, **options), exact, grad, wanted)
    assert actual[0].dtype == torch.promote_types(inputs[0].dtype, torch.float32)
    assert {x.dtype for x in actual[1:]} == {inputs[0].dtype}
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_within_bound(*pair, f"gradient {index - 1}" if index else "loss")
    return actual


@pairwise(dtype=DTYPES, way=WAYS, options=OPTIONS, reduction=REDUCTIONS, biased=BOTH, tiny=BOTH)
def test_each_strategy(dtype, way, options, reduction, biased, tiny):
    inputs, target = problem(139, 72, 531, dtype, biased=biased)
    weight = torch.rand(531, device=DEVICE) + 0.1 if biased else None
    with tuned(WAYS[way]):
        check(inputs, target, reduction=reduction, weight=weight, **OPTIONS[options])


@pytest.mark.matrix_cores
@pairwise(dtype=HALVES, way=["default", "medium-tiles"], width=[8, 200, 328], tiny=BOTH)
def test_strategy_with_runs_of_tiles(dtype, way, width, tiny):
    """The input stays in shared memory for the first widths, and is loaded again for the last."""
    inputs, target = problem(40, width, 1100, dtype)
    with tuned(WAYS[way] | {"linear_loss.block_overhead_steps": 32}):
        check_as("early", inputs, target)


@pairwise(
    dtype=DTYPES,
    shape=[(150, 200, 67), (9, 40, 1100), (20, 64, 3), (1030, 24, 5)],
    way=["default", "chunks"],
    options=OPTIONS,
    wanted=[None, (0,), (1, 2)],
)
def test_strategy_for_logits_that_are_smaller_than_the_gradients(
    dtype, shape, way, options, wanted
):
    inputs, target = problem(*shape, dtype, biased=True)
    with tuned(WAYS[way]):
        check(inputs, target, wanted=wanted, reduction="none", **OPTIONS[options])


@pytest.mark.kernels
@pairwise(
    dtype=HALVES,
    shape=[(520, 256, 40), (9, 256, 531), (520, 520, 256)],
    options=OPTIONS,
    wanted=[None, (1, 2)],
    scale=[2.0**-12, 1.0, 64.0],
    tiny=[True],
)
def test_strategy_in_which_the_products_round(dtype, shape, options, wanted, scale, tiny):
    """On the tiny device these gradients fill the card. The tokens' units are far apart."""
    inputs, target = problem(*shape, dtype, biased=True)
    grad = scale * randn(shape[0]) * torch.logspace(-3, 0, shape[0], device=DEVICE)
    check(inputs, target, grad, wanted, reduction="none", **OPTIONS[options])


@pairwise(
    dtype=DTYPES,
    shape=[(1, 1, 1), (5, 3, 2), (3, 0, 4), (7, 33, 5), (2, 8, 4099), (300, 17, 64)],
    reduction=["mean", "none"],
)
def test_small_and_ragged_sizes(dtype, shape, reduction):
    check(*problem(*shape, dtype, biased=True), reduction=reduction)


@pairwise(dtype=DTYPES[:3], wanted=[(0,), (1,), (2,), (0, 2), (1, 2)], reduction=["sum", "none"])
def test_only_some_gradients(dtype, wanted, reduction):
    check(*problem(20, 16, 70, dtype, biased=True), wanted=wanted, reduction=reduction)


@pairwise(dtype=DTYPES[1:3], layout=LAYOUTS)
def test_layouts(dtype, layout):
    inputs, target = problem(12, 16, 70, dtype, biased=True)
    lay = LAYOUTS[layout]
    # If all classes had one weight, the input's gradient would be nothing but rounding errors.
    weight = inputs[1] if layout == "expanded" else lay(inputs[1])
    inputs = [lay(inputs[0].view(3, 4, 16)), weight, lay(inputs[2])]
    check(inputs, lay(target.view(3, 4)), lay(randn(3, 4)), reduction="none")


@pytest.mark.kernels
@pairwise(
    dtype=DTYPES[:3], way=WAYS, classes=[256, 531], options=OPTIONS, reduction=["mean", "sum"]
)
def test_each_strategy_with_early_sums(dtype, way, classes, options, reduction):
    """A large layer has room for the early sums of only its first classes."""
    weight = 100 * torch.rand(531, device=DEVICE)
    options = OPTIONS[options] | ({"z_loss": 0.0} if dtype == torch.float16 else {})
    with tuned(WAYS[way]):
        given = problem(139, 24, 531, dtype, biased=True)
        function = partial(early, classes=classes)
        check(*given, function=function, reduction=reduction, weight=weight, **options)


@pairwise(dtype=DTYPES, way=["default", "chunks"], options=["plain", "smoothed"])
def test_gradients_of_the_summary(dtype, way, options):
    """This is how shards of the classes are joined."""
    inputs, target = problem(139, 24, 131, dtype, biased=True)
    smoothing, softcap = (OPTIONS[options].get(key, 0.0) for key in ("label_smoothing", "softcap"))

    def from_summary(x, w, bias, *, target, **_):
        real, settings = torch.promote_types(dtype, torch.float32), [1.0, softcap, smoothing, 0.01]
        arguments = None, None, -100, settings, False, True, 0, 0
        summary = torch.ops.hipgrad._linear_loss(x, w, bias.to(real), target, *arguments)[1]
        losses = torch.ops.hipgrad._losses_of_summary(summary, target, None, 131, -100, settings)
        return losses.to(real)

    with tuned(WAYS[way]):
        options = OPTIONS[options] | {"z_loss": 0.01, "reduction": "none"}
        check(inputs, target, function=from_summary, **options)


def test_shapes_and_types_that_torch_takes():
    (x, w, bias), target = problem(6, 5, 7, biased=True)
    check([x[0], w, bias], target[0], reduction="none")
    targets = torch.randint(7, (6,), device=DEVICE)
    expected = ours(x, w, target=targets)
    assert torch.equal(ours(x, w, target=targets.byte(), ignore_index=None), expected)
    w, bias, target = randn(7, 2, 3, 5), randn(7, 2, 3), torch.randint(7, (6, 2, 3), device=DEVICE)

    def plain(x, w, bias, **options):
        logits = F.linear(x, w.flatten(0, 2), bias.flatten()).view(6, 7, 2, 3)
        return F.cross_entropy(logits, target, ignore_index=1, **options)

    for reduction in REDUCTIONS:
        fused = partial(ours, target=target, ignore_index=1, reduction=reduction)
        expected = step(partial(plain, reduction=reduction), [x, w, bias])
        assert_close(step(fused, [x, w, bias]), expected)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("tokens", [0, 3])
def test_no_token_counts(tokens, reduction):
    inputs, _ = problem(tokens, 8, 5, torch.bfloat16, biased=True)
    target = torch.full((tokens,), -100, device=DEVICE)
    loss, *gradients = step(partial(ours, target=target, reduction=reduction), inputs)
    assert loss.isnan() if reduction == "mean" else not loss.any()
    assert [x.shape for x in gradients] == [x.shape for x in inputs]
    assert not any(x.any() for x in gradients)


@pairwise(dtype=DTYPES, way=WAYS, loss=LOSSES, classes=[7, 140])
def test_padding_adds_nothing_whatever_it_holds(dtype, way, loss, classes):
    inputs, target = problem(280, 16, classes, dtype, biased=True)
    target[100:260] = -100  # with a whole tile of tokens
    ignored = target == -100
    inputs[0][ignored] = math.nan
    inputs[0][2] = math.inf
    grad = randn(280).masked_fill(ignored, math.nan) if loss == "none" else None
    with tuned(WAYS[way]):
        function = partial(LOSSES[loss][0], target=target, reduction=LOSSES[loss][1])
        found = step(function, inputs, grad)
        clean = step(function, [inputs[0].nan_to_num(0, 0), *inputs[1:]], grad)
    assert all(map(torch.equal, found, clean))
    assert not found[1][ignored].any()
    assert all(x.isfinite().all() for x in found)


def test_unwritten_memory_changes_no_bit():
    """Deterministic mode fills new tensors with NaN, which float32 parts would notice."""
    inputs, target = problem(140, 40, 200)
    with tuned({"gemm.strategy": "parts"}):
        poisoned = step(partial(ours, target=target), inputs)
        torch.use_deterministic_algorithms(False)
        assert all(map(torch.equal, step(partial(ours, target=target), inputs), poisoned))


@pairwise(dtype=DTYPES, offset=[-50, 1000], way=["default", "rows"])
def test_an_offset_of_all_logits_costs_no_digits(dtype, offset, way):
    inputs, target = problem(20, 16, 70, dtype, biased=True)
    inputs[2] += offset
    with tuned(WAYS[way]):
        check(inputs, target)


@pairwise(dtype=HALVES, way=WAYS, loss=LOSSES)
def test_sharp_logits_leave_the_range_of_the_guess(dtype, way, loss):
    """Losses of up to 200 have strips whose terms overflow, relative to the target's."""
    inputs, target = problem(30, 16, 600, dtype)
    inputs[0] *= torch.linspace(1, 20, 30, device=DEVICE)[:, None].to(dtype)
    with tuned(WAYS[way]):
        check_as(loss, inputs, target)


@pairwise(dtype=DTYPES[:3], loss=LOSSES)
def test_confident_tokens_keep_their_digits(dtype, loss):
    (_, w), target = problem(24, 64, 24, dtype)
    target = torch.arange(24, device=DEVICE)
    w = F.normalize(w.float(), dim=1).to(dtype)
    # As under a loss scale, which brings float16's gradients back into its range.
    check_as(loss, [20 * w, w], target, torch.tensor(2.0**16))


@pairwise(dtype=DTYPES, softcap=[None, 4.0], mask=["inf", "min"], loss=LOSSES)
def test_masked_classes(dtype, softcap, mask, loss):
    inputs, target = problem(20, 16, 600, dtype, biased=True)
    inputs[2][200:590] = -math.inf if mask == "inf" else torch.finfo(dtype).min
    target = target.where((target < 200) | (target >= 590), 3)
    check_as(loss, inputs, target, softcap=softcap)


@pairwise(dtype=DTYPES[:3], way=["default", "rows"])
def test_nan_and_infinite_losses_stay_with_their_tokens(dtype, way):
    inputs, target = problem(9, 16, 70, dtype, biased=True)
    inputs[0][1, 3], inputs[2][5], target[3] = math.nan, -math.inf, 5
    with tuned(WAYS[way]):
        found = ours(*inputs, target=target, reduction="none")
    assert found[1].isnan()
    assert found[3] == math.inf
    assert_accurate(found, formula(*(x.double() for x in inputs), target=target, reduction="none"))


@pairwise(dtype=DTYPES[1:3], loss=LOSSES)
def test_a_tiny_probability_has_its_tiny_gradient(dtype, loss):
    inputs, target = problem(20, 16, 70, dtype, biased=True)
    inputs[2][7] = -30 if dtype == torch.float32 else -65
    found = check_as(loss, inputs, target.masked_fill(target == 7, 8))
    assert 0 < found[2][7].abs().max() < 1e-12


@pairwise(
    shape=[(200, 16, 1000), (40, 200, 500)],
    way=["default", "rows"],
    scale=[1.0, 65536.0],
    loss=["mean", "early"],
)
def test_float16_does_not_underflow_before_the_loss_scale(shape, way, scale, loss):
    inputs, target = problem(*shape, torch.float16)
    inputs[1] *= 1e-4
    with tuned(WAYS[way]):
        check_as(loss, inputs, target, torch.tensor(scale))


@pytest.mark.parametrize("width", [8, 200])
def test_float16_sums_of_terms_that_each_underflow(width):
    """A feature has one sign in all tokens, and a class has a probability of 4e-6."""
    inputs, target = problem(1000, width, 24, torch.float16, biased=True)
    inputs[0][:, 0], inputs[1][7], inputs[2][7] = 4, 0, -8
    found = check(inputs, target.masked_fill(target == 7, 8), torch.tensor(0.3))
    assert found[2][7, 0] > 0


@pairwise(shape=[(150, 128, 11), (17, 128, 101), (17, 124, 101), (128, 1024, 390)], tiny=BOTH)
def test_float16_with_a_large_scale_and_a_subnormal_weight(shape, tiny):
    """A head that starts from zeros has such weights after its first step."""
    (x, w), target = problem(*shape, torch.float16)
    check([x, w * 1e-5], target, torch.tensor(2.0**28), wanted=(0,))


@pytest.mark.parametrize(
    ("x", "w", "scale", "options"),
    [
        (128, (-1, 1), 2.0**10, {"softcap": 30.0}),
        (128, (0.023, 0), 2.0**15, {"label_smoothing": 0.1}),
        (1, (4, 4), 2.0**13, {"z_loss": 1.0}),
    ],
)
def test_float16_terms_that_are_far_below_their_bound(x, w, scale, options):
    inputs = [torch.tensor(values, device=DEVICE).half() for values in ([x], w, (0, 0))]
    inputs[:2] = [column[:, None] for column in inputs[:2]]
    function = partial(ours, target=torch.tensor([0], device=DEVICE), **options)
    found = step(function, inputs, torch.tensor(scale, device=DEVICE), wanted=(1, 2))
    assert all(gradient.isfinite().all() for gradient in found)


def test_float16_shares_that_cancel_do_not_overflow():
    """As in DPO, equal tokens have opposite incoming gradients."""
    (x, w), target = problem(8, 64, 40, torch.float16)
    grad = torch.tensor([2.0**15, 64 - 2.0**15], device=DEVICE).repeat_interleave(8)
    function = partial(ours, target=target.repeat(2), reduction="none")
    assert step(function, [4 * x.repeat(2, 1), w / 8], grad)[2].isfinite().all()


@pairwise(shape=[(520, 256, 8), (16, 256, 520), (16, 8, 520)], tiny=[True])
def test_float16_gradients_just_below_overflow(shape, tiny):
    """The logits' gradient is beyond float16's range, and those of the input and weight are not."""
    (x, w), target = problem(*shape, torch.float16)
    found = check([x / 256, w / 16], target, torch.tensor(2.0**17), reduction="sum")
    assert all(gradient.isfinite().all() for gradient in found)


@pytest.mark.kernels
def test_float16_accumulation_is_refused(request):
    allow = partial(setattr, torch.backends.cuda.matmul, "allow_fp16_accumulation")
    request.addfinalizer(partial(allow, False))
    allow(True)
    with pytest.raises(RuntimeError, match="allow_fp16_accumulation"):
        check(*problem(20, 16, 70, torch.float16))


@pairwise(dtype=DTYPES, reduction=["mean", "none"])
def test_a_second_backward_gives_the_same_bits(dtype, reduction):
    inputs, target = problem(20, 16, 70, dtype, biased=True)
    leaves = [x.requires_grad_() for x in inputs]
    loss = (ours(*leaves, target=target, reduction=reduction) / 3).sum()
    rounds = [
        torch.autograd.grad(loss, leaves, retain_graph=keeps) for keeps in (True, True, False)
    ]
    for first, second, last in zip(*rounds, strict=True):
        assert_same_bits(second, first)
        assert_same_bits(last, first)
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(loss, leaves)
    with torch.no_grad():
        assert_close((ours(*leaves, target=target, reduction=reduction) / 3).sum(), loss)


@pytest.mark.kernels
@pytest.mark.parametrize("loss", ["none", "early"])
def test_the_sum_over_tokens_is_rounded_once(loss):
    """Each chunk adds the same, which a bfloat16 sum would soon stop counting."""
    (x, w), _ = problem(1, 8, 3, torch.bfloat16)
    tokens = 100_000 if DEVICE == "cuda" else 3000
    target = torch.zeros(tokens, dtype=torch.long, device=DEVICE)
    with tuned({"linear_loss.chunk_bytes": 16 << 10}):
        check_as(loss, [x.repeat(tokens, 1), w], target, torch.tensor(1.0), (1,))


def test_autocast_and_a_tied_weight():
    (_, w, bias), target = problem(20, 16, 70, biased=True)
    tokens = torch.randint(70, (20,), device=DEVICE)

    def tied(loss, w, bias):
        return loss(F.embedding(tokens, w), w, bias, target=target)

    with torch.autocast(DEVICE, torch.bfloat16):
        found = step(partial(tied, ours), [w, bias])
    expected = step(partial(tied, formula), [x.bfloat16().double() for x in (w, bias)])
    assert {x.dtype for x in found} == {torch.float32}
    assert_accurate(found[0], expected[0])
    for actual, exact in zip(found[1:], expected[1:], strict=True):
        assert_within_bound(actual.bfloat16(), exact, "gradient")


@pytest.mark.kernels
def test_under_routing():
    with routing():
        check(*problem(20, 16, 70, torch.bfloat16, biased=True))
        check(*problem(20, 16, 70, biased=True))


@pytest.mark.matrix_cores
@pytest.mark.parametrize(
    ("wanted", "reduction", "products"),
    [
        ((), "mean", 1),
        ((0,), "mean", 2),
        ((0,), "none", 2),
        ((0, 1), "mean", 3),
        ((0, 1), "none", 4),
    ],
)
def test_no_product_is_spent_on_an_unwanted_gradient(wanted, reduction, products):
    inputs = [torch.empty(4096, 1024, dtype=torch.bfloat16, device=DEVICE) for _ in range(2)]
    inputs = [x.requires_grad_(i in wanted) for i, x in enumerate(inputs)]
    target = torch.zeros(4096, dtype=torch.long, device=DEVICE)
    found = hipgrad.explain(ours, *inputs, target=target, reduction=reduction)
    launches = found.launches + (found.backward.launches if wanted else ())
    assert sum("blas" in x.kernel or "tiles" in x.kernel for x in launches) == products


@pytest.mark.parametrize("options", OPTIONS)
def test_derivatives_with_each_option(options):
    inputs, target = problem(4, 3, 5, torch.float64, biased=True)
    weight = torch.rand(5, device=DEVICE, dtype=torch.float64)
    inputs = [x.requires_grad_() for x in inputs]
    for reduction in ("mean", "none"):
        settings = {"target": target, "weight": weight, "reduction": reduction, **OPTIONS[options]}
        function, modes = partial(ours, **settings), {"fast_mode": True}
        assert gradcheck(function, inputs, check_forward_ad=True, **modes)
        assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **modes)


def test_third_derivative():
    (x, w), target = problem(4, 2, 3, torch.float64)

    def third(loss):
        return func.jacrev(func.hessian(partial(loss, x, target=target, **OPTIONS["smoothed"])))(w)

    assert_close(third(ours), third(formula))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_vmap_over_targets_and_class_weights(reduction):
    (x, w), _ = problem(6, 3, 5)
    targets, weights = torch.randint(5, (3, 6), device=DEVICE), torch.rand(3, 5, device=DEVICE)
    targets[1, :4] = -100

    def loss(function, w, target, weight):
        return function(x, w, target=target, weight=weight, reduction=reduction).sin().sum()

    for dim, given in [(None, weights[0]), (0, weights)]:
        found = torch.vmap(func.grad_and_value(partial(loss, ours)), (None, 0, dim))(
            w, targets, given
        )
        for i, pair in enumerate(zip(targets, given.expand(3, 5), strict=True)):
            expected = func.grad_and_value(partial(loss, formula))(w, *pair)
            assert_close((found[0][i], found[1][i]), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(4, 2)}, "input and linear_weight must be"),
        ({"input": torch.ones(4, 3).double()}, "linear_weight"),
        ({"linear_weight": torch.ones(0, 3)}, "must have a class"),
        ({"target": torch.zeros(5).long()}, "target"),
        ({"target": torch.zeros(4)}, "target"),
        ({"linear_bias": torch.ones(4)}, "linear_bias"),
        ({"weight": torch.ones(4)}, "weight"),
        ({"weight": torch.ones(5, requires_grad=True)}, "weight has no derivative"),
        ({"reduction": "all"}, "reduction"),
        ({"label_smoothing": 1.5}, "label_smoothing"),
        ({"scale": math.inf}, "scale"),
        ({"scale": torch.ones((), requires_grad=True)}, "scale must be a number"),
        ({"softcap": 0.0}, "softcap"),
        ({"z_loss": -1.0}, "z_loss"),
    ],
)
def test_bad_input(change, message):
    good = {"input": torch.ones(4, 3), "linear_weight": torch.ones(5, 3)}
    given = good | {"target": torch.zeros(4).long()} | change
    with pytest.raises(
        (RuntimeError, TypeError, ValueError), match=f"linear_cross_entropy: .*{message}"
    ):
        hipgrad.linear_cross_entropy(
            **{name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in given.items()}
        )


def test_a_target_out_of_range_stops_the_program():
    code = "hipgrad.linear_cross_entropy(torch.ones(2, 8), torch.ones(5, 8), torch.tensor([0, 5]))"
    assert_stops_the_program(code, "target must be a class")


@pytest.mark.large(40)
@pytest.mark.parametrize(
    ("shape", "dtype", "reduction"),
    [
        ((3000, 2048, 128256), torch.bfloat16, "mean"),
        ((20000, 768, 50257), torch.bfloat16, "none"),
        ((2100, 1024, 250880), torch.float16, "sum"),
        ((5000, 768, 50257), torch.float32, "mean"),
        ((300, 2048, 50257), torch.bfloat16, "mean"),
        ((40000, 2048, 1000), torch.bfloat16, "none"),
        ((300, 2048, 50257), torch.float16, "mean"),
        ((40000, 2048, 1000), torch.float16, "none"),
    ],
)
def test_a_language_models_head(shape, dtype, reduction):
    torch.use_deterministic_algorithms(False)
    tokens, width, classes = shape
    x, w = (torch.randn(rows, width, device=DEVICE) for rows in (tokens, classes))
    inputs, (_, target) = [x.to(dtype), (w * 2 / width**0.5).to(dtype)], problem(tokens, 1, classes)
    del x, w
    function = partial(ours, target=target, reduction=reduction)
    step(function, inputs)  # BLAS allocates its own workspace.
    gradients = sum(x.nbytes for x in inputs)
    assert peak_bytes(partial(step, function, inputs), DEVICE) - gradients <= 512 << 20
    check(inputs, target, reduction=reduction)
