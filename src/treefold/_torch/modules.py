"""What treefold needs of `nn.Module` that torch keeps private: hooks, lazy weights and calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from treefold._torch.frames import CallerTest

inside_functional_call = CallerTest(torch.nn.utils.stateless._functional_call)
"""Tells whether `torch.func.functional_call` has lent a module other weights."""
inside_lazy_initialisation = CallerTest(torch.nn.modules.lazy.LazyModuleMixin._infer_parameters)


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
