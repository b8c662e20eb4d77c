"""Torch's private names for modes, transforms and tensors, to be checked with each release."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treefold._torch.calls import Args, Block, Kwargs, Operator, T, tensors_among

inside_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id
function_mode_count: Callable[[], int] = torch._C._len_torch_function_stack
without_function_modes: Callable[[], Block] = torch._C.DisableTorchFunction
without_subclass_functions: Callable[[], Block] = torch._C.DisableTorchFunctionSubclass
swap_contents: Callable[[Tensor, Tensor], None] = torch._C._swap_tensor_impl
parse_to: Callable[..., Any] = torch._C._nn._parse_to
other_device_type: Callable[[], str] = torch._C._get_privateuse1_backend_name
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
GET_DATA, SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
SET_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"].__set__
GRAD = vars(torch._C.TensorBase)["grad"]
SET_GRAD = GRAD.__set__
function_mode_at: Callable[[int], TorchFunctionMode] = torch._C._get_function_stack_at
push_function_mode: Callable[[TorchFunctionMode], None] = torch._C._push_on_torch_function_stack
pop_function_mode: Callable[[], TorchFunctionMode] = torch._C._pop_torch_function_stack
shares_memory: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
is_view: Callable[[Tensor], bool] = Tensor._is_view
_PYTHON_KEY = torch.DispatchKey.Python
_SHOWS_HOOKS = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
tracked_version = attrgetter("_version")


class Function(torch.autograd.Function):
    """An `autograd.Function` without the slow wrapper of `apply` that serves `torch.func`."""

    apply: ClassVar[Callable[..., Any]] = vars(torch._C._FunctionBase)["apply"]


def any_autocast_enabled() -> bool:
    """Tell whether autocast is on for any device. Torch's own answer overlooks Apple's GPUs."""
    return torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


quick_autocast_enabled: Callable[[], bool] = (
    any_autocast_enabled if torch.backends.mps.is_built() else torch._C._is_any_autocast_enabled
)


def in_forward_ad() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_plain_eager() -> bool:
    """Tell whether a torch call means only its kernel and backward, so another may replace it."""
    return not (any_autocast_enabled() or inside_func_transform() or torch.compiler.is_compiling())


dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack


def function_modes() -> list[TorchFunctionMode]:
    """Return the active function modes, outermost first, except those whose handler is running."""
    return [*map(function_mode_at, range(function_mode_count()))]


def set_function_modes(modes: Sequence[TorchFunctionMode]) -> None:
    for _ in range(function_mode_count()):
        pop_function_mode()
    for mode in modes:
        push_function_mode(mode)


def inside_autograd_function() -> bool:
    """Tell whether a `Function`'s forward is running. Only it and inference turn forward AD off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def inside_tensor_constructor() -> bool:
    """Tell whether torch is reading a list's items with autograd off, as in `LongTensor([x])`."""
    return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(_PYTHON_KEY))


def dispatch_state() -> Callable[[], Block]:
    """Return a function that makes a block with the dispatch keys of this moment."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return lambda: torch._C._ForceDispatchKeyGuard(*keys)


@contextmanager
def dispatching_to(handler: object) -> Iterator[None]:
    """Send every ATen operator whole, and without autograd, to a `__torch_dispatch__` method."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), watching_operators(handler):
        yield


def watching_operators(handler: object) -> Block:
    """Return a block with a dispatch mode that lacks torch's base class, which imports Dynamo."""
    return _DispatchStack(torch._C._len_torch_dispatch_stack(), [handler])


