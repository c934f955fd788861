"""Logits that are not computed until something other than cross-entropy needs them.

Deferred logits are a tensor without memory. Operators on them pass through autograd as usual, and
are deferred below it. So they have the graph of plain torch, and computing them later only fills in
values. Only cross-entropy bypasses that graph, after it has checked that nothing else is in it.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from hipgrad._extension import library
from hipgrad._linear_loss import as_autocast_would, linear_cross_entropy
from hipgrad._recipe import FLOATS, ChangedError, Layer, Step, Witness, fused_form, saved_tensor_packer
from hipgrad._report import count_deferral

_PLAIN = (Tensor, nn.Parameter)
# These read a tensor's memory without an operator.
_RAW_READS = {
    *("data_ptr", "untyped_storage", "storage", "numpy", "tolist", "is_shared", "share_memory_"),
    *("__array__", "__dlpack__", "__format__"),
}
_NO_MEMORY = "hipgrad.defer_logits: this call reads the logits' memory, so pass it `logits + 0`"


def _is_torchs_own(hook: Any) -> bool:
    """Whether a hook is FSDP's, which only needs to run in the backward, and reads no gradient."""
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("torch.distributed.")


class DeferredLogits(Tensor):
    """The result of a linear layer under `defer_logits`."""

    step: Step

    @staticmethod
    def __new__(cls, step: Step, device: torch.device) -> "DeferredLogits":
        meta = step.meta
        logits = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        logits.step = step
        library.forbid_reads(logits, _NO_MEMORY)
        return logits

    def _computed(self, use: str, reason: str = "this use needs the logits") -> Tensor:
        if self.step.value is None:
            self.step.layer.compute()
            count_deferral(use, reason)
        assert self.step.value is not None
        return self.step.value

    def _observe(self, name: str, args: Sequence[Any]) -> None:
        layer = self.step.layer
        if args and _is_torchs_own(args[0]):
            layer.has_own_hook = True
        elif layer.is_fused:
            raise RuntimeError(
                f"hipgrad.defer_logits: {name}() comes too late, since the loss has already bypassed "
                "these logits. Call it before the loss, or remove() the deferral"
            )
        else:
            layer.is_observed = True

    def _plain(self, use: str) -> Tensor:
        """The computed logits as an ordinary tensor, with their history."""
        value = self._computed(use)
        with torch.enable_grad():
            return torch.ops.aten.alias(self) if self.requires_grad else value

    @property  # type: ignore[misc]
    def data(self) -> Tensor:  # type: ignore[override]
        return self._computed("data").data

    @data.setter
    def data(self, new: Tensor) -> None:
        value = self._computed("data")
        if (new.shape, new.dtype, new.device) != (value.shape, value.dtype, value.device):
            raise RuntimeError("hipgrad.defer_logits: new `data` must be of the logits' shape and type")
        self.step.value = new.data

    def __repr__(self) -> str:  # type: ignore[override]
        try:
            return repr(self._plain("repr"))
        except ChangedError:
            return f"<deferred logits of shape {tuple(self.shape)}, whose layer has changed>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        value = self._computed("pickle").detach()
        return value.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError("Only tensors that are leaves of the graph support deepcopy")
        return self._computed("deepcopy").clone().requires_grad_(self.requires_grad)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _dispatch(func, tuple(args), kwargs or {})


# Unlike torch.compiler.disable, this decorator does not import Dynamo, which takes seconds.
@torch._disable_dynamo
def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        first, name = args[0] if args else None, getattr(func, "__name__", "")
        if func in _LOSSES and (loss := _LOSSES[func](*args, **kwargs)) is not None:
            return loss
        if isinstance(first, DeferredLogits) and name in ("register_hook", "retain_grad"):
            first._observe(name, [*args[1:], *kwargs.values()])
        elif isinstance(first, DeferredLogits) and name in _RAW_READS:
            args = [first._plain(name), *args[1:]]
        return func(*args, **kwargs)


@torch._disable_dynamo
def _dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if (
        isinstance(first, DeferredLogits)
        and first.step.value is None
        and not torch.is_inference_mode_enabled()
        and (steps := first.step.then(func, args[1:], kwargs))
    ):
        return tree_map_only(Step, lambda step: DeferredLogits(step, first.device), steps)
    values = tree_map_only(DeferredLogits, lambda x: x._computed(func._schema.name), (args, kwargs))
    result = func(*values[0], **values[1])
    if torch.Tag.inplace_view in func.tags and isinstance(first, DeferredLogits):
        return return_and_correct_aliasing(func, args, kwargs, first)
    return result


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


