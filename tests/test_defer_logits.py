"""Deferred logits against those of a plain linear layer."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hipgrad
from hipgrad._report import reset_counts
from support import BOTH, DEVICE, randn

CLASSES = 11
LABELS = torch.tensor([[1, -100, 4, 10, 0], [0, 2, 2, -100, 7]], device=DEVICE)


def outcomes():
    rows = [row for row in hipgrad.routing_report().rows if row.function == "defer_logits"]
    return {"fused" if row.routed else row.operator: row.reason for row in rows}


def head_and_input():
    return nn.Linear(8, CLASSES, device=DEVICE), randn(2, 5, 8).requires_grad_()


def compare(program):
    """Runs `program(head, x)` both ways, and returns what became of the deferred logits."""
    head, x = head_and_input()

    def results():
        x.grad = head.weight.grad = head.bias.grad = None
        found = program(head, x)
        if found.requires_grad:
            (found.float().sin().sum() / 3).backward()
        return found.clone(), x.grad, head.weight.grad, head.bias.grad

    expected = results()
    hipgrad.defer_logits(head)
    reset_counts()
    assert_close(results(), expected)
    return outcomes()


def loss(logits, labels=LABELS, **options):
    return F.cross_entropy(logits.reshape(-1, CLASSES), labels.flatten(), **options)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def with_hook(logits):
    logits.register_hook(lambda grad: 2 * grad)
    return loss(logits.double())


def changed_in_place(logits):
    before, view = logits * 2, logits[:, 1:]
    logits[..., 3] = -5
    view /= 2
    return loss(before.unsqueeze_(0)[0]) + loss(logits) + view.sum()


def with_new_data(logits):
    logits.data = logits.data.clamp(-0.1, 0.1)
    return loss(logits)


def given_as_data(logits):
    holder = torch.empty(0, device=DEVICE)
    holder.data = logits.data
    return holder


def without_grad(logits):
    with torch.no_grad():
        halved = logits / 2
    return loss(halved) + loss(logits.detach()) + loss(logits)


def through_a_file(logits):
    torch.save(logits.detach(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def in_inference_mode(logits):
    with torch.inference_mode():
        found = logits[0].argmax(-1)
    return logits.sum() + found.clone()


FUSED = {
    "flat": loss,
    "shifted": lambda z: loss(z[:, :-1].contiguous().double().float(), LABELS[:, 1:]),
    "classes-second": lambda z: F.cross_entropy(z.mT, LABELS, reduction="none"),
    "time-major": lambda z: loss(z.transpose(0, 1), LABELS.T, reduction="none"),
    "permuted-copy": lambda z: loss(z.permute(1, 0, 2)[::2] * 2, LABELS.T[::2], reduction="none"),
    "one-token": lambda z: F.cross_entropy(z[1, 2], LABELS[1, 2]),
    "expanded": lambda z: loss(z[:1].expand(2, 5, -1)),
    "no-token": lambda z: loss(z[:, :0], LABELS[:, :0], reduction="sum"),
    "scaled": lambda z: loss(z * 3 / -7.0, reduction="sum"),
    "softcap": lambda z: loss(torch.tanh(z / 0.5) * 0.5 / 2),
    "options": lambda z: loss(
        z.to(DEVICE),
        weight=torch.arange(11.0, device=DEVICE),
        label_smoothing=0.1,
        ignore_index=-100,
    ),
    "twice": lambda z: loss(z) + loss(z[:1], LABELS[:1]),
    "chunks": lambda z: sum(map(loss, z.chunk(2, 1), LABELS.chunk(2, 1))),
    "sequences": lambda z: sum(map(loss, z[:, 1:], LABELS[:, 1:])),
    "without-grad": without_grad,
    "ours": lambda z: hipgrad.cross_entropy(z.mT, LABELS, dtype=torch.float64),
    "module": lambda z: nn.CrossEntropyLoss()(z.flatten(0, 1), LABELS.flatten()),
}
COMPUTED = {
    "argmax": lambda z: z.argmax(-1),
    "softmax": lambda z: hipgrad.softmax(z[:, -1].float(), -1),
    "after-the-loss": lambda z: loss(z) + z.square().mean(),
    "some-classes": lambda z: F.cross_entropy(z[0, :, :7], LABELS[1] % 7),
    "other-dimension": lambda z: F.cross_entropy(z, torch.ones(2, 11, device=DEVICE).long()),
    "mixed-rows": lambda z: F.cross_entropy(z.view(11, 10), torch.arange(11, device=DEVICE) % 10),
    "classes-outermost": lambda z: F.cross_entropy(z.mT.contiguous(), LABELS),
    "probabilities": lambda z: F.cross_entropy(z[0], torch.full_like(z[0], 1 / 11)),
    "two-caps": lambda z: loss(z.tanh().tanh()),
    "tensor-scale": lambda z: loss(z * torch.tensor(2.0, device=DEVICE)),
    "masked": lambda z: loss(z[LABELS >= 0], LABELS[LABELS >= 0]),
    "function": lambda z: loss(Reversed.apply(z)),
    "hook": with_hook,
    "in-place": changed_in_place,
    "new-data": with_new_data,
    "given-data": given_as_data,
    "split": lambda z: z[1:].split([2, 3], 1)[1].unbind(2)[4] + 1,
    "checkpoint": lambda z: checkpoint(
        lambda z: loss(z) + z.square().mean(), z, use_reentrant=False
    ),
    "inference-mode": in_inference_mode,
    "list": lambda z: torch.cat([z, z / 2]),
    "tolist": lambda z: torch.tensor(z.tolist()),
    "numpy": lambda z: torch.tensor(z.detach().cpu().numpy()),
    "printed": lambda z: torch.tensor("tensor([[[" in f"{z}" and "grad_fn" in repr(z)),
    "item": lambda z: torch.tensor(z[0, 1, 2].item()),
    "deepcopy": lambda z: copy.deepcopy(z.detach()),
    "saved": through_a_file,
    "dlpack": lambda z: torch.from_dlpack(z.detach()),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused(name):
    assert compare(lambda head, x: FUSED[name](head(x))) == {"fused": ""}


@pytest.mark.parametrize("name", COMPUTED)
def test_computed(name):
    found = compare(lambda head, x: COMPUTED[name](head(x)))
    found.pop("fused", None)
    assert len(found) == 1
    assert all(found.values())


def test_second_derivative():
    def penalty(head, x):
        (slope,) = torch.autograd.grad(loss(head(x) * 2), x, create_graph=True)
        return slope.square().sum()

    assert compare(penalty) == {"fused": ""}


@pytest.mark.parametrize("reentrant", BOTH)
def test_checkpoints(reentrant):
    def around_the_loss(head, x):
        return checkpoint(lambda x: loss(head(x.sin())), x, use_reentrant=reentrant)

    assert compare(around_the_loss) == {"fused": ""}
    compare(lambda head, x: loss(checkpoint(head, x, use_reentrant=reentrant)))


@pytest.mark.parametrize("trains", BOTH)
def test_what_requires_grad_is_decided_by_the_layers_call(trains):
    def switched(head, x):
        logits = head.requires_grad_(trains)(x)
        head.requires_grad_(not trains)
        found = loss(logits)
        head.requires_grad_(True)
        return found

    assert compare(switched) == {"fused": ""}


def test_a_wrapper_may_move_the_input():
    def moved(head, x):
        head.forward = lambda x: nn.Linear.forward(head, x.to(DEVICE))
        return loss(head(x))

    assert compare(moved) == {"fused": ""}


def test_a_read_past_the_dispatcher_raises():
    head, x = head_and_input()
    hipgrad.defer_logits(head)
    with pytest.raises(RuntimeError, match=r"logits \+ 0"):
        torch.utils.dlpack.to_dlpack(head(x).detach())


def test_steps_aside():
    def inferred(head, x):
        with torch.inference_mode():
            found = loss(head(x))
        return found.clone()

    def transformed(head, x):
        return torch.func.jvp(lambda x: loss(head(x)), (x,), (x.cos(),))[1]

    assert list(compare(inferred)) == list(compare(transformed)) == ["linear"]


def test_compile():
    def whole(head, x):
        torch.compiler.reset()
        return torch.compile(lambda x: loss(head(x)), backend="aot_eager", fullgraph=True)(x)

    def only_the_loss(head, x):
        torch.compiler.reset()
        return torch.compile(lambda z: loss(z.float() / 2) + z.mean(), backend="aot_eager")(head(x))

    compare(whole)
    compare(only_the_loss)


def test_autocast():
    head, x = head_and_input()
    hipgrad.defer_logits(head)
    with torch.autocast(DEVICE, torch.bfloat16):
        logits = head(x)
        found = loss(logits)
        expected = hipgrad.linear_cross_entropy(x, head.weight, LABELS, linear_bias=head.bias)
        plain = F.linear(x, head.weight, head.bias)
    assert torch.equal(found, expected)
    assert loss(logits).dtype == torch.bfloat16
    assert torch.equal(logits, plain)
    found.backward()
    assert head.weight.grad.dtype == torch.float32


def fused_step(head, x):
    head.weight.grad = torch.ones_like(head.weight)
    torch.optim.AdamW([head.weight], fused=True).step()


CHANGES = {
    "input": lambda head, x: x.detach()[1, 2, 3].add_(1),
    "weight": lambda head, x: head.weight.detach().mul_(2),
    "bias": lambda head, x: head.bias.detach().zero_(),
    "weight-data": lambda head, x: head.weight.data.mul_(2),
    "weight-freed": lambda head, x: head.weight.untyped_storage().resize_(0),
    "weight-optimizer": fused_step,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_between_raises(name):
    head, x = head_and_input()
    hipgrad.defer_logits(head)
    logits = head(x)
    CHANGES[name](head, x)
    # On a GPU, the loss would find an unversioned change in an assertion.
    for use in [torch.sum] + [loss] * (DEVICE == "cpu" or "-" not in name):
        with pytest.raises(RuntimeError, match=f"{name.split('-')[0]} was changed"):
            use(logits)
    assert "has changed" in repr(logits)


def test_a_hook_after_the_loss_raises():
    head, x = head_and_input()
    hipgrad.defer_logits(head)
    logits = head(x)
    loss(logits)
    with pytest.raises(RuntimeError, match=r"retain_grad.* too late"):
        logits.retain_grad()


def test_bad_input_gets_torchs_errors():
    head, x = head_and_input()
    hipgrad.defer_logits(head)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        head(x[..., :7])
    with pytest.raises(ValueError, match="batch_size"):
        loss(head(x), LABELS[:1])
    with pytest.raises(TypeError, match=r"must be an nn\.Linear"):
        hipgrad.defer_logits(nn.Sequential(head))


def test_copies_and_removal():
    head, x = head_and_input()
    handle = hipgrad.defer_logits(head)
    twin = copy.deepcopy(head)
    handle.remove()
    assert type(head(x)) is torch.Tensor
    assert type(twin(x)) is not torch.Tensor
    assert torch.equal(twin(x), head(x))


@pytest.mark.parametrize("use", [loss, torch.sum])
def test_nothing_is_kept_alive(use):
    head, x = head_and_input()
    hipgrad.defer_logits(head)
    hidden = x.sin()
    alive = weakref.ref(hidden.untyped_storage())
    gc.disable()
    try:
        use(head(hidden).tanh() * 3)
        del hidden
        assert alive() is None
    finally:
        gc.enable()
