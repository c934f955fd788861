"""Moves one cloud of points onto another by a Sinkhorn loss, and plots the way.

The loss is the Sinkhorn divergence of Feydy et al. (2019), for the cost |x - y|^2 / 2. A matrix of
the pairs of two clouds of 100000 points would take 37 GiB.
"""

import math
import time

import torch
from matplotlib.figure import Figure
from torch import Tensor

import comparison
import hipgrad


def soft_min(x: Tensor, y: Tensor, potential: Tensor, blur: float) -> Tensor:
    """For each x, the soft minimum over y of the cost less y's potential."""
    bias = potential / blur**2 - math.log(len(y))
    return -(blur**2) * hipgrad.kernel_logsumexp(x, y, bias, lengthscale=blur)


def divergence(x: Tensor, y: Tensor, blurs: list[float]) -> Tensor:
    """Sinkhorn's iterations as the blur shrinks. Only the last needs a gradient."""
    fixed = x.detach()
    # Each problem has the points that get a potential, their partners, and the partners' problem.
    problems = [(x, y, 1), (y, fixed, 0), (x, fixed, 2), (y, y, 3)]
    potentials = [own.new_zeros(len(own)) for own, _, _ in problems]

    def updates(blur: float) -> list[Tensor]:
        return [soft_min(own, other, potentials[i], blur) for own, other, i in problems]

    with torch.no_grad():
        for blur in blurs:
            potentials = [(a + b) / 2 for a, b in zip(potentials, updates(blur), strict=True)]
    x_to_y, y_to_x, x_to_x, y_to_y = updates(blurs[-1])
    return (x_to_y - x_to_x).mean() + (y_to_x - y_to_y).mean()


def main() -> None:
    """Follows the gradient for a few steps, and plots each."""
    parser = comparison.parser(__doc__)
    parser.add_argument("--plot", default="sinkhorn.png", help="where to save the plot")
    options = parser.parse_args()
    count, iterations, steps = (150, 10, 2) if options.small else (100000, 24, 4)
    torch.manual_seed(0)
    x = (0.25 * torch.randn(count, 2, device=options.device) - 0.5).requires_grad_()
    turn = torch.rand(count, 1, device=options.device).sqrt()
    y = turn * torch.cat([(12 * turn).cos(), (12 * turn).sin()], 1) + 0.02 * torch.randn_like(x)
    colours = torch.atan2(*(x.detach() + 0.5).T).cpu()
    blurs = torch.logspace(0.3, -1.7, iterations).tolist()

    figure = Figure(figsize=(3 * steps, 3.2), layout="tight")
    dots = {"s": 4000 / count, "linewidths": 0}
    for step, axes in enumerate(figure.subplots(1, steps)):
        axes.scatter(*y.T.cpu(), c="lightgrey", **dots)
        axes.scatter(*x.detach().T.cpu(), c=colours, cmap="hsv", **dots)
        axes.set(title=f"step {step}", xticks=[], yticks=[], xlim=(-1.3, 1.3), ylim=(-1.3, 1.3))
        start = time.perf_counter()
        loss = divergence(x, y, blurs)
        (gradient,) = torch.autograd.grad(loss, x)
        x = (x - count * gradient).detach().requires_grad_()
        print(f"step {step}: loss {loss.item():.6f}, {time.perf_counter() - start:.2f} s")
    figure.savefig(options.plot, dpi=150)
    print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()
