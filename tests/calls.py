"""One call of each public function beside torch's, for the tests that hold for all of them."""

from functools import partial
from typing import NamedTuple

import pytest
import torch

import hipgrad
from support import DEVICE, randn


class Call(NamedTuple):
    ours: object
    aten: object
    shapes: list
    formula: object = None  # where `aten` has no tangent or second derivative
    # From the result and the input's tangent, where the reference is the one on the saved result.
    tangent: object = None

    def inputs(self, *batch, dtype=torch.float32):
        return [randn(*batch, *shape, dtype=dtype).abs() + 0.5 for shape in self.shapes]


def both(name, **options):
    return [partial(getattr(module, name), **options) for module in (hipgrad, torch)]


FIRST, SECOND = torch.triu_indices(6, 6, 1, device=DEVICE)
LABELS = torch.tensor([[1, -100, 4], [0, 2, 2]], device=DEVICE)
HIDDEN = torch.full((4, 5), -torch.inf, device=DEVICE).triu(1)


def beside(x, constant):
    """`constant` on the device of `x`, and on its mesh if it has one."""
    constant = constant.to(x.device)
    return type(x).from_local(constant, x.device_mesh) if hasattr(x, "placements") else constant


def cross_entropy(function, input):
    labels = LABELS if input is None else beside(input, LABELS)  # None tests an error's message.
    return function(input, labels, label_smoothing=0.1)


def linear_cross_entropy(input, linear_weight, linear_bias):
    labels = LABELS if input is None else beside(input, LABELS)
    options = {"linear_bias": linear_bias, "label_smoothing": 0.1, "softcap": 9.0}
    loss = hipgrad.linear_cross_entropy(input, linear_weight, labels, **options)
    return loss.to(input.dtype)


def capped_loss(input, weight, bias):
    logits = 9 * (torch.nn.functional.linear(input, weight, bias) / 9).tanh()
    return cross_entropy(torch.nn.functional.cross_entropy, logits.mT)


def unit_rows(x):
    return x / x.square().sum(-1, keepdim=True).sqrt()


def squares(a, b):
    return (a[..., None, :] - b[..., None, :, :]).square().sum(-1)


def off_diagonal(x):
    return x.triu(1) + x.tril(-1)


CALLS = {
    "pdist": Call(
        *both("pdist"), [(6, 3)], lambda x: (x[FIRST] - x[SECOND]).square().sum(1).sqrt()
    ),
    "cdist": Call(
        *both("cdist", p=3),
        [(2, 5, 3), (4, 3)],
        lambda a, b: (a[:, :, None] - b).abs().pow(3).sum(3) ** (1 / 3),
    ),
    "knn": Call(
        lambda x1, x2: hipgrad.knn(x1, x2, 3)[0],
        lambda a, b: squares(a, b).sqrt().topk(3, largest=False).values,
        [(2, 5, 3), (4, 3)],
    ),
    "knn-cosine": Call(
        lambda x1, x2: hipgrad.knn(x1, x2, 3, metric="cosine")[0],
        lambda a, b: 1 - (unit_rows(a) @ unit_rows(b).mT).topk(3).values,
        [(2, 5, 3), (4, 3)],
    ),
    "knn-inner-product": Call(
        lambda x1, x2: hipgrad.knn(x1, x2, 3, metric="inner_product")[0],
        lambda a, b: -(a @ b.mT).topk(3).values,
        [(2, 5, 3), (4, 3)],
    ),
    "kernel_matmul": Call(
        partial(hipgrad.kernel_matmul, kernel="cauchy", lengthscale=2, exclude_self=True),
        lambda a, b, values: off_diagonal(1 / (1 + squares(a, b) / 4)) @ values,
        [(2, 5, 3), (4, 3), (4, 2)],
    ),
    "kernel_logsumexp": Call(
        hipgrad.kernel_logsumexp,
        lambda a, b, bias: (bias[:, None] - squares(a, b) / 2).logsumexp(-1),
        [(5, 3), (4, 3), (2, 4)],
    ),
    "softmax": Call(
        partial(hipgrad.softmax, dim=0, alpha=2),
        lambda x: 2 * x.softmax(0),
        [(4, 5, 3)],
        tangent=lambda y, t: y * (t - (t * y / 2).sum(0, True)),
    ),
    "log_softmax": Call(
        *both("log_softmax", dim=-1), [(4, 5)], tangent=lambda y, t: t - (t * y.exp()).sum(1, True)
    ),
    "softmax_backward": Call(
        partial(hipgrad.softmax_backward, dim=1),
        lambda g, y: y * (g - (g * y).sum(1, True)),
        [(4, 5), (4, 5)],
    ),
    "masked_softmax": Call(
        partial(hipgrad.masked_softmax, scale=1, is_causal=True),
        lambda x, mask: (x + mask + beside(x, HIDDEN).to(x.dtype)).softmax(-1),
        [(2, 4, 5), (2, 1, 5)],
        tangent=lambda y, t: y * (t - (t * y).sum(2, True)),
    ),
    "cross_entropy": Call(
        lambda input: cross_entropy(hipgrad.cross_entropy, input),
        lambda input: cross_entropy(torch.nn.functional.cross_entropy, input),
        [(2, 5, 3)],
    ),
    "linear_cross_entropy": Call(linear_cross_entropy, capped_loss, [(2, 3, 4), (5, 4), (5,)]),
    "add": Call(*both("add", alpha=2), [(4, 5), (5,)]),
    "sub": Call(*both("sub"), [(4, 1), (3, 1, 5)]),
    "mul": Call(partial(hipgrad.mul, axis=1), lambda x, w: x * w[:, None], [(2, 5, 3), (5,)]),
    "div": Call(*both("div"), [(), (4, 5)]),
    "div-number": Call(partial(hipgrad.div, 2.0), lambda x: 2.0 / x, [(4, 5)]),
    "baddbmm": Call(*both("baddbmm", beta=0.5, alpha=2), [(5,), (2, 3, 4), (2, 4, 5)]),
    "bmm": Call(*both("bmm"), [(2, 3, 4), (2, 4, 5)]),
    "matmul": Call(*both("matmul"), [(2, 1, 3, 4), (2, 4, 3)]),
    "matmul-vector": Call(*both("matmul"), [(4,), (2, 4, 3)]),
    "reorder": Call(
        partial(hipgrad.reorder, order=(-1, 0, 1)), lambda x: x.permute(2, 0, 1), [(2, 3, 4)]
    ),
    "to_blocked": Call(
        partial(hipgrad.to_blocked, block=2),
        lambda x: x.unflatten(1, (-1, 2)).movedim(2, -1),
        [(3, 4, 5)],
    ),
    "from_blocked": Call(
        partial(hipgrad.from_blocked, channels=3),
        lambda x: x.movedim(-1, 2).flatten(1, 2)[:, :3],
        [(3, 2, 5, 2)],
    ),
}

every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


class WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


def loss_of(function):
    return lambda *inputs: function(*inputs).sin().sum()


def loss_and_gradients(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    loss = loss_of(function)(*leaves)
    return loss.detach(), *torch.autograd.grad(loss, leaves)


def everything(module, x, w):
    """A small model with every family in it."""
    side = "ours" if module is hipgrad else "aten"
    scaled = module.softmax(module.div(module.mul(x, w), 2.0), 1)
    turned = getattr(CALLS["reorder"], side)(scaled)
    product = module.baddbmm(w[0], turned, turned.mT, beta=0.5)
    return module.cdist(product, 2 * product + 1).sum() + module.pdist(x[0]).sum()