class BaseHandler:
    """A dispatch handler that gets each operator last, and that `without_dispatch_modes` keeps.

    It changes no operator's meaning, so it tells torch's compiler and `torch.cond` to carry on.
    """

    supports_higher_order_operators = True

    @classmethod
    def is_infra_mode(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def base_handler() -> BaseHandler | None:
    return next((x for x in _dispatch_modes() if isinstance(x, BaseHandler)), None)


def without_dispatch_modes() -> Block:
    """Return a block whose operators skip the dispatch modes, down to any `BaseHandler`."""
    for depth, mode in enumerate(_dispatch_modes(), 1):
        if isinstance(mode, BaseHandler):
            return _DispatchStack(depth, [])
    return torch._C._DisableTorchDispatch()


def _dispatch_modes(start: int = 0) -> list[object]:
    depths = range(start, torch._C._len_torch_dispatch_stack())
    return [*map(torch._C._get_dispatch_stack_at, depths)]


class _DispatchStack:
    """A block in which other modes take the place of this thread's modes from some depth on."""

    def __init__(self, depth: int, modes: Sequence[object]) -> None:
        self._depth, self._modes = depth, modes

    def _exchange(self, *_: object) -> None:
        new, self._modes = self._modes, _dispatch_modes(self._depth)
        for _mode in self._modes:
            torch._C._pop_torch_dispatch_stack(None)
        for mode in new:
            torch._C._push_on_torch_dispatch_stack(mode)  # type: ignore[arg-type]

    __enter__ = __exit__ = _exchange


def tensor_without_storage(cls: type[Tensor], *args: Any, **kwargs: Any) -> Any:
    """Make a tensor of a subclass that has no numbers. C++ that asks for their address raises."""
    x = Tensor._make_wrapper_subclass(cls, *args, **kwargs)
    torch._C._set_throw_on_mutable_data_ptr(x)
    return x


def pass_on(op: Operator, args: Args, kwargs: Kwargs) -> object:
    """Run an operator from a dispatch handler as it would have run without the handler."""
    with without_function_modes():  # which would not have seen an operator that C++ calls
        if not (isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable):
            return op(*args, **kwargs)
        # Torch counts no writes inside a handler, but `_foreach_add_` leaves that to its parts.
        with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False):
            return op(*args, **kwargs)


def unwrapped(x: Tensor) -> Tensor:
    """Return the tensor inside all the wrappers of `torch.func`'s transforms."""
    functorch = torch._C._functorch
    return unwrapped(functorch.get_unwrapped(x)) if functorch.is_functorch_wrapped_tensor(x) else x


def is_transformed(arguments: object) -> bool:
    """Tell whether a call is inside a `torch.func` transform, or takes tensors that one made."""
    return inside_func_transform() or any(unwrapped(x) is not x for x in tensors_among(arguments))


def take_shape(x: Tensor, shape: Sequence[int]) -> None:
    """Give a tensor without storage another shape, as an operator such as `squeeze_` must."""
    keys = torch._C._dispatch_tls_local_include_set().add(torch.DispatchKey.Meta)
    excluded = torch._C._dispatch_tls_local_exclude_set()
    with torch._C._ForceDispatchKeyGuard(keys, excluded), torch._C._DisableTorchDispatch():
        x.as_strided_(shape, [0] * len(shape))


def under_vmap(x: Tensor) -> Tensor:
    """Return the whole batch of which a tensor is one row under `vmap`, or else the tensor."""
    functorch = torch._C._functorch
    return functorch.get_unwrapped(x) if functorch.is_batchedtensor(x) else x


def thread_state() -> Callable[[], None]:
    """Return a function that restores this thread's present modes, `vmap` level and grad mode."""
    functorch = torch._C._functorch
    modes, handlers = function_modes(), torch._C._len_torch_dispatch_stack()
    level, grad = functorch.maybe_current_level(), torch.is_grad_enabled()

    def restore() -> None:
        while functorch.maybe_current_level() != level:
            functorch._vmap_decrement_nesting()
        while torch._C._len_torch_dispatch_stack() > handlers:
            torch._C._pop_torch_dispatch_stack(None)
        set_function_modes(modes)
        torch._C._set_grad_enabled(grad)

    return restore


