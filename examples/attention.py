"""Trains one attention layer with an ALiBi bias to repeat the previous token, under autocast."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

import comparison
import hipgrad

TOKENS, HEADS, DEPTH = 64, 8, 64


def attend(qkv: Tensor, bias: Tensor) -> Tensor:
    """From (batch, length, 3, heads, depth) to (batch, length, heads * depth), with hipgrad."""
    q, k, v = hipgrad.reorder(qkv, (2, 0, 3, 1, 4)).flatten(1, 2)
    scores = hipgrad.baddbmm(bias, q, k.mT, alpha=DEPTH**-0.5)
    mixed = hipgrad.bmm(hipgrad.softmax(scores, -1, scores.dtype), v)
    return hipgrad.reorder(mixed.unflatten(0, (-1, HEADS)), (0, 2, 1, 3)).flatten(2)


def attend_plainly(qkv: Tensor, bias: Tensor) -> Tensor:
    """The same in plain PyTorch."""
    q, k, v = qkv.permute(2, 0, 3, 1, 4).flatten(1, 2)
    scores = torch.baddbmm(bias, q, k.mT, alpha=DEPTH**-0.5)
    mixed = torch.bmm(torch.softmax(scores, -1, scores.dtype), v)
    return mixed.unflatten(0, (-1, HEADS)).permute(0, 2, 1, 3).flatten(2)


def main() -> None:
    """Trains."""
    options = comparison.parser(__doc__).parse_args()
    batch, length, steps = (1, 12, 6) if options.small else (8, 2048, 100)

    # Scores fall with distance at each head's own slope, and a token sees only earlier ones.
    position = torch.arange(length, device=options.device)
    ahead = position - position[:, None]
    slopes = torch.logspace(1, -6, HEADS, base=2, device=options.device)[:, None, None]
    bias = (slopes * ahead).masked_fill(ahead >= 0, -1e4).repeat(batch, 1, 1).bfloat16()

    def model(ours: bool) -> tuple[Iterable[Tensor], Callable[[], Tensor]]:
        width = HEADS * DEPTH
        layers = nn.ModuleList(
            [nn.Embedding(TOKENS, width), nn.Linear(width, 3 * width), nn.Linear(width, TOKENS)]
        )
        embed, project, read = layers.to(options.device)

        def loss() -> Tensor:
            tokens = torch.randint(TOKENS, (batch, length), device=options.device)
            with torch.autocast(tokens.device.type, torch.bfloat16):
                qkv = project(embed(tokens)).view(batch, length, 3, HEADS, DEPTH)
                logits = read((attend if ours else attend_plainly)(qkv, bias))
                return nn.functional.cross_entropy(
                    logits[:, 1:].flatten(0, 1), tokens[:, :-1].flatten()
                )

        return layers.parameters(), loss

    comparison.compare(model, steps, 1e-3, options.device)


if __name__ == "__main__":
    main()
