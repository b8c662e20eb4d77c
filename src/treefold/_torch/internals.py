"""The private torch names that treefold uses, so that a new release is checked in one place."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treefold._torch.calls import Args, Block, Kwargs, Operator, T, tensors_among
from treefold._torch.frames import CallerTest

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
inside_functional_call = CallerTest(torch.nn.utils.stateless._functional_call)
"""Tells whether `torch.func.functional_call` has lent a module other weights."""
inside_lazy_initialisation = CallerTest(torch.nn.modules.lazy.LazyModuleMixin._infer_parameters)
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


def decomposed(op: Operator, args: Args, kwargs: Kwargs) -> object:
    """Run torch's own formula for an operator in terms of others, or give `NotImplemented`."""
    formula = torch._decomp.decomposition_table.get(op)
    return formula(*args, **kwargs) if formula else NotImplemented


def generator_position(op: Operator) -> int | None:
    """Return the place of an operator's `generator` among its arguments, if it has one."""
    names = [x.name for x in op._schema.arguments]
    return names.index("generator") if "generator" in names else None


@lru_cache(maxsize=256)
def has_fixed_results(function: object) -> bool:
    """Tell whether a function is an operator whose schemas say how many tensors it gives."""
    op: Any = function
    if not isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        op = getattr(torch.ops.aten, getattr(function, "__name__", ""), None)
    schemas = [op._schema] if hasattr(op, "_schema") else getattr(op, "_schemas", {}).values()
    results = [x.type for schema in schemas for x in schema.returns]
    return bool(results) and not any(isinstance(x, torch.ListType) for x in results)


def run_cpu_kernel(op: Operator, args: Args, kwargs: Kwargs) -> object:
    """Run an operator's kernel directly, so that dispatch modes see only what it calls in turn."""
    return op.redispatch(torch._C.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)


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


def has_lazy_weights(module: torch.nn.Module) -> bool:
    """Tell whether any of a module's own parameters or buffers has no shape yet."""
    own = *module._parameters.values(), *module._buffers.values()
    return any(x is not None and torch.nn.parameter.is_lazy(x) for x in own)


@contextmanager
def before_module_calls(hook: Callable[[torch.nn.Module, object], None]) -> Iterator[None]:
    """Call a hook before every module, in a block.

    Registering it in the usual way would count as a new hook, and make every guard look again.
    """
    hooks = vars(torch.nn.modules.module)["_global_forward_pre_hooks"]
    try:
        hooks[id(hook)] = hook
        yield
    finally:
        hooks.pop(id(hook), None)


def script_attributes(module: torch.jit.ScriptModule) -> list[tuple[str, object]]:
    """Return the attributes that a scripted or traced module keeps in C++."""
    found = torch._C._jit_debug_module_iterators(module._c)  # type: ignore[attr-defined]
    return list(found["named_attributes"])


def memory_users(x: Tensor) -> int:
    """Count the references to a tensor's memory, of which each view and array has one."""
    count: int = torch._C._storage_Use_Count(x.untyped_storage()._cdata)
    return count


def is_training(module: torch.nn.Module) -> bool:
    """Return a module's flag, which `torch.jit.freeze` takes away."""
    return getattr(module, "training", False)


def has_hooks(root: torch.nn.Module) -> bool:
    """Tell whether calling the module or one inside it would run a hook."""
    return any(map(_has_own_hooks, root.modules()))


def _has_own_hooks(x: torch.nn.Module) -> bool:
    return bool(
        x._forward_hooks or x._forward_pre_hooks or x._backward_hooks or x._backward_pre_hooks
    )


def is_called_as_usual(module: torch.nn.Module) -> bool:
    """Tell whether a module has torch's own `__call__`, and has not been compiled."""
    is_compiled = "_compiled_call_impl" in vars(module)
    return type(module).__call__ is torch.nn.Module.__call__ and not is_compiled


def runs_hooks(module: torch.nn.Module) -> bool:
    """Tell whether a module's call does more than run its `forward`."""
    return _has_own_hooks(module) or has_global_hooks()


def is_rebuilt_by_ddp(module: torch.nn.Module) -> bool:
    """Tell whether `DistributedDataParallel` is calling the module with arguments that it moved."""
    wrapper = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return wrapper is not None and wrapper.module is module and bool(wrapper.device_ids)


def caches_parametrizations() -> bool:
    return bool(torch.nn.utils.parametrize._cache_enabled)


_GLOBAL_HOOKS = [
    vars(torch.nn.modules.module)[f"_global_{kind}_hooks"]
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


def has_global_hooks() -> bool:
    """Tell whether a hook is registered for all modules, other than by treefold's dry runs."""
    if not any(_GLOBAL_HOOKS):
        return False
    hooks = [x for table in _GLOBAL_HOOKS for x in table.values()]
    return any(not str(getattr(x, "__module__", "")).startswith("treefold.") for x in hooks)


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
