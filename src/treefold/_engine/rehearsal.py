"""Run user code to learn something about it, and leave no trace in random state or buffers."""

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from treefold._engine.internals import saved_tensor_hook


class RandomState(NamedTuple):
    """The global generators of Python, NumPy and torch, in a form that compares with `==`."""

    python: Any
    numpy: Any
    devices: dict[torch.device, bytes]

    @classmethod
    def capture(cls, device: torch.device) -> "RandomState":
        states = {torch.device("cpu"): torch.get_rng_state()}
        if device.type not in ("cpu", "meta"):
            states[device] = torch.get_device_module(device).get_rng_state(device)
        name, key, *rest = np.random.get_state()
        return cls(
            random.getstate(),
            (name, np.asarray(key).tolist(), *rest),
            {place: state.numpy().tobytes() for place, state in states.items()},
        )

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        for device, saved in self.devices.items():
            state = torch.frombuffer(bytearray(saved), dtype=torch.uint8)
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)


class Rehearsal:
    """What was seen during `rehearse`."""

    def __init__(self) -> None:
        self.modules: dict[int, nn.Module] = {}
        """Every module that was named or called, by id."""
        self.random = False
        """Whether random numbers were drawn; known once the rehearsal is over."""
        self.lazy: list[nn.Module] = []
        """Modules that had no weights yet."""
        self._swapped: list[tuple[nn.Module, str, Tensor]] = []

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
                    module._buffers[name] = buffer.clone()
                    self._swapped.append((module, name, buffer))

    def restore_buffers(self) -> None:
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
def rehearse(device: torch.device, modules: Iterable[nn.Module] = ()) -> Iterator[Rehearsal]:
    """Undo the block's effect on random state, and on the buffers of `modules` and any it calls."""
    rehearsal, thread = Rehearsal(), threading.get_ident()
    before = RandomState.capture(device)

    def on_call(module: nn.Module, _: object) -> None:
        if threading.get_ident() == thread:
            rehearsal.protect(module)

    with ExitStack() as stack:
        stack.callback(rehearsal.restore_buffers)
        for module in modules:
            rehearsal.protect(module)
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(on_call))
        stack.enter_context(plain_saving())
        try:
            yield rehearsal
        finally:
            rehearsal.random = RandomState.capture(device) != before
            # Draws that initialised weights must stand, or the next layer would get the same ones.
            if all(any(map(is_lazy, m.parameters(False))) for m in rehearsal.lazy):
                before.restore()
