"""Embeds scikit-learn's handwritten digits on a sphere, and plots the embedding.

The loss is Wang and Isola's (2020): alignment pulls two noisy views of a digit together, and
uniformity, over all pairs, pushes different digits apart.
"""

from collections.abc import Callable, Iterable

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import comparison
import hipgrad


def main() -> None:
    """Trains and plots."""
    parser = comparison.parser(__doc__)
    parser.add_argument("--plot", default="embedding.png", help="where to save the plot")
    options = parser.parse_args()
    count, width, steps = (96, 16, 10) if options.small else (1797, 128, 200)
    digits = load_digits()
    images = torch.tensor(digits.data[:count] / 16, dtype=torch.float32, device=options.device)
    ones, encoders = images.new_ones(count, 1), []

    def model(ours: bool) -> tuple[Iterable[Tensor], Callable[[], Tensor]]:
        encoder = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, width))
        encoders.append(encoder.to(options.device))

        def loss() -> Tensor:
            views = images + 0.25 * torch.randn(2, *images.shape, device=options.device)
            a, b = nn.functional.normalize(encoder(views), dim=-1)
            if ours:
                rows = hipgrad.kernel_matmul(a, a, ones, lengthscale=0.5, exclude_self=True)
                closeness = rows.mean() / (count - 1)
            else:
                closeness = (-2 * torch.pdist(a).square()).exp().mean()
            return (a - b).square().sum(1).mean() + closeness.log()

        return encoder.parameters(), loss

    comparison.compare(model, steps, 3e-3, options.device)

    points = nn.functional.normalize(encoders[-1](images)).detach().cpu()
    x, y = torch.pca_lowrank(points, q=8)[0].T[:2]
    figure = Figure(figsize=(6, 5), layout="tight")
    axes = figure.subplots()
    dots = axes.scatter(x, y, c=digits.target[:count], cmap="tab10", s=8)
    axes.legend(*dots.legend_elements(), title="digit", bbox_to_anchor=(1, 1))
    axes.set(title="The embedding's first two principal components", xticks=[], yticks=[])
    figure.savefig(options.plot)
    print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()
