"""enable(), disable() and is_enabled()."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import functional
from torch.testing import assert_close

import hipgrad
from calls import loss_and_gradients, loss_of
from support import DEVICE, LAYOUTS, kernels_of, randn

LABELS = torch.arange(6, device=DEVICE)
SOFTMAX = ["softmax_.*Forward", "softmax_.*Backward"]
ROUTED = {
    "torch.softmax": (lambda x: torch.softmax(x, 1), [(2, 5, 3, 4)], SOFTMAX),
    "Tensor.log_softmax": (lambda x: x.log_softmax(-1), [(6, 7)], SOFTMAX),
    "nn.Softmax": (torch.nn.Softmax(0), [(6, 7)], SOFTMAX),
    "cross_entropy": (lambda x: F.cross_entropy(x, LABELS), [(6, 7)], SOFTMAX),
    "F.pdist": (F.pdist, [(9, 4)], ["pair_", "point_"]),
    "cdist": (lambda a, b: torch.cdist(a, b, 1.5), [(2, 5, 4), (3, 4)], ["pair_", "point_"]),
    "cdist-64-rows": (torch.cdist, [(64, 8), (64, 8)], ["pair_", "point_"]),
    "Tensor.baddbmm": (
        lambda c, a, b: c.baddbmm(a, b, alpha=2),
        [(5,), (2, 3, 4), (2, 4, 5)],
        ["gemm_", "elementwise_sum"],
    ),
}
every_route = pytest.mark.parametrize(
    ("function", "shapes", "kernels"), ROUTED.values(), ids=ROUTED
)
loosely = {"rtol": 1e-3, "atol": 1e-3}


def launches(pattern, launched):
    return re.search(f"hipgrad.*{pattern}", launched) is not None


@pytest.mark.kernels
@pytest.mark.filterwarnings("error::UserWarning:.*library")
@every_route
def test_routed_with_its_backward(function, shapes, kernels):
    inputs = [LAYOUTS["channels-last"](randn(*shape)) for shape in shapes]
    expected, plain = loss_and_gradients(function, inputs), function(*inputs)
    with hipgrad.enable():
        assert_close(loss_and_gradients(function, inputs), expected, **loosely)
        assert_close(function(*inputs), plain, check_stride=True, **loosely)
        launched = kernels_of(lambda: loss_and_gradients(function, inputs))
        with torch.inference_mode():
            inferred = kernels_of(lambda: function(*(x.clone() for x in inputs)))
    assert all(launches(kernel, launched) for kernel in kernels)
    assert launches(kernels[0], inferred)
    assert "hipgrad" not in kernels_of(lambda: function(*inputs))


def outcome(call):
    try:
        return call()
    except (RuntimeError, NotImplementedError):
        return None


@every_route
def test_whatever_worked_still_works(function, shapes, kernels):
    inputs = tuple(randn(*shape, dtype=torch.float64) for shape in shapes)
    loss = loss_of(function)

    def compiled():
        torch.compiler.reset()
        return loss_and_gradients(torch.compile(function, backend="aot_eager"), inputs)

    def autocast():
        with torch.autocast(DEVICE, torch.bfloat16):
            return torch.tensor(function(*(x.float() for x in inputs)).element_size())

    uses = [
        lambda: func.grad(loss)(*inputs),
        lambda: func.jvp(function, inputs, inputs),
        lambda: torch.vmap(function)(*(x[None] for x in inputs)),
        lambda: functional.jacobian(loss, inputs, vectorize=True),
        lambda: functional.jacobian(loss, inputs, vectorize=True, strategy="forward-mode"),
        lambda: functional.vhp(loss, inputs, inputs),
        compiled,
        autocast,
    ]
    working = [(use, result) for use in uses if (result := outcome(use)) is not None]
    assert len(working) >= 4
    with hipgrad.enable():
        for use, expected in working:
            assert_close(use(), expected)


@pytest.mark.kernels
def test_the_rest_stays_with_aten():
    x, z = randn(2, 30, 40), randn(2, 3, 3).to(torch.complex64)
    with hipgrad.enable():
        for call in (
            lambda: torch.baddbmm(z, z, z),
            lambda: torch.cdist(x, x, compute_mode="use_mm_for_euclid_dist"),
            lambda: torch.cdist(x.double(), x.double()),
        ):
            assert "hipgrad" not in kernels_of(call)
        with pytest.raises(RuntimeError, match="2D"):
            torch.pdist(x)


@pytest.mark.kernels
def test_nests_and_holds_for_every_thread():
    def routed():
        with ThreadPoolExecutor(1) as pool:
            return (
                pool.submit(lambda: torch.pdist(randn(3, 2, dtype=torch.float16))).exception()
                is None
            )

    assert not hipgrad.is_enabled()
    hipgrad.enable()
    with hipgrad.enable():
        assert routed()
    assert hipgrad.is_enabled()
    assert routed()
    hipgrad.disable()
    hipgrad.disable()
    assert not hipgrad.is_enabled()
    assert not routed()


@pytest.mark.kernels
def test_bloom():
    transformers = pytest.importorskip("transformers")
    config = transformers.BloomConfig(vocab_size=99, hidden_size=32, n_layer=2, n_head=4)
    plain = transformers.BloomForCausalLM(config).to(DEVICE)
    routed, tokens = copy.deepcopy(plain), torch.randint(99, (2, 19), device=DEVICE)
    losses = []

    def train(model):
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()

    train(plain)
    with hipgrad.enable():
        launched = kernels_of(lambda: train(routed))
    assert all(launches(kernel, launched) for kernel in ["gemm_", *SOFTMAX])
    assert_close(*losses)
    assert_close(*([p.grad for p in model.parameters()] for model in (routed, plain)))
