"""cross_entropy and masked_softmax."""

import functools
import math
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional

import hipgrad
from draws import Draws, moves_enough
from hipgrad._measure import step
from workload import Family, Work, Workload, label, materialized, randn, type_name

_SCALE = 0.125
_SAMPLE_ELEMENTS = 2**26  # of a row's gradient or result that are checked


def _logits(shape: Sequence[int], dtype: torch.dtype, nhwc: bool) -> Tensor:
    x = randn(shape, dtype)
    return x.contiguous(memory_format=torch.channels_last) if nhwc else x


def _last(shape: Sequence[int]) -> slice:
    """As many of the last batch entries as are checked."""
    return slice(-max(_SAMPLE_ELEMENTS // math.prod(shape[1:]), 1), None)


def _loss(shape: tuple[int, ...], dtype: torch.dtype, *, nhwc: bool = False) -> Workload:
    rows = (shape[0], *shape[2:])

    held: list[Tensor] = []

    def inputs() -> list[Tensor]:
        held[:] = [(randn(rows, torch.float32).abs() * 2**22).long() % shape[1]]
        return [_logits(shape, dtype, nhwc)]

    def target() -> Tensor:
        return materialized(held[0])

    def reference(inputs: Sequence[Tensor], grad: Tensor, _: Tensor) -> Sequence[Tensor]:
        # The classes go last, because a row's errors are measured against that row.
        def share(x: Tensor, part: slice) -> Tensor:
            losses = x.logsumexp(1) - x.gather(1, target()[part].unsqueeze(1)).squeeze(1)
            return losses.sum() / math.prod(rows)

        x, last = inputs[0], _last(shape)
        parts = [slice(start, start - last.start) for start in range(0, len(x), -last.start)]
        mean = torch.stack([share(x[part].double(), part) for part in parts]).sum()
        return mean, step(lambda x: share(x, last), [x[last].double()], grad)[1].movedim(1, -1)

    def ours(x: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):  # for a float32 loss, as the peers give
            return hipgrad.cross_entropy(x, target())

    def peer(x: Tensor) -> Tensor:
        return functional.cross_entropy(x.float(), target())

    peers = {"aten": peer, "compile": peer}
    if len(shape) == 2 and find_spec("liger_kernel"):
        liger = import_module("liger_kernel.ops.cross_entropy").LigerCrossEntropyFunction
        peers["liger"] = lambda x: liger.apply(x, target(), None)[0]
    size, indices = math.prod(shape) * dtype.itemsize, math.prod(rows) * 8
    return Workload(
        f"cross_entropy {label(shape)} {type_name(dtype)}{' NHWC' * nhwc}",
        inputs,
        ours,
        peers,
        Work(size + indices),
        Work(2 * size + indices),
        reference,
        sample=lambda found: [found[0], found[1][_last(shape)].movedim(1, -1)],
    )


def _attention(
    shape: tuple[int, ...],
    mask_shape: tuple[int, ...] | None,
    dtype: torch.dtype,
    *,
    dim: int = -1,
    nhwc: bool = False,
) -> Workload:
    """Without a mask, it is causal."""
    masks: list[Tensor] = []

    def inputs() -> list[Tensor]:
        mask = randn(mask_shape or shape[-2:], dtype)
        masks[:] = [mask if mask_shape else mask.fill_(-math.inf).triu_(1)]
        return [_logits(shape, dtype, nhwc)]

    def ours(x: Tensor) -> Tensor:
        mask = materialized(masks[0]) if mask_shape else None
        return hipgrad.masked_softmax(x, mask, dim, scale=_SCALE, is_causal=mask is None)

    def peer(x: Tensor) -> Tensor:
        return (x * _SCALE + masks[0]).softmax(dim)

    def sample(found: Sequence[Tensor]) -> Sequence[Tensor]:
        return [x if dim == 0 else x[_last(shape)] for x in found]

    def reference(inputs: Sequence[Tensor], grad: Tensor, result: Tensor) -> Sequence[Tensor]:
        x, mask, g, y = (
            t.double() for t in sample([inputs[0], masks[0].expand(shape), grad, result])
        )
        return (x * _SCALE + mask).softmax(dim), _SCALE * y * (g - (g * y).sum(dim, True))

    size = math.prod(shape) * dtype.itemsize
    read = size if mask_shape else size / 2
    masked = f"mask {label(mask_shape)}" if mask_shape else "causal"
    return Workload(
        f"masked_softmax {label(shape)} {masked} dim={dim} {type_name(dtype)}{' NHWC' * nhwc}",
        inputs,
        ours,
        {"aten": peer, "compile": peer},
        Work(read + size + math.prod(mask_shape or [0]) * dtype.itemsize),
        Work(2 * read + size),
        reference,
        sample=sample,
    )


def _draw_loss(draws: Draws) -> Workload | None:
    shape = draws.shape()
    workload = _loss(shape, draws.dtype(), nhwc=len(shape) == 4 and draws.chance(0.3))
    return workload if moves_enough(workload) else None


def _draw_attention(draws: Draws) -> Workload | None:
    shape = draws.shape()
    dim = len(shape) - 1 if draws.chance(0.5) else draws.randrange(len(shape))
    mask = tuple(size if d == dim or draws.chance(0.5) else 1 for d, size in enumerate(shape))
    nhwc = len(shape) == 4 and draws.chance(0.3)
    workload = _attention(shape, mask, draws.dtype(), dim=dim, nhwc=nhwc)
    return workload if moves_enough(workload) else None


@functools.cache
def _tiny_target() -> Tensor:
    return torch.zeros(8, dtype=torch.long, device="cuda")


FAMILY = Family(
    [
        _loss((8192, 50257), torch.bfloat16),
        _loss((4096, 128256), torch.bfloat16),
        _loss((16384, 32000), torch.float32),
        _loss((16, 21, 512, 512), torch.float16),
        _attention((8, 16, 2048, 2048), None, torch.bfloat16),
        _attention((32, 12, 512, 512), (32, 1, 1, 512), torch.bfloat16),
        _attention((64, 12, 197, 197), (1, 12, 197, 197), torch.float16),
    ],
    random={"cross_entropy": _draw_loss, "masked_softmax": _draw_attention},
    calls={
        "cross_entropy": (
            lambda x: hipgrad.cross_entropy(x, _tiny_target()),
            lambda x: functional.cross_entropy(x, _tiny_target()),
            [(8, 4)],
        )
    },
)
