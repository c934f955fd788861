"""What a routed call gives, and that whatever worked without routing still does."""

import itertools
import re
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad, functional
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import hipgrad
from calls import loss_and_gradients, loss_of
from hipgrad._measure import step
from hipgrad._routing import force
from support import (
    DEVICE,
    LAYOUTS,
    ON_GPU,
    assert_accurate,
    assert_stops_the_program,
    kernels_of,
    opinfo_samples,
    randn,
    routing,
)

LABELS = torch.arange(6, device=DEVICE)
SOFTMAX = ["softmax_.*Forward", "softmax_.*Backward"]
ROUTED = {
    "torch.softmax": (lambda x: torch.softmax(x, 1), [(2, 5, 3, 4)], SOFTMAX),
    "Tensor.log_softmax": (lambda x: x.log_softmax(-1), [(6, 7)], SOFTMAX),
    "nn.Softmax": (torch.nn.Softmax(0), [(6, 7)], SOFTMAX),
    "cross_entropy": (lambda x: F.cross_entropy(x, LABELS), [(6, 7)], [SOFTMAX[0], "LossBackward"]),
    "F.pdist": (F.pdist, [(9, 4)], ["pair_", "point_"]),
    "cdist": (lambda a, b: torch.cdist(a, b, 1.5), [(2, 5, 4), (3, 4)], ["pair_", "point_"]),
    "cdist-p=1": (lambda a, b: torch.cdist(a, b, 1), [(5, 5), (5, 5)], ["pair_", "point_"]),
    "cdist-p=3": (lambda a, b: torch.cdist(a, b, 3), [(9, 9), (9, 9)], ["pair_", "point_"]),
    "cdist-by-product": (torch.cdist, [(26, 26), (26, 26)], ["pair_", "point_"]),
    "Tensor.baddbmm": (
        lambda c, a, b: c.baddbmm(a, b, alpha=2),
        [(4,), (2, 4, 4), (2, 4, 4)],
        ["gemm_"],
    ),
    "bmm": (torch.bmm, [(2, 4, 4), (2, 4, 4)], ["gemm_"]),
    "linear": (F.linear, [(4, 4), (4, 4), (4,)], ["gemm_", "elementwise_"]),
    "mul": (torch.mul, [(4, 4), (4, 1)], ["elementwise_"]),
    "sub": (lambda a, b: torch.sub(a, b, alpha=2), [(4, 1), (4,)], ["elementwise_"]),
    "sum": (lambda x: x.sum((0, -1)), [(3, 4, 5)], ["elementwise_"]),
    "contiguous": (lambda x: x.permute(1, 2, 0).contiguous(), [(3, 4, 5)], ["reorder_"]),
}
every_route = pytest.mark.parametrize("name", ROUTED)


def case(name, dtype=torch.float32):
    function, shapes, _ = ROUTED[name]
    return function, tuple(randn(*shape, dtype=dtype) for shape in shapes)


def routing_of(name):
    """Forces routing, and checks that this case's own route was taken."""
    function = {"F.pdist": "pdist", "linear": "addmm", "contiguous": "copy_"}.get(name, name)
    return routing(function.split(".")[-1].split("-")[0].lower())


@pytest.mark.kernels
@pytest.mark.filterwarnings("error::UserWarning:.*library")
@every_route
def test_routed_with_its_backward(name):
    (function, inputs), kernels = case(name), ROUTED[name][2]
    inputs = [LAYOUTS["channels-last"](x) for x in inputs]
    plain = function(*inputs)
    grad = torch.randn_like(plain)
    expected = step(function, [x.double() for x in inputs], grad)
    with force():
        actual = step(function, inputs, grad)
        launched = kernels_of(lambda: step(function, inputs, grad))
        with torch.inference_mode():
            inferred = kernels_of(lambda: function(*(x.clone() for x in inputs)))
    for pair in zip(actual, expected, strict=True):
        assert_accurate(*pair)
    assert (actual[0].dtype, actual[0].stride()) == (plain.dtype, plain.stride())
    assert all(re.search(kernel, launched) for kernel in kernels)
    assert re.search(kernels[0], inferred)
    assert not kernels_of(lambda: function(*inputs))


