"""Pairwise distances."""

from torch import Tensor

from hipgrad._operator import Operator
from hipgrad._sharding import Split, broadcast_splits


def _pdist_splits(input: Tensor, *_: object) -> list[Split]:
    return [Split(split.result + 1, split.arguments) for split in broadcast_splits([input], 2)]


def _cdist_splits(x1: Tensor, x2: Tensor, *_: object) -> list[Split]:
    return [*broadcast_splits([x1, x2], 2), Split(-2, {0: -2}), Split(-1, {1: -2})]


_pdist, _cdist = Operator("pdist", _pdist_splits), Operator("cdist", _cdist_splits)


def pdist(input: Tensor, p: float = 2.0, *, squared: bool = False) -> Tensor:
    """Computes the p-norm distance of every pair of rows.

    Args:
        input: The points, of shape (..., n, m).
        p: Any number from 0 to infinity.
        squared: Whether to leave out the root. It needs p=2.

    Returns:
        The distances, of shape (..., n(n-1)/2), in the order (0, 1), (0, 2), ..., (1, 2), ...

    Example:
        >>> hipgrad.pdist(torch.tensor([[0.0, 0.0], [3.0, 4.0], [3.0, 0.0]]))
        tensor([5., 3., 4.])
    """
    return _pdist.call(input, p, squared)


def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str | None = None,
    *,
    squared: bool = False,
) -> Tensor:
    """Computes the p-norm distance of each row of `x1` to each row of `x2`.

    Args:
        x1: Points of shape (..., n, m).
        x2: Points of shape (..., k, m). The batch dimensions of the two broadcast.
        p: Any number from 0 to infinity.
        compute_mode: One of the values that `torch.cdist` takes. It only says whether torch's TF32
            setting applies, as it does where torch would take a matrix product.
        squared: Whether to leave out the root. It needs p=2.

    Returns:
        The distances, of shape (..., n, k).

    Example:
        >>> hipgrad.cdist(torch.zeros(1, 2), torch.tensor([[3.0, 4.0], [1.0, 1.0]]), p=1)
        tensor([[7., 2.]])
    """
    return _cdist.call(x1, x2, p, compute_mode, squared)
