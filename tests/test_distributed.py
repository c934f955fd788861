"""DDP, FSDP2 and DTensor, with two gloo processes."""

import copy
import itertools
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import hipgrad
from calls import CALLS, everything, loss_and_gradients
from hipgrad._report import reset_counts


def check_ddp(rank):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.randn(5))

        def forward(self, x):
            return everything(hipgrad, x, self.w)

    alone, batches = Module(), torch.randn(2, 3, 4, 5)
    together = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    together(batches[rank]).backward()
    (sum(map(alone, batches)) / 2).backward()
    assert_close(together.module.w.grad, alone.w.grad)


def check_dtensor():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2,))
    for call in CALLS.values():
        inputs = [x.cpu() for x in call.inputs(dtype=torch.float64)]
        expected = loss_and_gradients(call.aten, inputs)
        for layout in itertools.product(
            *([Replicate(), *map(Shard, range(x.dim()))] for x in inputs)
        ):
            spread = [distribute_tensor(x, mesh, [p]) for x, p in zip(inputs, layout, strict=True)]
            actual = loss_and_gradients(lambda *xs, call=call: call.ours(*xs).full_tensor(), spread)
            assert_close(
                [actual[0], *(x.full_tensor() for x in actual[1:])],
                expected,
                msg=f"{call} {layout}",
            )

    rows = distribute_tensor(torch.randn(7, 3), mesh, [Shard(0)]).requires_grad_()
    centres = distribute_tensor(torch.randn(4, 3), mesh, [Replicate()])
    with CommDebugMode() as communication:
        result = hipgrad.cdist(rows, centres)
        result.backward(result.detach())
    assert result.placements == rows.grad.placements == (Shard(0),)
    assert communication.get_total_counts() == 0
    with pytest.raises(RuntimeError, match="the others must be too"):
        hipgrad.cdist(rows, torch.randn(4, 3))


def check_sharded_rows_of_a_loss_and_of_attention():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2,))
    x, target, weight = torch.randn(7, 5), torch.tensor([0, 4, -100, 1, 2, 2, 3]), torch.rand(5)
    rows, labels = (distribute_tensor(each, mesh, [Shard(0)]) for each in (x, target))
    weights = distribute_tensor(weight, mesh, [Replicate()])
    with CommDebugMode() as communication:
        losses = hipgrad.cross_entropy(rows, labels, weights, reduction="none")
        scores = hipgrad.masked_softmax(rows, is_causal=True)
    assert losses.placements == scores.placements == (Shard(0),)
    assert communication.get_total_counts() == 0
    assert_close(scores.full_tensor(), hipgrad.masked_softmax(x, is_causal=True))
    mean = hipgrad.cross_entropy(rows, labels, weights).full_tensor()
    assert_close(mean, torch.nn.functional.cross_entropy(x, target, weight))


def check_sharded_points():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2,))
    x, length = torch.randint(3, (2, 9, 2)).bfloat16(), torch.tensor([9, 3])
    rows, whole = (distribute_tensor(x, mesh, [p]) for p in (Shard(1), Replicate()))
    lengths = distribute_tensor(length, mesh, [Replicate()])
    knn = partial(hipgrad.knn, k=6, exclude_self=True, metric="inner_product")
    expected = knn(x, x, lengths=length, query_lengths=length)
    for queries, gallery, exchanges in [(rows, whole, 0), (whole, rows, 2)]:
        with CommDebugMode() as communication:
            found = knn(queries, gallery, lengths=lengths, query_lengths=lengths)
        assert communication.get_total_counts() == exchanges
        assert_close([each.full_tensor() for each in found], expected)

    with CommDebugMode() as communication:
        sums = hipgrad.kernel_logsumexp(rows, whole, exclude_self=True)
    assert (sums.placements, communication.get_total_counts()) == ((Shard(1),), 0)
    assert_close(sums.full_tensor(), hipgrad.kernel_logsumexp(x, x, exclude_self=True))


def check_sharded_classes():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2,))
    inputs = [torch.randn(7, 8), torch.randn(9, 8), torch.randn(9)]
    target, weight = torch.tensor([0, 4, 2, 5, 8, 2, 3]), torch.rand(9)
    spread = [
        distribute_tensor(x, mesh, [Shard(0) if len(x) == 9 else Replicate()]) for x in inputs
    ]
    labels, weights = (distribute_tensor(x, mesh, [Replicate()]) for x in (target, weight))

    def loss(target, weight, options, x, w, bias):
        found = hipgrad.linear_cross_entropy(
            x, w, target, linear_bias=bias, weight=weight, **options
        )
        return found.full_tensor() if hasattr(found, "placements") else found

    for reduction in ("mean", "sum", "none"):
        options = {
            "reduction": reduction,
            "ignore_index": 2,
            "label_smoothing": 0.1,
            "z_loss": 0.01,
        }
        expected = loss_and_gradients(partial(loss, target, weight, options), inputs)
        found = loss_and_gradients(partial(loss, labels, weights, options), spread)
        assert found[2].placements == (Shard(0),)
        assert_close([found[0], *(x.full_tensor() for x in found[1:])], expected)
    with CommDebugMode() as communication:
        hipgrad.linear_cross_entropy(*spread[:2], labels)
    assert communication.get_total_counts() == 1


class Language(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, 8), torch.nn.Linear(8, 6)

    def forward(self, x, labels):
        logits = self.head(self.body(x).tanh())
        return torch.nn.functional.cross_entropy(logits.mT, labels), logits


def check_deferred_logits(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    shard = partial(fully_shard, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    alone, batches, labels = Language(), torch.randn(2, 3, 5, 4), torch.randint(6, (3, 5))
    (sum(alone(x, labels)[0] for x in batches) / 2).backward()
    for wrap in (
        partial(torch.nn.parallel.DistributedDataParallel, find_unused_parameters=True),
        shard,
        lambda model: shard(model.head) and shard(model),
    ):
        model = copy.deepcopy(alone)
        hipgrad.defer_logits(model.head)
        together = wrap(model)
        for _ in range(2):
            reset_counts()
            model.zero_grad()
            loss, logits = together(batches[rank], labels)
            loss.backward()
            assert [row.routed for row in hipgrad.routing_report().rows] == [True]
            assert_close(logits, alone(batches[rank], labels)[1])
            for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
                whole = found.grad.full_tensor() if hasattr(found, "placements") else found.grad
                assert_close(whole, expected.grad)


def worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    check_ddp(rank)
    check_dtensor()
    check_sharded_rows_of_a_loss_and_of_attention()
    check_sharded_points()
    check_sharded_classes()
    check_deferred_logits(rank)
    dist.destroy_process_group()


def test_two_processes(tmp_path):
    """The assertions are in the workers, and a failure in either raises here."""
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