@pytest.mark.kernels
@every_route
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("first_enabled", [False, True])
def test_switch_between_a_forward_and_its_recomputation(first_enabled, reentrant, name):
    """The inputs are square, so a recomputation that saves other tensors would pass unseen."""
    function, inputs = case(name, torch.float64)
    for wanted in itertools.product([False, True], repeat=len(inputs)):
        if not any(wanted):
            continue
        leaves = [x.detach().requires_grad_(w) for x, w in zip(inputs, wanted, strict=True)]
        expected = torch.autograd.grad(
            loss_of(function)(*leaves), [x for x in leaves if x.requires_grad]
        )
        # Inside a checkpoint that is not reentrant, a loss is routed as its parts.
        switch = routing_of("log_softmax" if name == "cross_entropy" and not reentrant else name)
        with switch if first_enabled else nullcontext():
            loss = checkpoint(loss_of(function), *leaves, use_reentrant=reentrant)
        with nullcontext() if first_enabled else switch:
            loss.backward()
        for x, reference in zip(itertools.compress(leaves, wanted), expected, strict=True):
            assert_accurate(x.grad, reference)


@pytest.mark.kernels
def test_half_distances_keep_their_backward_after_the_block():
    x, y = randn(40, 30, dtype=torch.bfloat16).requires_grad_(), randn(9, 30, dtype=torch.bfloat16)
    grad = randn(40, 9, dtype=torch.bfloat16)
    with routing("cdist"):
        result = torch.cdist(x, y)
    result.backward(grad)
    assert_accurate(x.grad, step(torch.cdist, [x.double(), y.double()], grad)[1])


@pytest.mark.kernels
def test_routed_distances_can_do_more_than_torchs():
    a, b = (randn(4, 3, dtype=torch.float64).requires_grad_() for _ in range(2))
    with force():
        assert torch.autograd.gradgradcheck(partial(torch.cdist, p=3), (a, b))
        torch.cdist(a, b, 1).mul_(2).sum().backward()
    assert_close(a.grad, 2 * (a[:, None] - b).sign().sum(1))


@pytest.mark.kernels
def test_a_third_derivative_names_the_way_out():
    x = randn(30, 3, dtype=torch.float64).requires_grad_()
    with routing("cdist"):
        found = torch.cdist(x, randn(4, 3, dtype=torch.float64))
    for _ in range(2):
        (found,) = torch.autograd.grad(found.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r'only=.*"cdist"'):
        found.sum().backward()


def compiled(function, inputs):
    torch.compiler.reset()
    return loss_and_gradients(torch.compile(function, backend="aot_eager"), inputs)


def autocast(function, inputs):
    with torch.autocast(DEVICE, torch.bfloat16):
        return torch.tensor(function(*(x.float() for x in inputs)).element_size())


