"""Clusters points by k-means, with `knn` and with a chunked `cdist().topk()`."""

import time

import torch
from tabulate import tabulate
from torch import Tensor

import comparison
import hipgrad

CHUNK = 65536  # points whose distances to all centres plain PyTorch holds at once


def nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's distance to its nearest centre, and that centre's index."""
    return hipgrad.knn(points, centres, 1)


def nearest_plainly(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """The same in plain PyTorch."""
    found = [torch.cdist(chunk, centres).topk(1, largest=False) for chunk in points.split(CHUNK)]
    return torch.cat([each.values for each in found]), torch.cat([each.indices for each in found])


def main() -> None:
    """Runs Lloyd's algorithm both ways, from the same start."""
    options = comparison.parser(__doc__).parse_args()
    count, features, clusters, steps = (500, 12, 8, 3) if options.small else (10**6, 64, 4096, 20)
    torch.manual_seed(0)
    points = torch.randn(count, features, device=options.device)
    points += 2 * points[torch.randint(clusters, (count,))]
    table = []
    for name, assign in [("PyTorch", nearest_plainly), ("hipgrad", nearest)]:
        centres, times = points[-clusters:], []
        if points.is_cuda:
            torch.cuda.reset_peak_memory_stats(points.device)
        for _ in range(steps):
            start = time.perf_counter()
            distances, labels = assign(points, centres)
            sums = torch.zeros_like(centres).index_add_(0, labels[:, 0], points)
            sizes = labels[:, 0].bincount(minlength=clusters)[:, None]
            centres = torch.where(sizes > 0, sums / sizes, centres)
            spread = distances.square().mean().item()  # which also waits for the GPU
            times.append(time.perf_counter() - start)
        peak = torch.cuda.max_memory_allocated(points.device) >> 20 if points.is_cuda else None
        table.append((name, spread, 1e3 * sorted(times)[steps // 2], peak))
    headers = ["", "mean square", "ms a step", "peak MiB"]
    print(tabulate(table, headers, "plain", ["", ".4f", ".2f"], missingval="-"))


if __name__ == "__main__":
    main()
