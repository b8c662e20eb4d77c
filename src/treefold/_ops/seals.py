"""Hide from traced code the strings and opaque objects in which its calls may differ.

A seal takes the place of each. Any use of one stops the trace. So does code that could tell a seal
from the real object without using it: by its type, by its identity, or by an error that it causes.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from types import FrameType
from typing import Any, NoReturn

from treefold._ir.reason import Cause, Reason
from treefold._state.code import is_framework, is_installed
from treefold._state.effects import Refused
from treefold._torch.frames import users_line
from treefold._trace.transcript import tests_identity, tests_type

_NAME = "Sealed"
_OF_CLASS = "__class__", "__new__", "__del__", "__init_subclass__", "__subclasshook__"


class Unopened(Refused):
    """Traced code needs the strings that have these names in its arguments."""

    def __init__(self, reason: Reason, names: Sequence[Hashable]) -> None:
        super().__init__(reason)
        self.names = names


class Seals:
    """The seals for one run. `sealed` has the class of each object, and for a string its name."""

    def __init__(self, sealed: Sequence[tuple[type, Hashable]]) -> None:
        self._strings = [name for cls, name in sealed if cls is str]
        self._class_names = {cls.__name__ for cls, _ in sealed}
        self._refusals: list[Refused] = []
        self.all = [_seal_class(cls)(name, self._refusals) for cls, name in sealed]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run a block that ends with `Refused` if its result may depend on what is sealed."""
        before = sys.gettrace()
        try:
            sys.settrace(self._on_event if self.all else before)
            yield
        finally:
            sys.settrace(before)
            if self._refusals:  # which C code may have swallowed
                raise self._refusals[0] from None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        home, code = str(frame.f_globals.get("__name__")), frame.f_code
        # Libraries test many things that are none of the example's, so the test must name it.
        is_own = not is_installed(home)
        if event == "exception" and issubclass(argument[0], TypeError):
            is_doubtful = is_own or _NAME in str(argument[1])
        elif event == "call" and not is_framework(home):
            frame.f_trace_lines = False
            is_named = is_own or not self._class_names.isdisjoint(code.co_names)
            is_doubtful = is_named and tests_type(code)
            is_doubtful |= is_own and bool(self._strings) and tests_identity(code)
        else:
            return None
        if is_doubtful:
            reason = Reason(Cause.ARGUMENT, "may test an object that it is given", users_line())
            strings = self._strings
            self._refusals.append(Unopened(reason, strings) if strings else Refused(reason))
        return self._on_event


@lru_cache(maxsize=256)
def _seal_class(cls: type) -> Callable[[Hashable, list[Refused]], object]:
    """Return a class whose objects pass for this one's, and stop the trace at any other use."""

    def start(seal: object, name: Hashable, refusals: list[Refused]) -> None:
        object.__setattr__(seal, "own", (name, refusals.append))

    def get(seal: object, name: str) -> object:
        if name == "__class__":
            return cls
        if name.startswith("__"):
            with suppress(Refused):  # C code that asks for a protocol would only print the signal
                refuse(seal)
            raise AttributeError(name)
        return refuse(seal)

    def refuse(seal: object, *_: object, **__: object) -> NoReturn:
        reason = Reason(Cause.ARGUMENT, f"uses a {cls.__name__} that it is given", users_line())
        name, note = object.__getattribute__(seal, "own")
        note(refusal := Unopened(reason, [name]) if cls is str else Refused(reason))
        raise refusal

    special = [x for x in dir(cls) if x.startswith("__") and callable(getattr(cls, x, None))]
    members: dict[str, object] = {x: refuse for x in (*special, "__radd__") if x not in _OF_CLASS}
    return type(_NAME, (), members | {"__init__": start, "__getattribute__": get})
