"""Run the user's code only to learn about it: its draws and changes of state are undone.

Probes, `check` and `explain` all run operations more often than a loop would.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from treefold._device.asserts import tried_on_host
from treefold._device.generators import PrivateGenerators, private_generators
from treefold._device.random_state import RandomState
from treefold._torch.calls import Args, Func, Kwargs, tensors_among
from treefold._torch.compare import are_identical
from treefold._torch.internals import saved_tensor_hook, watching_operators, without_function_modes
from treefold._torch.modules import has_lazy_weights


class DryRun(TorchFunctionMode):
    """The record of a `dry_run`, and the mode that gives torch calls copies of buffers."""

    def __init__(self, swaps: bool, generators: PrivateGenerators) -> None:
        self._generators = generators
        self._swaps, self._copy_of = swaps, dict[int, Tensor]()
        self.functions: set[object] = set()
        self.tensors: set[int] = set()
        """The torch functions called and the ids of their arguments. Empty with `swaps`."""
        self.modules: dict[int, nn.Module] = {}
        """Every module that was named or called, by id."""
        self.random = False
        """Whether random numbers were drawn; known once the dry run is over."""
        self.lazy: list[nn.Module] = []
        """Modules that had no weights yet."""
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._swapped: list[tuple[nn.Module, str, Tensor]] = []
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._weights: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor | None] = {}

    def protect(self, root: nn.Module) -> None:
        """Copy a module's buffers for the run. Restoring values would spoil live graphs."""
        if id(root) in self.modules:
            return
        for module in root.modules():
            if id(module) in self.modules:
                continue
            self.modules[id(module)] = module
            if has_lazy_weights(module):
                self.lazy.append(module)
                self._generators.lazy.append(module)
            for name, buffer in module._buffers.items():
                if buffer is not None and not is_lazy(buffer):
                    copy = self._copy_of.get(id(buffer))
                    copy = self._copy_of[id(buffer)] = buffer.clone() if copy is None else copy
                    # No function mode sees the calls that TorchScript makes.
                    if self._swaps or isinstance(module, torch.jit.ScriptModule):
                        self._made[id(copy)] = copy
                        module._buffers[name] = copy
                    self._copies[id(copy)] = copy, buffer
                    self._swapped.append((module, name, buffer))

    def __torch_function__(
        self, func: Func, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        self.functions.add(func)
        if func in (Tensor.backward, torch.autograd.backward):
            for key, x in self._weights.items():
                self._gradients.setdefault(key, x.grad)
                x.grad = None  # so that it is not added to in place
        result = func(
            *map(self._given, args), **{k: self._given(x) for k, x in (kwargs or {}).items()}
        )
        if self._swapped:
            self._made.update({id(x): x for x in tensors_among(result)})
        # `self.count += 1` assigns the result, and the module must go on holding the real buffer.
        return self.original(result)

    def _given(self, x: object) -> object:
        """Note an argument of a torch call, and replace each buffer in it by its copy."""
        if type(x) is tuple or type(x) is list:
            return type(x)(map(self._given, x))
        self.tensors.add(id(x))
        if isinstance(x, nn.Parameter):
            self._weights[id(x)] = x
        return self._copy_of.get(id(x), x)

    def original(self, x: object) -> object:
        """Return the buffer that `x` is a copy of, or else `x` itself."""
        return self._copies.get(id(x), (x, x))[1]

    def has_changed_buffers(self) -> bool:
        """Tell whether the code has written to the copy of any buffer."""
        with without_function_modes():
            pairs = [x for x in self._copies.values() if x[0].layout == torch.strided]
            return not all(x.is_meta or are_identical(x, original) for x, original in pairs)

    def restore(self) -> None:
        """Put back the weights' gradients and the modules' buffers."""
        for key, gradient in self._gradients.items():
            self._weights[key].grad = gradient
        others_ran = bool(self._swapped and self._generators.others_ran())
        for module, name, buffer in self._swapped:
            now = dict(module._buffers.items()).get(name)  # TorchScript's has no `get`
            # One that was replaced by another size is a cache, and the module relies on its size.
            if now is None or now is buffer or now.shape != buffer.shape:
                continue
            if self._swaps or id(now) in self._made or not others_ran:  # else another thread set it
                module._buffers[name] = buffer
        for module in self.lazy:
            if hasattr(module, "reset_running_stats") and not any(map(is_lazy, module.buffers())):
                module.reset_running_stats()  # type: ignore[operator]


def plain_saving(unless: object = None) -> AbstractContextManager[object]:
    """Hide saved tensors from a checkpoint that would not save them again in its rerun."""
    if saved_tensor_hook() in (None, unless):
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)


@contextmanager
def dry_run(
    device: torch.device, modules: Iterable[nn.Module] = (), swaps: bool = False
) -> Iterator[DryRun]:
    """Undo the block's effect on random state, and on the buffers of `modules` and any it calls.

    The block draws from private copies of torch's generators, and its torch calls get copies of the
    buffers, so other threads notice neither. If it `swaps`, the modules hold those copies
    themselves, which a block that records a whole batch needs. Made-up arguments cannot make a
    device assert.
    """
    generators, thread = private_generators() or PrivateGenerators(), threading.get_ident()
    seen = DryRun(swaps, generators)

    def on_call(module: nn.Module, _: object) -> None:
        if threading.get_ident() == thread:
            seen.protect(module)
            generators.enter(module)

    with ExitStack() as stack:
        stack.enter_context(_undoing_draws(seen, generators, device))
        stack.callback(seen.restore)
        for module in modules:
            seen.protect(module)
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(on_call))
        stack.enter_context(plain_saving())
        stack.enter_context(tried_on_host(device))
        if not swaps:
            stack.enter_context(seen)
        yield seen


@contextmanager
def _undoing_draws(
    seen: DryRun, generators: PrivateGenerators, device: torch.device
) -> Iterator[None]:
    """Draw from the private generators, and afterwards put back whichever others have moved."""
    is_nested, initialisations = private_generators() is generators, generators.initialisations
    before = RandomState.capture(device)
    try:
        with nullcontext() if is_nested else watching_operators(generators):
            start = RandomState.capture(device)
            try:
                yield
            finally:
                seen.random = RandomState.capture(device) != start
    finally:
        # Draws that initialised weights must stand, or the next layer would get the same ones.
        has_initialised = generators.initialisations > initialisations or not all(
            any(map(is_lazy, module.parameters(False))) for module in seen.lazy
        )
        # A global generator moves if the code seeds it, or draws from Python's or NumPy's.
        has_moved = not has_initialised and RandomState.capture(device) != before
        if has_moved and (is_nested or not generators.others_ran()):
            before.restore()
