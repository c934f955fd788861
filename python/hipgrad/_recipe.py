"""How deferred logits follow from a linear layer: their values on demand, and their fused form."""

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hipgrad import _torch_internals as internals

aten = torch.ops.aten

_VIEWS = {
    *(aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.detach.default),
    *(aten.slice.Tensor, aten.select.int, aten.expand.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.t.default, aten.transpose.int, aten.permute.default, aten.as_strided.default),
}
_SPLITS = {aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int}
_FACTORS = {aten.mul.Tensor, aten.mul.Scalar}
_DIVISORS = {aten.div.Tensor, aten.div.Scalar}
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CHANGED = (
    "hipgrad.defer_logits: the linear layer's {} was changed before its logits were used. "
    "Compute them before that, as `logits + 0` does, or remove() the deferral"
)


class ChangedError(RuntimeError):
    """Deferred logits can no longer be computed."""


class Witness:
    """Notices that an argument of the layer has changed.

    Fused optimizers and writes to `.data` pass by a tensor's version counter. But they change
    nearly all elements, so a sample shows them.
    """

    _SAMPLE = 4096

    def __init__(self, name: str, tensor: Tensor) -> None:
        self._message, self._tensor = _CHANGED.format(name), tensor
        self._identity, self._sample = self._identify(), self._sampled().clone()

    def _identify(self) -> tuple[int, int]:
        return internals.version_of(self._tensor), self._tensor.untyped_storage().data_ptr()

    def _sampled(self) -> Tensor:
        x = self._tensor.detach()
        each = round(self._SAMPLE ** (1 / x.dim()))
        return x[tuple(slice(None, None, -(-size // each)) for size in x.shape)]

    def check(self, *, waits: bool) -> None:
        """Raises after a change. Without `waits`, a GPU checks the sample in an assertion."""
        if self._identify() != self._identity:
            raise ChangedError(self._message)
        same = self._sampled().isclose(self._sample, 0, 0, equal_nan=True).all()
        if same.is_cuda and (not waits or torch.cuda.is_current_stream_capturing()):
            internals.assert_on_device(same, self._message)
        elif not same:
            raise ChangedError(self._message)


class Layer:
    """One call of a linear layer, and all deferred tensors that come from it."""

    def __init__(self, arguments: list[Any], witnesses: list[Witness]) -> None:
        self.arguments = arguments  # the input, the weight and the bias; empty once computed
        self.witnesses = witnesses
        self.steps: list[weakref.ref[Step]] = []
        self.grad_fn: Any = None  # of the layer's own result
        self.packs = internals.saved_tensor_packer()
        self.is_fused = False  # whether a loss has bypassed the logits
        self.is_observed = False  # whether someone wants the logits' gradient
        self.has_own_hook = False  # whether PyTorch wants to know when the backward gets here

    def compute(self) -> None:
        """Gives each step its value, in their order, so that later writes in place reach no other.

        Each step then lets go of its parent, which frees what only served as a means.
        """
        for witness in self.witnesses:
            witness.check(waits=True)
        with torch.inference_mode(False), torch.no_grad():
            for reference in self.steps:
                if (step := reference()) is not None and step.value is None:
                    parent = step.parent
                    step.value = step.make(*self.arguments if parent is None else [parent.value])
                    step.parent = parent = None
        self.arguments, self.witnesses, self.steps, self.grad_fn = [], [], [], None


class Step:
    """A deferred tensor: the layer's own result, or an ATen operator applied to another step."""

    def __init__(
        self,
        layer: Layer,
        meta: Tensor,
        parent: "Step | None" = None,
        operator: Callable[..., Tensor] = functional.linear,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.layer, self.parent = layer, parent
        self.meta = meta  # with the shape, strides and type that plain torch would give
        self.operator, self.args, self.kwargs = operator, args, kwargs or {}
        self.value: Tensor | None = None
        layer.steps.append(weakref.ref(self))

    def make(self, *tensors: Any) -> Tensor:
        """Applies the operator."""
        return self.operator(*tensors, *self.args, **self.kwargs)

    def then(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "Step | list[Step] | None":
        """The step for each result of this operator, or None if that cannot be deferred."""
        if operator in _SPLITS:
            return [
                Step(
                    self.layer,
                    x,
                    self,
                    aten.as_strided.default,
                    (x.shape, x.stride(), x.storage_offset()),
                )
                for x in operator(self.meta, *args, **kwargs)
            ]
        if operator is aten._to_copy.default:
            device = self.layer.arguments[0].device
            stays = kwargs.get("device") in (None, device, torch.device(device.type))
            stays &= kwargs.get("device") != torch.device("cuda") or (
                device.index == torch.cuda.current_device()
            )
            defers = (
                stays and kwargs.get("dtype") in (None, *FLOATS) and not kwargs.get("pin_memory")
            )
            kwargs = {name: value for name, value in kwargs.items() if name != "device"}
        elif operator in _FACTORS or operator in _DIVISORS:
            defers = type(args[0]) in (int, float) and args[0] != 0
        else:
            defers = operator in _VIEWS or operator in (aten.clone.default, aten.tanh.default)
        if not defers:
            return None
        return Step(self.layer, operator(self.meta, *args, **kwargs), self, operator, args, kwargs)


class Fused(NamedTuple):
    """Logits as the arguments of `linear_cross_entropy`."""

    input: Tensor  # with the logits' dimensions but that of the classes, and then the features
    class_dim: int
    scale: float
    softcap: float | None


def _tokens(rows: Tensor, view: Tensor, classes: int) -> tuple[Tensor, int] | None:
    """The input rows behind a view of logits, and the view's dimension of classes.

    The viewed memory has the logits of `rows`, in that order. Returns None if the view does not
    consist of whole rows.
    """
    dims = list(zip(view.shape, view.stride(), strict=True))
    if (classes, 1) not in dims:
        return None
    class_dim = dims.index((classes, 1))
    del dims[class_dim]
    if view.storage_offset() % classes or any(
        stride % classes for size, stride in dims if size > 1
    ):
        return None
    shape, width = [size for size, _ in dims], rows.shape[1]
    if math.prod(shape) == len(rows) and view.movedim(class_dim, -1).is_contiguous():
        return rows.reshape(*shape, width), class_dim
    rows = rows.contiguous()
    strides = [stride // classes * width for _, stride in dims]
    offset = rows.storage_offset() + view.storage_offset() // classes * width
    return rows.as_strided([*shape, width], [*strides, 1], offset), class_dim


def fused_form(last: Step) -> Fused | None:
    """Moves the steps' views from the logits to the input, and gathers their arithmetic."""
    chain = [last]
    while chain[0].parent is not None:
        chain.insert(0, chain[0].parent)
    input, weight, _ = last.layer.arguments
    rows, classes = input.reshape(-1, input.shape[-1]), len(weight)
    factors = [1.0]  # before each tanh, and after the last
    for before, step in itertools.pairwise(chain):
        if step.operator in _VIEWS:
            continue
        if step.operator is aten.tanh.default:
            factors.append(1.0)
        elif step.operator in _FACTORS or step.operator in _DIVISORS:
            factors[-1] *= step.args[0] if step.operator in _FACTORS else 1 / step.args[0]
        # The step writes new memory, whose rows are in the order of its strides.
        found = _tokens(rows, before.meta, classes)
        if found is None or step.meta.stride(found[1]) != 1:
            return None
        strides = [stride for dim, stride in enumerate(step.meta.stride()) if dim != found[1]]
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        rows = found[0].permute(*order, -1).reshape(-1, rows.shape[1])
    found = _tokens(rows, last.meta, classes)
    scale, softcap = math.prod(factors), abs(factors[1]) if len(factors) > 1 else None
    if (
        found is None
        or len(factors) > 2
        or not all(1e-30 < abs(x) < 1e30 for x in (scale, *factors))
    ):
        return None
    return Fused(*found, scale, softcap)
