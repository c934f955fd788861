"""A public operator as Python calls it: directly, under function transforms, or on shards."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.compiler import is_dynamo_compiling

from hipgrad._extension import direct_call
from hipgrad._sharding import Split, on_shards

Batch = Sequence[int | None]  # for each argument, the dimension that vmap maps over


class _Transformable(torch.autograd.Function):
    """Function transforms refuse C++ Functions, so this stands in front of them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Callable[..., Tensor], _: object, *tensors: Tensor) -> Tensor:
        return call(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.gradient = inputs[1]
        ctx.save_for_backward(output, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, enumerate(ctx.needs_input_grad[2:])
        return None, None, *(ctx.gradient(i, grad, *saved) if need else None for i, need in wanted)


def differentiable(
    call: Callable[..., Tensor], gradient: Callable[..., Tensor], *tensors: Tensor
) -> Tensor:
    """`call(*tensors)`, with `gradient(index, grad, result, *tensors)` for each tensor."""
    result: Tensor = _Transformable.apply(call, gradient, *tensors)
    return result


def batch_first(x: Tensor, dim: int | None, rank: int = 0) -> Tensor:
    """`x` with vmap's dimension first (1 if it has none), before at least `rank` others."""
    x = x.unsqueeze(0) if dim is None else x.movedim(dim, 0)
    return x[(slice(None), *[None] * (rank + 1 - x.dim()))]


def _differentiating() -> bool:
    if is_dynamo_compiling():
        return True
    return any(layer.key() != TransformType.Vmap for layer in get_interpreter_stack())


class Operator(ABC):
    """One `torch.ops.hipgrad` operator. Every method takes all its arguments, by position."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._packet = getattr(torch.ops.hipgrad, name)
        self._direct = direct_call(f"hipgrad::{name}")
        self._schema = self._packet.default._schema.arguments
        self._keywords = [argument.name for argument in self._schema if argument.kwarg_only]
        for overload in self._packet.overloads():
            torch.library.register_vmap(getattr(self._packet, overload), self._vmap)

    @abstractmethod
    def gradient(self, index: int, grad: Tensor, result: Tensor, *args: Any) -> Tensor:
        """The gradient of argument `index`, made of calls that can be transformed again."""

    @abstractmethod
    def batched(self, size: int, dims: Batch, *args: Any) -> Tensor:
        """The results for a batch of `size` arguments, along the first dimension."""

    @abstractmethod
    def splits(self, *args: Any) -> list[Split]:
        """The dimensions along which the work falls into independent parts."""

    def normalized(self, *args: Any) -> tuple[Any, ...]:
        """Equivalent arguments, in the form that the three methods above expect."""
        return args

    def call(self, *args: Any) -> Tensor:
        """Calls the operator."""
        if not is_dynamo_compiling():
            result = self._direct(*args)
            if result is not None:
                return result
        if _are_functorch_transforms_active() and _differentiating():
            return self._transformed(self.normalized(*args))
        if any(hasattr(arg, "placements") for arg in args if isinstance(arg, Tensor)):
            args = self.normalized(*args)
            return on_shards(self.call, self.splits, args)
        return self._dispatch(*args)

    def _dispatch(self, *args: Any) -> Tensor:
        count = len(args) - len(self._keywords)
        keywords = dict(zip(self._keywords, args[count:], strict=True))
        result: Tensor = self._packet(*args[:count], **keywords)
        return result

    def _transformed(self, args: tuple[Any, ...]) -> Tensor:
        places = [place for place, arg in enumerate(args) if isinstance(arg, Tensor)]
        settings = [None if place in places else arg for place, arg in enumerate(args)]

        def merged(tensors: Sequence[Tensor]) -> list[Any]:
            given = dict(zip(places, tensors, strict=True))
            return [given.get(place, setting) for place, setting in enumerate(settings)]

        def gradient(index: int, grad: Tensor, result: Tensor, *tensors: Tensor) -> Tensor:
            return self.gradient(places[index], grad, result, *merged(tensors))

        tensors = (args[place] for place in places)
        return differentiable(lambda *each: self._dispatch(*merged(each)), gradient, *tensors)

    def _vmap(self, info: Any, dims: Batch, *args: Any, **keywords: Any) -> tuple[Tensor, int]:
        rest = [keywords.get(each.name, each.default_value) for each in self._schema[len(args) :]]
        return self.batched(info.batch_size, [*dims, *[None] * len(rest)], *args, *rest), 0
