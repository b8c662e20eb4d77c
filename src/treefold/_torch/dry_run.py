"""Run the user's code only to learn about it: its draws and changes of state are undone.

Probes, `check` and `explain` all run operations more often than a loop would.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from treefold._torch.asserts import tried_on_host
from treefold._torch.internals import saved_tensor_hook
from treefold._torch.random_state import RandomState, watch_other_threads


class DryRun(TorchFunctionMode):
    """What was seen during `dry_run`. As a mode, it gives torch calls the copies of buffers."""

    def __init__(self, swaps: bool) -> None:
        self._swaps, self._stand_ins = swaps, dict[int, Tensor]()
        self.functions: set[Any] = set()
        self.tensors: set[int] = set()
        """Unless it swaps: the torch functions that were called, and the ids of their tensors."""
        self.modules: dict[int, nn.Module] = {}
        """Every module that was named or called, by id."""
        self.random = False
        """Whether random numbers were drawn; known once the dry run is over."""
        self.lazy: list[nn.Module] = []
        """Modules that had no weights yet."""
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._swapped: list[tuple[nn.Module, str, Tensor]] = []
        self._weights: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor | None] = {}

    def protect(self, root: nn.Module) -> None:
        """Give the module copies of its buffers. Copying values back would spoil live graphs."""
        if id(root) in self.modules:
            return
        for module in root.modules():
            if id(module) in self.modules:
                continue
            self.modules[id(module)] = module
            if any(map(is_lazy, [*module.parameters(False), *module.buffers(False)])):
                self.lazy.append(module)
            for name, buffer in module._buffers.items():
                if buffer is not None and not is_lazy(buffer):
                    copy = self._stand_ins.get(id(buffer))
                    copy = self._stand_ins[id(buffer)] = buffer.clone() if copy is None else copy
                    if self._swaps:
                        module._buffers[name] = copy
                    self._copies[id(copy)] = copy, buffer
                    self._swapped.append((module, name, buffer))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.functions.add(func)
        if func in (Tensor.backward, torch.autograd.backward):
            for key, x in self._weights.items():
                self._gradients.setdefault(key, x.grad)
                x.grad = None  # so that it is not added to in place
        return func(*self._given(args), **{k: self._given(x) for k, x in (kwargs or {}).items()})

    def _given(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(self._given, x))
        self.tensors.add(id(x))
        if isinstance(x, nn.Parameter):
            self._weights[id(x)] = x
        return self._stand_ins.get(id(x), x)

    def original(self, x: Any) -> Any:
        """The buffer that this was a copy of, or else itself."""
        return self._copies.get(id(x), (x, x))[1]

    def restore(self) -> None:
        for key, gradient in self._gradients.items():
            self._weights[key].grad = gradient
        for module, name, buffer in self._swapped:
            # One that was replaced by another size is a cache, and the module relies on its size.
            now = module._buffers.get(name)
            if now is not None and now.shape == buffer.shape:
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
    device: torch.device, modules: Iterable[nn.Module] = (), swaps: bool = True
) -> Iterator[DryRun]:
    """Undo the block's effect on random state, and on the buffers of `modules` and any it calls.

    If it `swaps`, the modules hold the copies themselves, which other threads can see. Made-up
    arguments cannot make a device assert.
    """
    seen, thread, others_ran = DryRun(swaps), threading.get_ident(), watch_other_threads()
    before = RandomState.capture(device)

    def on_call(module: nn.Module, _: object) -> None:
        if threading.get_ident() == thread:
            seen.protect(module)

    with ExitStack() as stack:
        stack.callback(seen.restore)
        for module in modules:
            seen.protect(module)
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(on_call))
        stack.enter_context(plain_saving())
        stack.enter_context(tried_on_host(device))
        if not swaps:
            stack.enter_context(seen)
        try:
            yield seen
        finally:
            seen.random = RandomState.capture(device) != before
            # Draws that initialised weights must stand, or the next layer would get the same ones.
            # And another thread must never get the same numbers twice.
            fresh = all(any(map(is_lazy, m.parameters(False))) for m in seen.lazy)
            if seen.random and fresh and not others_ran():
                before.restore()
