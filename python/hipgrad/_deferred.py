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

from hipgrad import _torch_internals as internals
from hipgrad._extension import library
from hipgrad._linear_loss import linear_cross_entropy
from hipgrad._recipe import (
    ChangedError,
    Step,
    fused_form,
)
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

    def __new__(cls, step: Step, device: torch.device) -> "DeferredLogits":
        logits = internals.tensor_without_memory(cls, step.meta, device)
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
                f"hipgrad.defer_logits: {name}() comes too late, since the loss has bypassed "
                "these logits. Call it before the loss, or remove() the deferral"
            )
        else:
            layer.is_observed = True

    def _plain(self, use: str) -> Tensor:
        """The computed logits as an ordinary tensor, with their history."""
        value = self._computed(use)
        with torch.enable_grad():
            return torch.ops.aten.alias(self) if self.requires_grad else value

    @property
    def data(self) -> Tensor:
        return self._computed("data").data

    @data.setter
    def data(self, new: Tensor) -> None:
        value = self._computed("data")
        if (new.shape, new.dtype, new.device) != (value.shape, value.dtype, value.device):
            raise RuntimeError(
                "hipgrad.defer_logits: new `data` must be of the logits' shape and type"
            )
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


@internals.hidden_from_dynamo
def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with internals.without_subclass_functions():
        first, name = args[0] if args else None, getattr(func, "__name__", "")
        if func in _LOSSES and (loss := _LOSSES[func](*args, **kwargs)) is not None:
            return loss
        if isinstance(first, DeferredLogits) and name in ("register_hook", "retain_grad"):
            first._observe(name, [*args[1:], *kwargs.values()])
        elif isinstance(first, DeferredLogits) and name in _RAW_READS:
            args = [first._plain(name), *args[1:]]
        return func(*args, **kwargs)


@internals.hidden_from_dynamo
def _dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if (
        isinstance(first, DeferredLogits)
        and first.step.value is None
        and not torch.is_inference_mode_enabled()
        and (steps := first.step.then(func, args[1:], kwargs))
    ):
        return internals.tree_map_only(Step, lambda step: DeferredLogits(step, first.device), steps)
    values = internals.tree_map_only(
        DeferredLogits, lambda x: x._computed(internals.name_of(func)), (args, kwargs)
    )
    result = func(*values[0], **values[1])
    if torch.Tag.inplace_view in func.tags and isinstance(first, DeferredLogits):
        return internals.return_and_correct_aliasing(func, args, kwargs, first)
    return result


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


def is_transformed(*tensors: Tensor) -> bool:
    """Whether a subclass, a transform or a tracer has to see the operators on these tensors."""
    return (
        any(type(x) not in _PLAIN for x in tensors)
        or internals.is_transforming()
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
        elif tracked and internals.saved_tensor_packer() not in (None, layer.packs):
            # In the recomputation the logits may have values, and other tensors would be saved.
            reason = "the loss is inside a checkpoint, and the layer is not"
        elif fused is None or fused.class_dim != min(input.dim() - 1, 1):
            reason = "these are not all classes of some tokens, with a scale and a softcap"
        elif (
            is_transformed(*others)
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
    return _fused_loss(
        input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


_LOSSES: dict[Any, Callable[..., Tensor | None]] = {
    functional.cross_entropy: _torchs_loss,
    torch.ops.hipgrad.cross_entropy: _fused_loss,
}
