"""The private Python APIs of PyTorch that a tensor subclass needs, and device-side assertions.

Like csrc/common/torch_internals.h, this is the one module that a new release can break.
tests/test_defer_logits.py uses each of these.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

__all__ = ["return_and_correct_aliasing", "tree_map_only"]

# Unlike torch.compiler.disable, this decorator does not import Dynamo, which takes seconds.
hidden_from_dynamo = _disable_dynamo
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
# Stops the program if a one-element tensor is false, without a wait for its device.
assert_on_device = torch._assert_async


def tensor_without_memory(cls: type[Tensor], meta: Tensor, device: torch.device) -> Any:
    """An instance of a subclass, with the shape, strides and type of `meta`."""
    return Tensor._make_wrapper_subclass(
        cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
    )


def version_of(tensor: Tensor) -> int:
    """The number of changes in place that autograd has seen."""
    return tensor._version


def name_of(operator: Any) -> str:
    """The name of an operator's overload, such as "aten::argmax"."""
    return operator._schema.name


def is_transforming() -> bool:
    """Whether torch.func or the JIT's tracer is at work."""
    return torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def saved_tensor_packer() -> Any:
    """The hook that packs saved tensors, as in a checkpoint, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def is_under_fsdp(module: nn.Module) -> bool:
    """Whether FSDP manages this module's parameters."""
    return hasattr(module, "_is_fsdp_managed_module")
