"""Infer types forwards and backwards, as soon as they follow from others.

A type is set once. Setting one wakes everything that listens to it, and if that ends in a conflict,
all of it is undone, so blocks that failed to fit together can still be used.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, Self

from treefold._blocks.types import (
    PY,
    ResultType,
    SequenceType,
    TupleType,
    canonicalize_type,
    is_finite,
)
from treefold.graph._core.tensor import users_line


class _Journal(threading.local):
    undo: list[Callable[[], Any]] | None = None
    awake: deque["IOBase"] | None = None


_journal = _Journal()


@contextmanager
def transaction(keep: bool = True) -> Iterator[None]:
    """Undo the types that are set inside if it fails, or in any case without `keep`."""
    mine: list[Callable[[], Any]] = []
    outer, _journal.undo = _journal.undo, mine
    try:
        yield
    except BaseException:
        keep = False
        raise
    finally:
        _journal.undo = outer
        if not keep:
            for undo in reversed(mine):
                undo()
        elif outer is not None:
            outer += mine


def on_failure(undo: Callable[[], Any]) -> None:
    if _journal.undo is not None:
        _journal.undo.append(undo)


def _wake(owners: Iterable["IOBase"]) -> None:
    """A queue, so that a long pipe does not recurse."""
    if _journal.awake is not None:
        _journal.awake += owners
        return
    awake = _journal.awake = deque(owners)
    try:
        while awake:
            awake.popleft()._infer()
    finally:
        _journal.awake = None


class Port:
    """The input or output of a block, layer or declaration."""

    def __init__(self, owner: "IOBase", verb: str) -> None:
        self.owner, self.verb = owner, verb
        self.type: ResultType | None = None
        self.origin = self
        """The port that had the type first, which is the one to name in an error."""

    def set(self, type_like: Any, origin: "Port | None" = None) -> None:
        if type_like is None or self.type == (new := canonicalize_type(type_like)):
            return
        if self.type is not None:
            other = origin.claim(new) if origin else f"the type {new} is wanted there"
            raise TypeError(f"types do not match:\n  {other}\n  {self.origin.claim(self.type)}")
        with transaction():
            on_failure(lambda: vars(self).update(type=None, origin=self))
            self.type, self.origin = new, origin or self
            _wake([self.owner, *self.owner._listeners])

    def claim(self, found: ResultType) -> str:
        whole = self.type or found
        return f"{self.owner._title()}, made at {self.owner._made_at}, {self.verb} {whole}"

    def refuse(self, wanted: str, error: type[Exception] = TypeError) -> NoReturn:
        owner = self.owner
        source = f"\n  {self.origin.claim(self.type or PY)}" if self.origin is not self else ""
        raise error(
            f"{owner._title()}, made at {owner._made_at}, {self.verb} {wanted}, "
            f"not {self.type}{source}"
        )

    def items(self, count: int) -> list[ResultType]:
        """Its type as a tuple of this length. One of only Python objects has become one object."""
        if self.type == PY:
            return [PY] * count
        if not isinstance(self.type, TupleType) or len(self.type) != count:
            self.refuse(f"a tuple of {count}")
        return list(self.type)

    def element(self, python: bool = True, endless: bool = False) -> ResultType:
        """Its type as a sequence, which a tuple of one type counts as."""
        found = self.type
        if isinstance(found, SequenceType) and (endless or is_finite(found)):
            return found.element_type
        if isinstance(found, TupleType) and len(set(found)) == 1:
            return found[0]
        if found != PY or not python:
            self.refuse("a sequence" + ("" if endless else " with an end") + ", or a uniform tuple")
        return PY


def tie(*ports: Port) -> None:
    """Give all ports the type that one has."""
    if known := next((port for port in ports if port.type), None):
        for port in ports:
            port.set(known.type, known.origin)


def split(whole: Port, parts: list[Port]) -> None:
    """Keep a tuple's type and those of its items in step."""
    if whole.type:
        for part, item in zip(parts, whole.items(len(parts)), strict=True):
            part.set(item, whole.origin)
    elif all(part.type for part in parts):
        whole.set(tuple(part.type for part in parts))


class IOBase:
    """The base of what has an input and an output type: blocks, layers and forward declarations.

    A type is set once, and is inferred as soon as it follows from others. So a block may be used in
    several places, but only with the same types.

    Args:
        input_type: A type or a shorthand for one, or None to infer it.
        output_type: The same for the output.

    Examples:
        >>> td.Identity().set_input_type(3).output_type
        TensorType((3,), 'float32')
    """

    def __init__(self, input_type: Any = None, output_type: Any = None, name: Any = None) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"a name must be a string, not {name!r:.60}")
        self.name, self._made_at = name, users_line()
        self._listeners: list[IOBase] = []
        self._in, self._out = Port(self, "takes"), Port(self, "gives")
        self._in.type, self._out.type = (
            None if x is None else canonicalize_type(x) for x in (input_type, output_type)
        )

    @property
    def input_type(self) -> Any:
        """The type that it takes, or None while that is unknown."""
        return self._in.type or self._assumed(self._in)

    @property
    def output_type(self) -> Any:
        """The type that it gives, or None while that is unknown."""
        return self._out.type or self._assumed(self._out)

    def set_input_type(self, input_type: Any) -> Self:
        """Declare the type that it takes.

        Args:
            input_type: A type or a shorthand for one. None changes nothing.

        Returns:
            This object.

        Raises:
            TypeError: The type conflicts with one that is known.
        """
        self._in.set(input_type)
        return self

    def set_output_type(self, output_type: Any) -> Self:
        """Declare the type that it gives.

        Args:
            output_type: A type or a shorthand for one. None changes nothing.

        Returns:
            This object.

        Raises:
            TypeError: The type conflicts with one that is known.
        """
        self._out.set(output_type)
        return self

    def set_io_types(self, other: "IOBase | None") -> Self:
        """Let this and `other` take each other's known types, and return this."""
        if other is not None:
            with transaction():
                tie(self._in, other._in)
                tie(self._out, other._out)
        return self

    def _listen(self, *others: "IOBase") -> None:
        """Infer now, and whenever one of these learns a type."""
        with transaction():
            for other in others:
                other._listeners.append(self)
                on_failure(other._listeners.pop)
            _wake([self])

    def _infer(self) -> None:
        """Set the types that follow from those that are known, and refuse the unfit."""

    def _assume(self) -> None:
        """Set the output type that it has unless its input turns out to be unusual."""

    def _assumed(self, port: Port) -> ResultType | None:
        """What users see of a type that follows from assumptions. Inference itself waits."""
        if _journal.undo is not None:
            return None
        connected, seen = [self], {self}
        for part in connected:
            connected += [x for x in part._neighbours() if x not in seen]
            seen.update(part._neighbours())
        with suppress(TypeError), transaction(keep=False):
            for part in connected[::-1] + connected:
                part._assume()
            return port.type
        return None

    def _neighbours(self) -> list["IOBase"]:
        return self._listeners

    def _title(self) -> str:
        return self.name or type(self).__name__.lstrip("_")
