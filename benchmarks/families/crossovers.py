"""Problems that only the tuner times, for the crossovers to ATen and to BLAS."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draws import Draws, moves_enough
from families import baddbmm, distance, elementwise, reorder, softmax
from workload import Family, Workload


def _forward(plain: Workload) -> Workload:
    def reference(inputs: Sequence[Tensor], *_: Tensor) -> list[Tensor]:
        return [plain.peers["aten"](*(x.double() for x in inputs)).double()]

    return replace(plain, backward=None, reference=reference)


def _draw_routed(draws: Draws) -> Workload | None:
    """torch's own call under enable(), near the sizes at which it starts or stops being routed."""
    shape, dtype = draws.shape(), draws.dtype()
    other = tuple(1 if draws.chance(0.5) else size for size in shape)
    order = "".join(map(str, draws.sample(range(len(shape)), len(shape))))
    points = draws.size(32, 4096), draws.size(32, 4096), draws.size(16, 4096)
    # Only for the distances does the route of the forward decide that of the backward.
    plain = draws.choice(
        [
            _forward(softmax.row("softmax", shape, draws.randrange(len(shape)), dtype)),
            _forward(elementwise.row("mul", shape, other, dtype)),
            _forward(reorder.row(shape, order, dtype)),
            distance.cdist_row(*points, torch.float64),
        ]
    )
    if not 2 << 20 <= plain.forward.bytes <= 64 << 20:
        return None
    aten = plain.peers["aten"]
    return replace(plain, ours=aten, peers={"aten": aten}, is_routed=True)


def _draw_product(draws: Draws) -> Workload | None:
    """One product without a bias. The routes of mm, addmm and bmm choose as it does."""
    b = draws.size(2, 2**20) if draws.chance(0.7) else 1
    m, n, k = draws.size(1, 4096 if b > 1 else 2**20), draws.size(1, 4096), draws.size(1, 4096)
    workload = baddbmm.bmm_row(b, m, n, k, draws.dtype())
    return _forward(workload) if moves_enough(workload) else None


FAMILY = Family([], calls={}, random={"routes": _draw_routed, "bmm auto": _draw_product})
