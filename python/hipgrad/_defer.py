"""`defer_logits`: the hook with which a linear layer returns deferred logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from hipgrad import _torch_internals as internals
from hipgrad._deferred import DeferredLogits, is_transformed
from hipgrad._linear_loss import as_autocast_would
from hipgrad._recipe import FLOATS, Layer, Step, Witness
from hipgrad._report import TRANSFORMED, count_deferral


class _Linear(torch.autograd.Function):
    """Gives the layer's deferred result the gradients of a linear layer."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, input: Tensor, weight: Tensor, _: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        _, of_input, of_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(input if of_weight else None, weight if of_input else None)
        meta = torch.empty(*input.shape[:-1], len(weight), dtype=input.dtype, device="meta")
        return DeferredLogits(Step(layer, meta), input.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (input, weight), rows = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1])
        return (
            None,
            None if weight is None else grad @ weight,
            None if input is None else rows.T @ input.reshape(len(rows), -1),
            rows.sum(0) if ctx.needs_input_grad[3] else None,
        )


def _linear(borrowed: bool, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`borrowed` says that the parameters' memory is freed after the module's forward."""
    given = {"input": input, "weight": weight, **({} if bias is None else {"bias": bias})}
    if is_transformed(*given.values()):
        count_deferral("linear", TRANSFORMED)
        return functional.linear(input, weight, bias)
    if torch.is_inference_mode_enabled() or any(x.is_inference() for x in given.values()):
        count_deferral("linear", "inference mode, in which a change would go unnoticed")
        return functional.linear(input, weight, bias)
    taken = {name: as_autocast_would(x) for name, x in given.items()}
    kind = (taken["input"].dtype, input.device, torch.strided, False)
    if not (
        all((x.dtype, x.device, x.layout, x.is_nested) == kind for x in taken.values())
        and kind[0] in FLOATS
        and input.device.type in ("cpu", "cuda")
        and weight.dim() == 2
        and input.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and input.numel() > 0
        and len(weight) > 1
    ):
        count_deferral("linear", "types, devices or shapes that the fused loss does not take")
        return functional.linear(input, weight, bias)
    if borrowed:
        taken |= {name: x.clone() for name, x in given.items() if taken[name] is x is not input}
    # Nobody else can change a copy.
    witnesses = [Witness(name, x) for name, x in given.items() if taken[name] is x]
    # These aliases keep what requires grad at this moment, as the graph of a plain layer does.
    taken = {name: x.view_as(x) if x.requires_grad else x.detach() for name, x in taken.items()}
    layer = Layer([taken["input"], taken["weight"], taken.get("bias")], witnesses)
    logits = _Linear.apply(layer, *layer.arguments)
    layer.grad_fn = logits.grad_fn
    return logits


class _Input(Tensor):
    """The input of a module on its way to `F.linear`. Any other function sees the plain tensor."""

    plain: Tensor
    borrowed: bool

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        plain, named = internals.tree_map_only(_Input, lambda x: x.plain, (args, kwargs or {}))
        first = args[0] if args else None
        if func is functional.linear and isinstance(first, _Input):
            return _linear(first.borrowed, *plain, **named)
        result = func(*plain, **named)
        # A wrapper of the module may move its input, as accelerate's does for a device map.
        return (
            _marked(result, first.borrowed)
            if func is Tensor.to and isinstance(first, _Input)
            else result
        )


def _marked(x: Tensor, borrowed: bool) -> _Input:
    marked = x.as_subclass(_Input)
    marked.plain, marked.borrowed = x, borrowed
    return marked


def _mark_input(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if torch.compiler.is_compiling() or not args:
        return None
    if is_transformed(args[0]) or args[0].is_nested or args[0].layout != torch.strided:
        count_deferral("linear", TRANSFORMED)
        return None
    return _marked(args[0], borrowed=internals.is_under_fsdp(module)), *args[1:]


def defer_logits(linear: nn.Linear) -> RemovableHandle:
    """Makes a linear layer return logits that are not computed yet.

    Casts, views, slices of tokens, a scale and a softcap stay deferred, and `F.cross_entropy` of
    the result calls `linear_cross_entropy`. Any other use computes the logits, and raises if the
    layer's input or parameters have changed since the call. `routing_report()` says which happened.

    Args:
        linear: The model's last layer, such as `model.lm_head`.

    Returns:
        A handle whose `remove()` undoes this.

    Example:
        >>> head = torch.nn.Linear(8, 1000)
        >>> handle = hipgrad.defer_logits(head)
        >>> logits = head(torch.randn(2, 5, 8))[:, :-1].reshape(-1, 1000)
        >>> torch.nn.functional.cross_entropy(logits, torch.arange(8)).backward()
        >>> handle.remove()
    """
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"hipgrad.defer_logits: linear must be an nn.Linear, but is {type(linear)}")
    return linear.register_forward_pre_hook(_mark_input)
