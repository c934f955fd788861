"""Trains a segmentation head with a Dice loss, on channels-last features of synthetic scenes."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

import comparison
import hipgrad

CLASSES, FEATURES = 21, 32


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
        truth = torch.eye(CLASSES, device=options.device)[labels].permute(0, 3, 1, 2)
        areas = truth.sum((0, 2, 3))
        head = nn.Conv2d(FEATURES, CLASSES, 1, device=options.device)

        def loss() -> Tensor:
            logits = head(features)
            scores = hipgrad.softmax(logits, 1) if ours else logits.softmax(1)
            overlap = (scores * truth).sum((0, 2, 3))
            dice: Tensor = 2 * overlap / (scores.sum((0, 2, 3)) + areas)
            return 1 - dice.mean()

        return head.parameters(), loss

    comparison.compare(model, steps, 3e-2, options.device)


if __name__ == "__main__":
    main()