class _Through(torch.autograd.Function):
    """Makes the backward of a loss pass through the logits, though without a gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _has_plain_graph(logits: DeferredLogits) -> bool:
    """Whether only ATen's own derivatives lie between the layer and these logits."""
    node: Any = logits.grad_fn
    while node is not None and re.fullmatch(r"\w+Backward\d", node.name()):
        node = node.next_functions[0][0] if node.next_functions else None
    return node is not None and node is logits.step.layer.grad_fn


def _is_transformed(*tensors: Tensor) -> bool:
    return (
        any(type(x) not in _PLAIN for x in tensors)
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
        or any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    )


def _fused_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    """The loss of deferred logits, or None if they have to be computed."""
    if not isinstance(input, DeferredLogits) or input.step.value is not None:
        return None
    layer, device = input.step.layer, input.device
    tracked = input.requires_grad and torch.is_grad_enabled()
    widens = torch.is_autocast_enabled(device.type) and input.dtype != torch.float64
    dtype = dtype or (torch.float32 if widens else input.dtype)
    others = [target] if weight is None else [target, weight]
    with torch.set_grad_enabled(tracked), torch.autocast(device.type, enabled=False):
        fused = fused_form(input.step)
        if tracked and (layer.is_observed or not _has_plain_graph(input)):
            reason = "a hook or a Function needs the logits' gradient"
        elif tracked and saved_tensor_packer() not in (None, layer.packs):
            # By its recomputation the logits may have values, and the loss would save other tensors.
            reason = "the loss is inside a checkpoint, and the layer is not"
        elif fused is None or fused.class_dim != min(input.dim() - 1, 1):
            reason = "these are not all classes of some tokens, with a scale and a softcap"
        elif (
            _is_transformed(*others)
            or any(x.device != device or x.requires_grad for x in others)
            or (target.dtype, target.shape) != (torch.long, fused.input.shape[:-1])
            or (weight is not None and weight.dtype != input.dtype and not widens)
        ):
            reason = "targets or weights that the fused loss does not take"
        else:
            for witness in layer.witnesses:
                witness.check(waits=False)
            loss = linear_cross_entropy(
                fused.input,
                layer.arguments[1],
                target,
                linear_bias=layer.arguments[2],
                weight=weight,
                reduction=reduction,
                ignore_index=ignore_index,
                label_smoothing=label_smoothing,
                scale=fused.scale,
                softcap=fused.softcap,
            ).to(dtype)
            layer.is_fused |= tracked
            count_deferral("cross_entropy")
            return _Through.apply(loss, input) if tracked and layer.has_own_hook else loss
    input._computed("cross_entropy", reason)
    return None


def _torchs_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    # torch's loss takes a negative smoothing as none.
    if size_average is not None or reduce is not None or label_smoothing < 0:
        return None
    options: Any = {"reduction": reduction, "label_smoothing": label_smoothing}
    return _fused_loss(input, target, weight, ignore_index=ignore_index, **options)


_LOSSES: dict[Any, Callable[..., Tensor | None]] = {
    functional.cross_entropy: _torchs_loss,
    torch.ops.hipgrad.cross_entropy: _fused_loss,
}


def _linear(borrowed: bool, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`borrowed` says that the parameters' memory is freed after the module's forward."""
    given = {"input": input, "weight": weight, **({} if bias is None else {"bias": bias})}
    if _is_transformed(*given.values()):
        count_deferral("linear", "a tensor subclass, a transform or a tracer")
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
        plain, named = tree_map_only(_Input, lambda x: x.plain, (args, kwargs or {}))
        first = args[0] if args else None
        if func is functional.linear and isinstance(first, _Input):
            return _linear(first.borrowed, *plain, **named)
        result = func(*plain, **named)
        # A wrapper of the module may move its input, as accelerate's does for a device map.
        return _marked(result, first.borrowed) if func is Tensor.to and isinstance(first, _Input) else result


def _marked(x: Tensor, borrowed: bool) -> _Input:
    marked = x.as_subclass(_Input)
    marked.plain, marked.borrowed = x, borrowed
    return marked


def _mark_input(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if torch.compiler.is_compiling() or not args:
        return None
    if _is_transformed(args[0]) or args[0].is_nested or args[0].layout != torch.strided:
        count_deferral("linear", "a tensor subclass, a transform or a tracer")
        return None
    return _marked(args[0], borrowed=hasattr(module, "_is_fsdp_managed_module")), *args[1:]


def defer_logits(linear: nn.Linear) -> RemovableHandle:
    """Makes a linear layer return logits that are not computed yet.

    Casts, views, slices of tokens, a scale and a softcap stay deferred, and `F.cross_entropy` of the
    result calls `linear_cross_entropy`. Any other use computes the logits, and raises if the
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
