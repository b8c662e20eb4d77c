"""Changes to torch's classes that last only while some batch is being recorded."""

import threading
from collections.abc import Callable

import torch
from torch import nn

_MISSING = object()


class Patch:
    """Gives a class's attribute another value from the first `start` to the last `stop`."""

    def __init__(self, owner: type, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._own, self._lock = vars(owner).get(name, _MISSING), threading.Lock()
        self._users: set[int] = set()  # not a count, which an interrupt could make too low

    def start(self, user: object) -> None:
        with self._lock:
            self._users.add(id(user))
            setattr(self._owner, self._name, self._value)

    def stop(self, user: object) -> None:
        with self._lock:
            self._users.discard(id(user))
            if self._users or vars(self._owner).get(self._name, _MISSING) is self._own:
                return
            if self._own is _MISSING:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._own)


def script_patches(look: Callable[[object], None]) -> list[Patch]:
    """Return patches that show `look` the arguments of each call of TorchScript, before it runs."""

    def patch(owner: type) -> Patch:
        original = owner.__call__

        def call(*args: object, **kwargs: object) -> object:
            look((args[1:], kwargs))
            return original(*args, **kwargs)

        return Patch(owner, "__call__", call)

    return [patch(torch._C.ScriptFunction), patch(torch._C.ScriptMethod)]


class ModuleCalls(Patch):
    """Lets a handler give what to call in place of a module, or None to call it as usual.

    It takes the slot in which `Module.compile` puts its code. A compiled module keeps its own.
    """

    def __init__(self, handler: Callable[[nn.Module], Callable[..., object] | None]) -> None:
        super().__init__(nn.Module, "_compiled_call_impl", self)
        self._handler, self._last = handler, threading.local()

    def __get__(self, module: nn.Module | None, _: object = None) -> object:
        # Torch asks twice: first whether there is anything to call, and then for that.
        last, found = vars(self._last).pop("found", (None, None))
        if module is None or module is last:
            return None if module is None else found
        if (found := self._handler(module)) is not None:
            self._last.found = module, found
        return found