def is_batched_by_vmap(x: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(x) or inside_func_transform()


def outside_dynamo(function: Callable[[], T]) -> T:
    """Call a function that `torch.compile` must leave alone, without importing its compiler."""
    return torch.compiler.disable(function)() if "torch._dynamo" in sys.modules else function()


def hooks_and_dispatch_modes() -> tuple[object, int]:
    return saved_tensor_hook(), torch._C._len_torch_dispatch_stack()


def vmap(
    function: Callable[[list[Tensor]], list[Tensor]], tensors: Sequence[Tensor]
) -> list[Tensor]:
    """Run `torch.vmap` with different random draws for each row, at a tenth of its overhead."""
    functorch, rows = torch._C._functorch, tensors[0].shape[0]
    level = functorch._vmap_increment_nesting(rows, "different")
    try:
        results = function([functorch._add_batch_dim(x, 0, level) for x in tensors])
        return [functorch._remove_batch_dim(x, level, rows, 0) for x in results]
    finally:
        functorch._vmap_decrement_nesting()


def operators_under_vmap(run: Callable[[], object]) -> int:
    """Count the ATen operators that a function runs, without `vmap`'s warning that it loops."""
    counter = _OperatorCounter()
    warn = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
    try:
        warn(False)  # Other threads can only lose a warning by this.
        with watching_operators(counter):
            run()
    finally:
        warn(True)
    return counter.count


class _OperatorCounter:
    count = 0

    def __torch_dispatch__(self, op: Operator, types: object, args: Args, kwargs: Kwargs) -> object:
        self.count += 1
        return pass_on(op, args, kwargs)


@functools.cache
def load_vmap_rules() -> None:
    """Register the rules that are written in Python, as the first `torch.vmap` does."""
    torch.vmap(torch.neg)(torch.ones(1))


def processor_name() -> str:
    known = hasattr(torch.cpu, "get_capabilities")
    return str(torch.cpu.get_capabilities().get("cpu_name")) if known else ""


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return result


def after_backward_pass(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hook() -> object:
    """Return the innermost hook that packs saved tensors, such as a checkpoint's, or None.

    Before torch 2.8 only a hook's presence can be seen, so each is taken for a new one.
    """
    autograd: Any = torch._C._autograd
    if _SHOWS_HOOKS:
        hooks = autograd._top_saved_tensors_default_hooks(False)
        return hooks and hooks[0]
    if not autograd._saved_tensors_hooks_is_enabled():
        return None
    try:
        autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return object()
    finally:
        autograd._saved_tensors_hooks_enable()
    return None


def ends_recomputing(error: Exception) -> bool:
    """Tell whether a checkpoint raised this error to end its second run early."""
    return type(error).__module__ == "torch.utils.checkpoint"


def may_be_checkpointed() -> bool:
    """Tell whether this may be the first or the second run of either kind of checkpoint."""
    return inside_autograd_function() or backward_pass_id() >= 0 or bool(saved_tensor_hook())


def version(tensor: Tensor) -> int:
    """Return a number that changes when the tensor is written to, or 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(tracked_version, tensors))
    except RuntimeError:
        return list(map(version, tensors))


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def memory_users(x: Tensor) -> int:
    """Count the references to a tensor's memory, of which each view and array has one."""
    count: int = torch._C._storage_Use_Count(x.untyped_storage()._cdata)
    return count


def under_grad_mode(function: object) -> tuple[object, bool | None]:
    """Take `torch.no_grad()` or `enable_grad()` off a function. Return it, and which it had."""
    if getattr(function, "__code__", None) is not _DECORATED:
        return function, None
    cells = dict(zip(_DECORATED.co_freevars, function.__closure__, strict=True))  # type: ignore[attr-defined]
    manager = type(getattr(cells["ctx_factory"].cell_contents, "__self__", None))
    if manager not in (torch.no_grad, torch.enable_grad):
        return function, None
    return cells["func"].cell_contents, manager is torch.enable_grad


_DECORATED = torch.no_grad()(lambda: None).__code__
