"""pdist and cdist."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

import hipgrad
from draws import Draws, takes_enough
from hipgrad._measure import Function, step
from point_data import on_drawn_data, twin_on_data
from workload import FEW_FEATURES, Family, Work, Workload, on_matrix_cores, randn, some, type_name


def _work(
    coordinates: int, pairs: int, features: int, p: float, dtype: torch.dtype
) -> tuple[Work, Work]:
    """Forward and backward. A float64 instruction counts as two of float32."""
    size, terms = dtype.itemsize, pairs * features * (2 if dtype == torch.float64 else 1)
    moved = size * (coordinates + pairs)
    works = Work(moved, instructions=2 * terms), Work(2 * moved, instructions=3 * terms)
    return (
        on_matrix_cores(works, pairs * features, dtype)
        if p == 2 and features > FEW_FEATURES
        else works
    )


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _aten_can_launch(pairs: int) -> bool:
    """On ROCm, ATen's distances from differences fail or stop early at 2^24 (pytorch 188006)."""
    return pairs < 2**24 or not torch.version.hip


def _workload(n: int, m: int, p: float, dtype: torch.dtype = torch.float32) -> Workload:
    @torch.compiler.assume_constant_result
    @functools.cache
    def upper() -> Tensor:
        """The pairs' indices in a square matrix."""
        rows, columns = torch.triu_indices(n, n, 1, device="cuda")
        return rows * n + columns

    def formula(x: Tensor) -> Tensor:
        """What torch.compile gets. The root comes after the diagonal was left out."""
        sizes = (_widened(x)[:, None] - _widened(x)).abs()
        powers = sizes.amax(-1) if p == math.inf else (sizes**p).sum(-1)
        return (powers.flatten().index_select(0, upper()) ** (1 if p == math.inf else 1 / p)).to(
            dtype
        )

    def gram(x: Tensor) -> Tensor:
        return torch.cdist(x, x).flatten().index_select(0, upper())

    def reference(inputs: Sequence[Tensor], grad: Tensor, _: Tensor) -> Sequence[Tensor]:
        if p == math.inf:  # Differences that tie in float32 need not tie in float64.
            return [x.double() for x in step(peers["aten"], inputs, grad)]
        exact = gram if p == 2 else functools.partial(torch.pdist, p=p)
        return step(exact, [inputs[0].double()], grad)

    peers: dict[str, Function] = {
        "aten": lambda x: torch.pdist(_widened(x), p).to(dtype),
        "compile": formula,
    }
    if not _aten_can_launch(n * (n - 1) // 2):
        del peers["aten"]
    if p == 2:
        peers["gram"] = lambda x: gram(_widened(x)).to(dtype)
    return Workload(
        f"{n}x{m} p={p} {type_name(dtype)}",
        lambda: [randn((n, m), dtype)],
        functools.partial(hipgrad.pdist, p=p),
        peers,
        *_work(n * m, n * (n - 1) // 2, m, p, dtype),
        reference,
    )


def _exact(own: Tensor, others: Tensor, grad: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """The float64 distances of a few points to all others, and the gradients of those few."""
    distances, gradients = [], []
    for point, weights in zip(own.unbind(-2), grad.double().unbind(-2), strict=True):
        # For p=inf, differences tie as they do in the arithmetic type.
        wide = _widened if p == math.inf else Tensor.double
        delta = (wide(point)[..., None, :] - wide(others)).double()
        distances.append(torch.linalg.vector_norm(delta, p, -1))
        ratio = (delta / distances[-1][..., None]).nan_to_num_()
        slope = ratio.sign() * (ratio.abs() == 1 if p == math.inf else ratio.abs() ** (p - 1))
        gradients.append((weights[..., None] * slope).sum(-2))
    return torch.stack(distances, -2), torch.stack(gradients, -2)


def _draw_pdist(draws: Draws) -> Workload | None:
    n, m = draws.size(64, 16384), draws.size(2, 8192)
    p = draws.choice([2, 2, 2, 2, 1, 1, math.inf, 3, 1.5])
    workload = _workload(n, m, p, draws.dtype(torch.float64))

    def rows_of(condensed: Tensor) -> Tensor:
        own, others = some(n)[:, None], torch.arange(n, device="cuda")
        low, high = torch.minimum(own, others), torch.maximum(own, others)
        return condensed[low * n - low * (low + 1) // 2 + high - low - 1] * (low != high)

    peer = "gram" if p == 2 else "aten"
    sampled = replace(
        workload,
        peers={name: each for name, each in workload.peers.items() if name == peer},
        reference=lambda inputs, grad, _: _exact(inputs[0][some(n)], inputs[0], rows_of(grad), p),
        sample=lambda found: [rows_of(found[0]), found[1][some(n)]],
    )
    return on_drawn_data(sampled, draws.data, 1) if takes_enough(workload) else None


def _by_product(p: float, n: int, k: int) -> bool:
    return p == 2 and max(n, k) > 25


def aten_chunk(p: float, k: int, pairs: int) -> int:
    """At most `pairs`, and no more than one call of torch.cdist against k points gets right."""
    return pairs if _by_product(p, 1, k) or _aten_can_launch(pairs) else 2**24 - 1


def aten_cdist(a: Tensor, b: Tensor, p: float) -> Tensor:
    """torch.cdist, which takes half types only where it uses a matrix product."""
    if _by_product(p, a.shape[-2], b.shape[-2]):
        return torch.cdist(a, b)
    return torch.cdist(_widened(a), _widened(b), p).to(a.dtype)


def cdist_row(
    n: int, k: int, m: int, dtype: torch.dtype, *, batch: int = 1, p: float = 2
) -> Workload:
    """Its check takes a sample of the n and of the k points, which have m features."""
    aten = functools.partial(aten_cdist, p=p)
    # Without a product, ATen's backward indexes each pair and feature in 32 bits.
    is_right = _by_product(p, n, k) or (
        _aten_can_launch(batch * n * k) and batch * n * k * m < 2**31
    )

    def reference(inputs: Sequence[Tensor], grad: Tensor, _: Tensor) -> Sequence[Tensor]:
        a, b = inputs
        of_b = _exact(b[:, some(k)], a, grad.mT[:, some(k)], p)[1]
        return *_exact(a[:, some(n)], b, grad[:, some(n)], p), of_b

    return Workload(
        f"{batch} of {n} against {k} x{m} p={p} {type_name(dtype)}",
        lambda: [randn((batch, count, m), dtype) for count in (n, k)],
        functools.partial(hipgrad.cdist, p=p),
        {"aten": aten} if is_right else {},
        *_work(batch * (n + k) * m, batch * n * k, m, p, dtype),
        reference,
        sample=lambda found: [found[0][:, some(n)], found[1][:, some(n)], found[2][:, some(k)]],
    )


def draw_cdist_sizes(draws: Draws) -> tuple[int, int, int, int, float, torch.dtype] | None:
    """The batch, the points of each side, the features, p and the type."""
    n, k, m = draws.size(8, 2**20), draws.size(4, 16384), draws.size(2, 4096)
    batch = draws.size(2, 1024) if draws.chance(0.3) else 1
    p, dtype = 2 if draws.chance(0.8) else 1, draws.dtype(torch.float64)
    kept = takes_enough(cdist_row(n, k, m, dtype, batch=batch, p=p))
    return (batch, n, k, m, p, dtype) if kept else None


def _draw_cdist(draws: Draws) -> Workload | None:
    if not (sizes := draw_cdist_sizes(draws)):
        return None
    batch, n, k, m, p, dtype = sizes
    return on_drawn_data(cdist_row(n, k, m, dtype, batch=batch, p=p), draws.data)


def _in_clusters(inputs: Sequence[Tensor], apart: float) -> list[Tensor]:
    """Ten shuffled clusters, whose centres are spread `apart` times as widely as their points."""
    centres = apart * randn((10, inputs[0].shape[-1]), inputs[0].dtype)
    return [x + centres[torch.randint(10, x.shape[-2:-1], device=x.device)] for x in inputs]


def _mixture(n: int, m: int, dtype: torch.dtype, apart: float) -> Workload:
    plain = cdist_row(n, n, m, dtype)
    name = f"{plain.name} mixture, {apart} apart"
    return replace(
        plain, name=name, inputs=lambda: _in_clusters(plain.inputs(), apart), in_mean=False
    )


def _squared(plain: Workload) -> Workload:
    """Its twin with squared=True."""

    def reference(inputs: Sequence[Tensor], grad: Tensor, _: Tensor) -> Sequence[Tensor]:
        exact = [x.double() for x in inputs]
        return plain.sample(step(lambda a, b: torch.cdist(a, b).square(), exact, grad))

    ours = functools.partial(hipgrad.cdist, squared=True)
    name = f"{plain.name} squared"
    return replace(
        plain,
        name=name,
        ours=ours,
        peers={},
        reference=reference,
        in_mean=False,
        twin_of=plain.name,
    )


_EMBEDDINGS = cdist_row(6000, 6000, 768, torch.bfloat16)


def _clustered(n: int, m: int) -> Workload:
    """Tight clusters in every tile, which leave the forward to differences."""
    plain = _workload(n, m, 2)

    def inputs() -> list[Tensor]:
        (x,) = plain.inputs()
        return [x + 30 * x[:8].repeat(n // 8, 1)]

    peers = {"aten": plain.peers["aten"]}
    return replace(plain, name=f"{plain.name} clustered", inputs=inputs, peers=peers, in_mean=False)


FAMILY = Family(
    [
        _workload(256, 128, 2),
        _workload(1024, 512, 2),
        _workload(4096, 128, 2),
        _workload(4096, 512, 2, torch.bfloat16),
        _workload(2048, 256, 1),
        _workload(2048, 256, 3),
        _workload(2048, 256, math.inf),
        _workload(16384, 3, 2),
        _workload(128, 16384, 2),
        _workload(16384, 512, 2),
        *_workload(4096, 128, 2).twins(),
        _clustered(4096, 128),
        _clustered(4096, 512),
        _EMBEDDINGS,
        _squared(_EMBEDDINGS),
        cdist_row(128, 100000, 512, torch.bfloat16),
        cdist_row(1024, 100000, 512, torch.float16),
        _mixture(4096, 128, torch.float32, 10),
        _mixture(4096, 512, torch.float32, 10),
        _mixture(4096, 512, torch.bfloat16, 10),
        *(
            twin_on_data(cdist_row(8192, 8192, 768, dtype), kind)
            for dtype in (torch.bfloat16, torch.float32)
            for kind in ("half-zeros", "distinct", "few-clusters", "many-clusters")
        ),
    ],
    random={"pdist": _draw_pdist, "cdist": _draw_cdist},
    calls={
        "pdist": (hipgrad.pdist, torch.pdist, [(8, 4)]),
        "cdist": (hipgrad.cdist, torch.cdist, [(8, 4)] * 2),
    },
)
