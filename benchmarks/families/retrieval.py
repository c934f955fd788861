"""knn by cosine and by inner product, forward only."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

import hipgrad
from families.neighbours import CHUNK_PAIRS, TIE, check_neighbours, search
from workload import Family, Workload, some, type_name


def _retrieval(n: int, points: int, m: int, k: int, dtype: torch.dtype, metric: str) -> Workload:
    """The rows have unit length, so the peer needs only their inner products."""
    plain = search(1, n, points, m, k, dtype)
    offset = 1 if metric == "cosine" else 0

    def aten(a: Tensor, b: Tensor) -> Tensor:
        chunks = a.split(max(CHUNK_PAIRS // points, 1), 1)
        found = [(chunk @ b.mT).topk(k).values for chunk in chunks]
        return torch.cat(found, 1) if len(found) > 1 else found[0]

    def reference(inputs: Sequence[Tensor], *_: Tensor) -> Sequence[Tensor]:
        queries, gallery = inputs[0][-1, some(n)].double(), inputs[1][-1].double()
        if metric == "cosine":
            queries, gallery = normalize(queries, dim=-1), normalize(gallery, dim=-1)
        exact = offset - queries @ gallery.T
        nearest = exact.topk(k, largest=False).values
        indices = hipgrad.knn(inputs[0], inputs[1], k, metric=metric).indices[-1, some(n)]
        check_neighbours(name, exact, nearest, indices, 0, TIE)
        return [nearest]

    name = f"{n} in {points} x{m} k={k} {metric} {type_name(dtype)}"
    return replace(
        plain,
        name=name,
        inputs=lambda: [normalize(x, dim=-1) for x in plain.inputs()],
        ours=lambda a, b: hipgrad.knn(a, b, k, metric=metric)[0],
        peers={"aten": aten},
        reference=reference,
        peers_are_right=False,  # It gives similarities, and not distances.
    )


FAMILY = Family(
    [
        _retrieval(1, 10**6, 768, 10, torch.float16, "inner_product"),
        _retrieval(32, 10**6, 768, 10, torch.float16, "inner_product"),
        _retrieval(1024, 10**6, 384, 100, torch.bfloat16, "cosine"),
        _retrieval(20000, 200000, 128, 10, torch.float32, "cosine"),
    ],
    calls={},
    random={},
)
