"""Cross-entropy."""

from functools import partial

import torch
from torch import Tensor

from hipgrad._operator import Operator
from hipgrad._sharding import Split, on_shards


def _splits(input: Tensor, target: Tensor, *_: object) -> list[Split]:
    """The shardable dimensions of an unreduced loss, which are all but the class dimension."""
    rows = input.dim() - 1
    found = []
    for dim in range(-rows, 0):
        of_input = dim - 1 if dim == -rows else dim
        found.append(Split(dim, {0: of_input, 1: of_input if target.dim() > rows else dim}))
    return found


_cross_entropy = Operator("cross_entropy", _splits)


def row_weights(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """What each target adds to the divisor of a mean."""
    counted = target != ignore_index
    if weight is None:
        return counted
    return weight[target.long().clamp(0, len(weight) - 1)].where(counted, 0)


def _reduced_on_shards(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dtype: torch.dtype | None,
) -> Tensor:
    """Each shard computes its rows' losses, and only their sums are exchanged."""
    losses = _cross_entropy.call(
        input, target, weight, ignore_index, "none", label_smoothing, dtype
    )
    total = partial(torch.sum, dtype=torch.promote_types(losses.dtype, torch.float32))
    loss = total(losses)
    if reduction == "mean" and target.is_floating_point():
        loss = loss / losses.numel()
    elif reduction == "mean":
        args = (input.detach(), target, weight, ignore_index)
        weights = on_shards(lambda _, *rest: row_weights(*rest), _splits, args)
        loss = loss / total(weights)
    return loss.to(losses.dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes the cross-entropy of logits, with nothing of their size kept for the gradient.

    Args:
        input: Logits of shape (C,), (N, C) or (N, C, ...), in any layout.
        target: Class indices, of that shape without C, or probabilities of that shape. An index
            that is out of range stops the program, as in torch.
        weight: A weight for each class.
        ignore_index: An index whose rows add nothing to the loss or to the gradient.
        reduction: "mean" (weighted by the targets' classes), "sum" or "none".
        label_smoothing: The share of each target that is spread over all classes.
        dtype: The loss's type. Half logits give a float32 loss without a copy of them.

    Returns:
        The loss. Without `dtype` it has the type of `input`, or float32 under autocast.

    Example:
        >>> hipgrad.cross_entropy(torch.zeros(3, 2), torch.tensor([0, 1, -100]))
        tensor(0.6931)
    """
    sharded = hasattr(input, "placements") and reduction in ("mean", "sum")
    call = _reduced_on_shards if sharded else _cross_entropy.call
    return call(input, target, weight, ignore_index, reduction, label_smoothing, dtype)
