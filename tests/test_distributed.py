"""DDP and DTensor, with two gloo processes."""

import copy
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import hipgrad
from calls import CALLS, everything, loss_and_gradients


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
    expected = hipgrad.knn(x, x, 6, exclude_self=True, lengths=length)
    for queries, gallery, exchanges in [(rows, whole, 0), (whole, rows, 2)]:
        with CommDebugMode() as communication:
            found = hipgrad.knn(queries, gallery, 6, exclude_self=True, lengths=lengths)
        assert communication.get_total_counts() == exchanges
        assert_close([each.full_tensor() for each in found], expected)

    with CommDebugMode() as communication:
        sums = hipgrad.kernel_logsumexp(rows, whole, exclude_self=True)
    assert (sums.placements, communication.get_total_counts()) == ((Shard(1),), 0)
    assert_close(sums.full_tensor(), hipgrad.kernel_logsumexp(x, x, exclude_self=True))


def worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    check_ddp(rank)
    check_dtensor()
    check_sharded_rows_of_a_loss_and_of_attention()
    check_sharded_points()
    dist.destroy_process_group()


def test_two_processes(tmp_path):
    """The assertions are in the workers, and a failure in either raises here."""
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
