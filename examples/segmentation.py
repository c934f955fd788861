"""Trains a segmentation head with cross-entropy, on channels-last features of synthetic scenes."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

import comparison
import hipgrad

CLASSES, FEATURES = 21, 32
UNLABELLED = 255


def main() -> None:
    """Trains."""
    options = comparison.parser(__doc__).parse_args()
    batch, side, steps = (2, 16, 10) if options.small else (16, 512, 60)

    def model(ours: bool) -> tuple[Iterable[Tensor], Callable[[], Tensor]]:
        # Square patches of classes, each with its own noisy feature vector.
        patches = torch.randint(CLASSES, (batch, 8, 8), device=options.device)
        labels = patches.repeat_interleave(side // 8, 1).repeat_interleave(side // 8, 2)
        features = torch.randn(CLASSES, FEATURES, device=options.device)[labels].permute(0, 3, 1, 2)
        features += torch.randn_like(features)
        labels[:, :: side // 8] = UNLABELLED
        weight = torch.linspace(0.5, 2, CLASSES, device=options.device)
        head = nn.Conv2d(FEATURES, CLASSES, 1, device=options.device)

        def loss() -> Tensor:
            cross_entropy = hipgrad.cross_entropy if ours else nn.functional.cross_entropy
            return cross_entropy(head(features), labels, weight, ignore_index=UNLABELLED)

        return head.parameters(), loss

    comparison.compare(model, steps, 3e-2, options.device)


if __name__ == "__main__":
    main()
