"""Let one thread draw from private copies of torch's global random generators.

Drawing from a global generator and then setting it back would also set it back for every other
thread, which would then get the same numbers twice.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from treefold._device.transfers import HOST
from treefold._torch.calls import Args, Kwargs, Operator, tensors_among
from treefold._torch.internals import (
    BaseHandler,
    base_handler,
    pass_on,
    shares_memory,
    watching_operators,
    without_function_modes,
)
from treefold._torch.modules import has_lazy_weights, inside_lazy_initialisation
from treefold._torch.operators import generator_position, run_cpu_kernel
from treefold._torch.threads import watch_other_threads


def global_state(device: torch.device) -> Tensor:
    """Return the state of torch's global generator for a device."""
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def set_global_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


class PrivateGenerators(BaseHandler):
    """A dispatch handler that gives random operators a copy of their device's global generator.

    Draws that initialise weights are the exception. The weights outlive the dry run, so these come
    from the global generator, or the next layer would get the same numbers.
    """

    def __init__(self) -> None:
        self._states: dict[torch.device, Tensor] = {}
        self.lazy: list[nn.Module] = []
        """The modules that had no weights when a dry run first met them."""
        self._may_initialise = False
        self.initialisations = 0
        """How many operators have drawn from a global generator to initialise weights."""
        self.others_ran = watch_other_threads()

    def enter(self, module: nn.Module) -> None:
        """Note a module's call. One that makes its own weights may do so until the next call."""
        self._may_initialise = has_lazy_weights(module) and not isinstance(module, LazyModuleMixin)

    def is_initialising(self) -> bool:
        """Tell whether a lazy module may be making its weights now."""
        return bool(self.lazy) and (self._may_initialise or inside_lazy_initialisation())

    def state(self, device: torch.device) -> Tensor:
        device = _indexed(device)
        if device not in self._states:
            self._states[device] = global_state(device)
        return self._states[device]

    def set_state(self, state: Tensor, device: torch.device) -> None:
        self._states[_indexed(device)] = state

    def __torch_dispatch__(
        self, op: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if op is torch.ops.aten.empty.memory_format:  # or two runs could never be compared
            with without_function_modes():
                return torch.ops.aten.zero_(pass_on(op, args, kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return pass_on(op, args, kwargs or {})
        if types:  # A tensor subclass goes first, and the operators that it runs come here.
            return NotImplemented
        with without_function_modes():
            return self._draw(op, args, kwargs or {})

    def _draw(self, op: Operator, args: Args, kwargs: Kwargs) -> object:
        given, tensors = [*args, *kwargs.values()], tensors_among((args, kwargs))
        device = _device_of(tensors, kwargs.get("device"))
        if device.type == "meta" or any(isinstance(x, torch.Generator) for x in given):
            return op(*args, **kwargs)
        if self.is_initialising() or (self.lazy and self._fills_weight(op, tensors)):
            self.initialisations += 1
            return op(*args, **kwargs)
        position = generator_position(op)
        if position is not None and position >= len(args) and device.type in ("cpu", "cuda", "xpu"):
            generator = torch.Generator(device).set_state(self.state(device))
            result = op(*args, **{**kwargs, "generator": generator})
            self.set_state(generator.get_state(), device)
            return result
        if device == HOST and all(x.layout == torch.strided and not x.is_nested for x in tensors):
            # Such a kernel draws through operators that do take one, as `rand` calls `uniform_`.
            with watching_operators(self):
                return run_cpu_kernel(op, args, kwargs)
        return self._through_global_generator(lambda: op(*args, **kwargs), device)

    def _through_global_generator(self, run: Callable[[], object], device: torch.device) -> object:
        """Run one operator that takes no generator, with the private state in the global one."""
        before = global_state(device)
        try:
            set_global_state(self.state(device), device)
            return run()
        finally:
            self.set_state(global_state(device), device)
            set_global_state(before, device)

    def _fills_weight(self, op: Operator, tensors: Sequence[Tensor]) -> bool:
        """Tell whether an operator draws into a lazy module's tensor, whichever code calls it."""
        own = [x for module in self.lazy for x in (*module.parameters(), *module.buffers())]
        ready = [x for x in own if not is_lazy(x) and x.layout == torch.strided]
        return op._schema.is_mutable and any(shares_memory(x, y) for x in tensors for y in ready)


def private_generators() -> PrivateGenerators | None:
    """Return the generators of the dry run that this thread is in, if it is in one."""
    handler = base_handler()
    return handler if isinstance(handler, PrivateGenerators) else None


def _device_of(tensors: Sequence[Tensor], asked: object) -> torch.device:
    if isinstance(asked, torch.device):
        return asked
    return next((x.device for x in tensors if not x.is_cpu), HOST)


def _indexed(device: torch.device) -> torch.device:
    """Give a device one name, since `cuda` and `cuda:0` may have the same generator."""
    if device.type == "cpu":
        return HOST
    return torch.empty(0, device=device).device if device.index is None else device
