"""knn, forward only."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

import hipgrad
from draws import Draws
from families.distance import aten_cdist, aten_chunk, draw_cdist_sizes
from hipgrad._measure import Function
from point_data import KINDS, on_drawn_data, twin_on_data
from workload import FEW_FEATURES, Family, Work, Workload, randn, some, type_name

CHUNK_PAIRS = 2**30  # of ATen's distance matrix
TIE = 1e-5  # Neighbours whose distances are this close may change places.


def _keops(a: Tensor, b: Tensor, k: int) -> Tensor:
    lazy = import_module("pykeops.torch").LazyTensor
    squares = ((lazy(a[:, :, None]) - lazy(b[:, None])) ** 2).sum(-1)
    return (squares.min_argmin(dim=2) if k == 1 else squares.Kmin_argKmin(k, dim=2))[0].sqrt()


def check_neighbours(
    name: str, exact: Tensor, nearest: Tensor, indices: Tensor, relative: float, absolute: float
) -> None:
    repeats = (indices.sort().values.diff() == 0).any()
    if repeats or not torch.allclose(exact.gather(1, indices), nearest, relative, absolute):
        raise SystemExit(f"{name}: wrong neighbours")


def search(
    batch: int,
    n: int,
    points: int,
    m: int,
    k: int,
    dtype: torch.dtype = torch.float32,
    p: float = 2,
) -> Workload:
    def aten(a: Tensor, b: Tensor) -> Tensor:
        pairs = aten_chunk(p, points, CHUNK_PAIRS)
        chunks = a.split(max(pairs // (batch * points), 1), 1)
        found = [aten_cdist(chunk, b, p).topk(k, largest=False).values for chunk in chunks]
        return torch.cat(found, 1) if len(found) > 1 else found[0]

    def reference(inputs: Sequence[Tensor], *_: Tensor) -> Sequence[Tensor]:
        """It also makes sure that no true neighbour of the sampled queries is missed."""
        queries, gallery = inputs[0][-1, some(n)].double(), inputs[1][-1].double()
        exact = torch.stack([torch.linalg.vector_norm(gallery - q, p, -1) for q in queries])
        nearest = exact.topk(k, largest=False).values
        indices = hipgrad.knn(inputs[0], inputs[1], k, p)[1][-1, some(n)]
        check_neighbours(name, exact, nearest, indices, TIE, 0)
        return [nearest]

    peers: dict[str, Function] = {"aten": aten}
    if find_spec("pykeops") and dtype == torch.float32:
        peers["keops"] = lambda a, b: _keops(a, b, k)
    if find_spec("flashlib"):
        peers["flashlib"] = lambda a, b: import_module("flashlib").flash_knn(a, b, k)[0].sqrt()
    name = f"{batch} of {n} in {points} x{m} k={k} p={p} {type_name(dtype)}"
    moved = batch * ((n + points) * m * dtype.itemsize + n * k * (dtype.itemsize + 8))
    terms = batch * n * points * m * (2 if dtype == torch.float64 else 1)
    by_product = p == 2 and m > FEW_FEATURES
    return Workload(
        name,
        lambda: [randn((batch, count, m), dtype) for count in (n, points)],
        lambda a, b: hipgrad.knn(a, b, k, p)[0],
        peers,
        # One 16-bit product is enough to rule out most points, whatever their type.
        Work(moved, instructions=2 * terms, matrix_flops=2 * batch * n * points * m * by_product),
        None,
        reference,
        sample=lambda found: [found[0][-1, some(n)]],
    )


def _draw(draws: Draws) -> Workload | None:
    if not (sizes := draw_cdist_sizes(draws)):
        return None
    batch, n, points, m, p, dtype = sizes
    workload = search(batch, n, points, m, min(draws.size(1, 128), points), dtype, p)
    return on_drawn_data(replace(workload, peers={"aten": workload.peers["aten"]}), draws.data)


_CLOUD, _DESCRIPTORS = search(1, 100000, 100000, 3, 16), search(1, 50000, 50000, 128, 10)
_GALLERY = search(1, 10000, 200000, 128, 10)
_EMBEDDINGS = search(1, 10000, 200000, 768, 10, torch.bfloat16)
FAMILY = Family(
    [
        _CLOUD,
        search(32, 4096, 4096, 3, 1),
        search(32, 2048, 2048, 64, 20),
        _DESCRIPTORS,
        _EMBEDDINGS,
        search(1, 1000000, 1024, 128, 1),
        search(1, 65536, 8192, 32, 1),
        search(1, 16, 1000000, 384, 100, torch.float16),
        replace(_GALLERY, in_mean=False),
        *(twin_on_data(_GALLERY, kind) for kind in [*KINDS][1:]),
        *(twin_on_data(_CLOUD, kind) for kind in ("half-zeros", "few-clusters")),
        *(twin_on_data(_EMBEDDINGS, kind) for kind in ("few-zeros", "few-clusters")),
        twin_on_data(search(1, 16384, 16384, 256, 1), "codebook"),
        twin_on_data(search(1, 4096, 100000, 2048, 10, torch.float16), "near-copies"),
    ],
    random={"knn": _draw},
    calls={
        "knn": (
            lambda a, b: hipgrad.knn(a, b, 2)[0],
            lambda a, b: torch.cdist(a, b).topk(2, largest=False)[0],
            [(8, 4)] * 2,
        )
    },
    sweep=[replace(search(1, 10**6, 10**6, m, 10), peers={}) for m in (3, 128)],
)
