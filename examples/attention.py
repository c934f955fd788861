"""Trains one attention layer with an ALiBi bias to repeat the previous token, under autocast."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

import comparison
import hipgrad

TOKENS, HEADS, DEPTH = 64, 8, 64
SCALE = DEPTH**-0.5


def attend(qkv: Tensor, bias: Tensor) -> Tensor:
    """From (batch, length, 3, heads, depth) to (batch, length, heads * depth), with hipgrad."""
    q, k, v = hipgrad.reorder(qkv, (2, 0, 3, 1, 4))
    scores = hipgrad.matmul(q, k.mT)
    shares = hipgrad.masked_softmax(scores, bias, -1, scores.dtype, scale=SCALE, is_causal=True)
    return hipgrad.reorder(hipgrad.matmul(shares, v), (0, 2, 1, 3)).flatten(2)


def attend_plainly(qkv: Tensor, bias: Tensor) -> Tensor:
    """The same in plain PyTorch."""
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    scores = q @ k.mT * SCALE + bias
    return (torch.softmax(scores, -1, scores.dtype) @ v).permute(0, 2, 1, 3).flatten(2)


def main() -> None:
    """Trains."""
    options = comparison.parser(__doc__).parse_args()
    batch, length, steps = (1, 12, 6) if options.small else (8, 2048, 100)

    # Scores fall with distance at each head's own slope, and a token sees only earlier ones.
    position = torch.arange(length, device=options.device)
    ahead = position - position[:, None]
    slopes = torch.logspace(1, -6, HEADS, base=2, device=options.device)[:, None, None]
    bias = (slopes * ahead).masked_fill(ahead >= 0, -1e4).bfloat16()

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
                cross_entropy = hipgrad.cross_entropy if ours else nn.functional.cross_entropy
                return cross_entropy(logits[:, 1:].mT, tokens[:, :-1])

        return layers.parameters(), loss

    comparison.compare(model, steps, 1e-3, options.device)


if __name__ == "__main__":
    main()
