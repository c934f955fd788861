"""What a family tells the benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hipgrad._measure import Function, step

FAMILIES = [
    "distance",
    "softmax",
    "fused",
    "linear_loss",
    "elementwise",
    "reorder",
    "baddbmm",
    "float_products",
    "neighbours",
    "retrieval",
    "kernel_sums",
]
# These libraries are timed if they are installed. Some wait for the host, which a graph cannot
# capture, so their time is the sum of their kernels'.
UNCAPTURED = ["liger", "cut", "keops", "flashlib", "flashsinkhorn"]
PEERS = ["aten", "compile", "gram", "unfused", *UNCAPTURED]
FEW_FEATURES = 16  # Matrix cores do not help with so few, since one instruction takes 16.


@dataclass(frozen=True)
class Work:
    """The least that one pass has to do."""

    bytes: float
    instructions: float = 0  # on the float32 units
    flops: float = 0  # of matrix products
    # If matrix cores can do the work of `instructions`, these are their operations, in a 16-bit
    # type or in float64.
    matrix_flops: float = 0


def on_matrix_cores(works: tuple[Work, Work], terms: int, dtype: torch.dtype) -> tuple[Work, Work]:
    """The forward and backward of Euclidean distances as one product, and as two.

    A term is one feature of one pair. float32's accuracy takes three products of 16-bit parts.
    """
    flops = 2 * terms * (3 if dtype == torch.float32 else 1)
    return replace(works[0], matrix_flops=flops), replace(works[1], matrix_flops=2 * flops)


@dataclass(frozen=True)
class Workload:
    """One row of the table."""

    name: str
    inputs: Callable[[], list[Tensor]]
    ours: Function
    peers: dict[str, Function]
    forward: Work
    backward: Work | None  # None: only the forward pass is timed
    # The float64 result and gradients, from the inputs, the incoming gradient and our result.
    reference: Callable[[Sequence[Tensor], Tensor, Tensor], Sequence[Tensor]] | None = None
    variants: dict[str, Function] = field(default_factory=dict)  # our other routes
    # Picks what `reference` has of a result and its gradients, if that is only a sample.
    sample: Callable[[Sequence[Tensor]], Sequence[Tensor]] = list
    # How many times the usual error docs/accuracy.md allows an element, though not the norm.
    element_slack: float = 1
    # The Gram formula is far off for close points, so on such data the peers are not checked.
    peers_are_right: bool = True
    in_mean: bool = True
    twin_of: str | None = None
    # Whether `ours` is torch's own call, to be run under enable(). The tuner then counts the host's
    # time too, since such calls are small.
    is_routed: bool = False

    def expected(self, inputs: Sequence[Tensor], grad: Tensor, result: Tensor) -> Sequence[Tensor]:
        """What a step has to give."""
        if self.reference:
            return self.reference(inputs, grad, result)
        return step(self.peers["aten"], [x.double() for x in inputs], grad)

    def twins(self) -> list["Workload"]:
        """The same with a row-padded, and with a transposed, first input."""

        def twin(label: str, change: Callable[[Tensor], Tensor]) -> Workload:
            def inputs() -> list[Tensor]:
                first, *others = self.inputs()
                return [change(first), *others]

            name = f"{self.name} {label}"
            return replace(
                self,
                name=name,
                inputs=inputs,
                peers={"aten": self.peers["aten"]},
                in_mean=False,
                twin_of=self.name,
            )

        return [
            twin("padded", lambda x: torch.nn.functional.pad(x, (0, 8))[..., :-8]),
            twin("transposed", lambda x: x.mT.contiguous().mT),
        ]


@dataclass(frozen=True)
class Family:
    """A family's rows, and the calls on tiny tensors whose cost is timed."""

    workloads: list[Workload]
    calls: dict[str, tuple[Function, Function, list[tuple[int, ...]]]]  # ours, ATen's, shapes
    # For each random family, a function that draws a problem, or None to drop the draw.
    random: dict[str, Callable[[Any], Workload | None]]
    sweep: list[Workload] = field(default_factory=list)


def randn(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Random data on the GPU, unless the default device is "meta"."""
    device = "meta" if torch.get_default_device().type == "meta" else "cuda"
    return torch.randn(shape, dtype=dtype, device=device)


def materialized(x: Tensor) -> Tensor:
    """`x`, or for a meta tensor an unwritten one on the CPU, which is enough for a dry run."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu") if x.is_meta else x


def some(count: int) -> Tensor:
    """A few evenly spaced indices, from the first to the last, for a check on a sample."""
    return torch.linspace(0, count - 1, 24, dtype=torch.float64, device="cuda").long()


def label(shape: Sequence[int]) -> str:
    """A shape, as the table prints it."""
    return "x".join(map(str, shape))


def type_name(dtype: torch.dtype) -> str:
    """A dtype, as the table prints it."""
    return str(dtype).removeprefix("torch.")
