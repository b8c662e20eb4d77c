"""Every private torch name that treefold uses, so that a new release is checked in one place."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor

any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
inside_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id
without_function_modes: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunction
tensor_without_storage: Callable[..., Any] = Tensor._make_wrapper_subclass


class Function(torch.autograd.Function):
    """Skips the Python wrapper around `apply`, which serves only `torch.func` and is slow."""

    apply: ClassVar[Callable[..., Any]] = vars(torch._C._FunctionBase)["apply"]


def processor_name() -> str:
    known = hasattr(torch.cpu, "get_capabilities")
    return str(torch.cpu.get_capabilities().get("cpu_name")) if known else ""


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return result


def after_backward_pass(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hook() -> object:
    """The innermost hook that packs saved tensors, such as a checkpoint's, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


def version(tensor: Tensor) -> int:
    """A number that changes when the tensor is written to. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return list(map(version, tensors))


shares_memory: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base