def dual_gradient(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    with forward_ad.dual_level():
        grad = forward_ad.make_dual(result.detach().cos(), result.detach().sin())
        return [tuple(forward_ad.unpack_dual(x)) for x in torch.autograd.grad(result, leaves, grad)]


def vectorized_hessian(function, inputs):
    def loss(row):
        return loss_of(function)(inputs[0] * row, *inputs[1:])

    return functional.hessian(loss, inputs[0].new_ones(inputs[0].shape[-1]), vectorize=True)


# Plain torch cannot do these for a distance, or only for one that it takes from a product.
NO_DISTANCE = [name for name in ROUTED if "dist" not in name]
SMOOTH = [*NO_DISTANCE, "cdist-by-product"]
USES = {
    "grad": (ROUTED, lambda f, xs: func.grad(loss_of(f))(*xs)),
    "vmap": (ROUTED, lambda f, xs: torch.vmap(f)(*(x[None] for x in xs))),
    "jacobian": (ROUTED, lambda f, xs: functional.jacobian(loss_of(f), xs, vectorize=True)),
    "compile": (ROUTED, compiled),
    "autocast": (ROUTED, autocast),
    "jvp": (NO_DISTANCE, lambda f, xs: func.jvp(f, xs, xs)),
    "forward-jacobian": (
        NO_DISTANCE,
        lambda f, xs: functional.jacobian(loss_of(f), xs, vectorize=True, strategy="forward-mode"),
    ),
    "vhp": (SMOOTH, lambda f, xs: functional.vhp(loss_of(f), xs, xs)),
    "hessian": (SMOOTH, vectorized_hessian),
    "dual-gradient": (SMOOTH, dual_gradient),
}


def routed_part(use, name):
    """Under a transform or a tracer, torch takes some calls apart before they can be routed."""
    if name == "cross_entropy" and use in ("grad", "vmap", "compile", "jvp", "forward-jacobian"):
        return "log_softmax"
    return "bmm" if use == "vmap" and name in ("Tensor.baddbmm", "linear") else name


@pytest.mark.kernels
@pytest.mark.parametrize(("use", "name"), [(use, name) for use in USES for name in USES[use][0]])
def test_whatever_worked_still_works(use, name):
    run = partial(USES[use][1], *case(name, torch.float64))
    expected = run()
    with routing_of(routed_part(use, name)):
        assert_close(run(), expected, rtol=1e-11, atol=1e-11)


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(module, inputs):
    return str(torch.export.export(module, inputs).run_decompositions().graph)


def exported_to_onnx(module, inputs):
    pytest.importorskip("onnxscript")
    program = torch.onnx.export(module.eval(), inputs, dynamo=True, verbose=False)
    return [node.op_type for node in program.model.graph]


def traced(module, inputs):
    return [node.kind() for node in torch.jit.trace(module, inputs).graph.nodes()]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("export", "name"),
    [
        *itertools.product(
            [exported, traced] if hasattr(torch.jit, "trace") else [exported],
            ["F.pdist", "cdist", "cdist-by-product", "Tensor.baddbmm", "nn.Softmax"],
        ),
        (exported_to_onnx, "cdist-by-product"),
    ],
)
def test_exported_graph_is_that_of_plain_torch(export, name):
    function, inputs = case(name)
    expected = export(Call(function), inputs)
    with force():
        assert export(Call(function), inputs) == expected
        assert kernels_of(lambda: function(*inputs))


NOT_PLAIN = {"negated-view": lambda x: x._neg_view(), "subclass": lambda x: TwoTensor(x, 2 * x)}
if hasattr(torch.Tensor, "names"):
    NOT_PLAIN["named"] = lambda x: x.refine_names("N", "C")


@pytest.mark.kernels
@pytest.mark.parametrize("kind", NOT_PLAIN)
def test_tensors_that_are_not_plain_keep_torchs_backward(kind):
    x = NOT_PLAIN[kind](randn(4, 5)).requires_grad_()
    other = x.rename(N="K") if kind == "named" else x
    expected = torch.cdist(x, other, 3)
    with force():
        actual = torch.cdist(x, other, 3)
    assert (type(actual), actual.grad_fn.name()) == (type(expected), expected.grad_fn.name())
    assert getattr(actual, "names", None) == getattr(expected, "names", None)
    assert_close(actual.sum().item(), expected.sum().item(), rtol=1e-5, atol=0)


def functional_of(name):
    return getattr(F if name.startswith("nn.") else torch, name.split(".")[-1], None) or getattr(
        torch.Tensor, name
    )


OPINFOS = [
    *("softmax", "log_softmax", "nn.functional.cross_entropy", "nn.functional.pdist", "cdist"),
    *("baddbmm", "bmm", "mm", "addmm", "matmul", "nn.functional.linear"),
    *("add", "sub", "mul", "div", "sum", "contiguous", "clone", "to"),
]


