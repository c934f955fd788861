"""Cross-entropy of a linear layer, without its logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hipgrad._loss import row_weights
from hipgrad._operator import Operator
from hipgrad._sharding import Shards, Split
from hipgrad._torch_internals import assert_on_device

_REDUCTION = 5  # its position among the operator's arguments


def as_autocast_would(x: Tensor) -> Tensor:
    """`x` in the type in which a linear layer takes it."""
    kind = x.device.type
    eligible = x.is_floating_point() and x.dtype != torch.float64
    lowers = eligible and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if lowers else x


def _splits(input: Tensor, linear_weight: Any, *_: object) -> list[Split]:
    """The tokens' dimensions, and the classes if every shard would get some."""
    positions = linear_weight.dim() - 2
    found = [
        Split(dim - positions, {0: dim - 1, 2: dim - positions})
        for dim in range(1 - input.dim(), 0)
    ]
    if positions == 0 and len(linear_weight) >= linear_weight.device_mesh.size() ** 2:
        found.append(Split(0, {1: -2, 3: -1, 4: -1}, is_reduced=True))
    return found


def _losses_of_class_shards(
    shards: Shards, local: Sequence[Any], classes: int, class_weights: Tensor | None
) -> Tensor:
    """Each shard summarizes its own classes, and three numbers for each token are exchanged.

    `classes` and `class_weights` are those of all shards.
    """
    input, linear_weight, target, bias, weight, _, ignore_index, smoothing = local[:8]
    scale, softcap, z_loss = local[8:]
    settings = [scale, softcap or 0.0, smoothing, z_loss]
    input, linear_weight = as_autocast_would(input), as_autocast_would(linear_weight)
    real = torch.promote_types(input.dtype, torch.float32)
    targets = target.long().flatten()
    ignored = targets == ignore_index
    assert_on_device(
        (ignored | (targets >= 0) & (targets < classes)).all(),
        "hipgrad.linear_cross_entropy: target must be a class, or ignore_index",
    )
    # Here `classes` stands for an ignored token, since no shard has such a class.
    own = (targets - shards.first(1, -2)).masked_fill(ignored, classes)
    summary = torch.ops.hipgrad._linear_loss(
        input.reshape(len(own), input.shape[-1]),
        linear_weight,
        None if bias is None else as_autocast_would(bias).to(real),
        own,
        None if weight is None else weight.to(real),
        total=None,
        ignore_index=classes,
        settings=settings,
        summed=False,
        is_shard=True,
        early=0,
        early_classes=0,
    )[1]
    parts = shards.gathered(summary, shards.axes(1, -2))
    joined = torch.cat([parts[..., :1].logsumexp(0), parts[..., 1:].sum(0)], -1)
    losses = torch.ops.hipgrad._losses_of_summary(
        joined, targets, class_weights, classes, ignore_index, settings
    )
    return losses.to(real).view(target.shape)


def _on_shards(
    call: Callable[..., Tensor], splits: Callable[..., list[Split]], args: Sequence[Any]
) -> Tensor:
    """Each shard computes its tokens' losses, and only their sums are exchanged."""
    reduction, weight, ignore_index = args[_REDUCTION], args[4], args[6]
    reduces = reduction in ("mean", "sum")
    args = [*args[:_REDUCTION], "none" if reduces else reduction, *args[_REDUCTION + 1 :]]
    shards = Shards(call, splits, args)
    local = shards.local_args()
    if shards.axes(1, -2):
        class_weights = None if weight is None else weight.full_tensor()
        part = _losses_of_class_shards(shards, local, len(args[1]), class_weights)
    else:
        class_weights, part = local[4], call(*local)
    losses = shards.joined(part, shards.whole)
    if reduction != "mean":
        return losses.sum() if reduces else losses
    weights = row_weights(local[2], class_weights, ignore_index)
    return losses.sum() / shards.joined(weights.to(part.dtype), shards.whole).sum()


_linear_cross_entropy = Operator("linear_cross_entropy", _splits, _on_shards)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """Computes the cross-entropy of a linear layer's logits, without ever holding all of them.

    Args:
        input: The tokens' features, of shape (..., m).
        linear_weight: The layer's weight, of shape (classes, m).
        target: Class indices, of shape (...). An index that is out of range stops the program, as
            in torch.
        linear_bias: The layer's bias, of shape (classes,).
        weight: A weight for each class.
        reduction: "mean" (weighted by the targets' classes), "sum" or "none". With "none" and the
            other defaults, the result is each target's log-probability, negated.
        ignore_index: An index whose tokens add nothing to the loss or to the gradients. None is
            -100.
        label_smoothing: The share of each target that is spread over all classes.
        scale: The factor of the layer's result, which is one over a temperature.
        softcap: If given, the scaled logits become `softcap * tanh(logits / softcap)`.
        z_loss: Each token that is not ignored adds `z_loss * logsumexp(logits) ** 2` to its loss.

    Returns:
        The loss in float32, or in float64 for a float64 input.

    Example:
        >>> hidden, head = torch.randn(3, 8), torch.zeros(2, 8)
        >>> hipgrad.linear_cross_entropy(hidden, head, torch.tensor([0, 1, -100]))
        tensor(0.6931)
    """
    numbers = {
        "label_smoothing": label_smoothing,
        "scale": scale,
        "softcap": softcap,
        "z_loss": z_loss,
    }
    for name, number in numbers.items():
        # The dispatcher would take a tensor's value, and silently drop its gradient.
        if isinstance(number, Tensor):
            raise TypeError(
                f"hipgrad.linear_cross_entropy: {name} must be a number, but is a tensor"
            )
    return _linear_cross_entropy.call(
        input,
        linear_weight,
        target,
        linear_bias,
        weight,
        reduction,
        -100 if ignore_index is None else ignore_index,
        label_smoothing,
        scale,
        softcap,
        z_loss,
    )