def sample_step(function, sample):
    """The result, and the gradients of the sample's float tensors."""
    leaves = []

    def leaf(x):
        if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
            return x
        leaves.append(x.detach().requires_grad_())
        return leaves[-1]

    result = function(*map(leaf, [sample.input, *sample.args]), **sample.kwargs)
    grad = torch.linspace(-1, 2, result.numel(), device=result.device).view(result.shape)
    return result, *torch.autograd.grad(result, leaves, grad.to(result.dtype), allow_unused=True)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", OPINFOS)
def test_opinfo_samples_with_gradients(name, dtype):
    tolerance = 1e-4 if dtype == torch.float32 else 1e-7
    routed = 0
    for sample in opinfo_samples(name, dtype):
        if name == "cdist" and sample.input.numel() > 200:  # There ATen is the inexact one.
            continue
        sample = sample.noncontiguous() if name == "contiguous" else sample
        expected = sample_step(functional_of(name), sample)
        with force():
            actual = sample_step(functional_of(name), sample)
        routed += sum(row.routed for row in hipgrad.routing_report().rows)
        assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        if actual[0].numel() > 1 and 1 not in actual[0].shape:
            assert actual[0].stride() == expected[0].stride()
    assert routed


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("classes", "message"), [(5, "target must be a class"), (40, "out of bounds|n_classes")]
)
def test_a_target_out_of_range_stops_the_program(classes, message):
    loss = f"torch.nn.functional.cross_entropy(torch.ones(41, {classes}), torch.arange(41))"
    assert_stops_the_program(f"with hipgrad._routing.force(): {loss}", message)


@pytest.mark.kernels
@pytest.mark.parametrize("classes", [7, 64, 16384 if ON_GPU else 700])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_an_ignored_row_gets_a_zero_gradient(classes, smoothing):
    x, target = randn(6, classes), LABELS.where(LABELS != 2, -100)
    loss = partial(F.cross_entropy, target=target, label_smoothing=smoothing)
    with routing("cross_entropy"):
        actual = step(loss, [x], randn())
    assert not actual[1][2].any()
    assert actual[1].isfinite().all()


@pytest.mark.kernels
def test_a_routed_loss_leaves_the_storage_of_the_logits_alone():
    x = randn(6, 70, dtype=torch.bfloat16).requires_grad_()
    (expected,) = torch.autograd.grad(F.cross_entropy(x.float(), LABELS), x)
    logits = x.float()
    alias, address = torch.from_dlpack(logits.detach()), logits.data_ptr()
    with routing("cross_entropy"):
        loss = F.cross_entropy(logits, LABELS)
    assert not torch._C._is_cow_tensor(logits)
    torch._foreach_mul_([logits.detach()], 3)
    assert logits.data_ptr() == address
    assert torch.equal(alias, logits)
    assert_close(torch.autograd.grad(loss, x)[0], expected)


@pytest.mark.kernels
def test_a_freed_storage_raises():
    x = randn(4, 5)
    x.untyped_storage().resize_(0)
    for call in (lambda: x.softmax(0), lambda: x @ randn(5, 2), lambda: randn(4, 5).copy_(x)):
        with force(), pytest.raises(RuntimeError, match="storage"):
            call()


@pytest.mark.kernels
@pytest.mark.parametrize(
    "make", [torch.clone, torch.positive, lambda x: x + 0], ids=["copy", "leaf", "sum"]
)
def test_logits_may_change_after_a_routed_loss(make):
    x = randn(6, 7).requires_grad_()
    (expected,) = torch.autograd.grad(F.cross_entropy(x, LABELS), x)
    with force():
        logits = make(x)
        loss = F.cross_entropy(logits, LABELS)
        logits.detach().zero_()
    assert_close(torch.autograd.grad(loss, x)[0], expected)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["cdist-p=1", "F.pdist", "bmm"])
def test_a_compiled_graph_stays_routed(name):
    function, inputs = case(name)
    torch.compiler.reset()
    function = torch.compile(function, backend="inductor" if ON_GPU else "aot_eager")
    loss_and_gradients(function, inputs)
    with force():
        loss_and_gradients(function, inputs)
    routed = [row for row in hipgrad.routing_report().rows if row.routed and row.function in name]
    assert sum(row.calls for row in routed) >= 2
