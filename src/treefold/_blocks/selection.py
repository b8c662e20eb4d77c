"""Blocks that pick from, or regroup, what they are given. They compute nothing."""

import operator
from typing import Any

from treefold._blocks.block import Block
from treefold._blocks.compilable import Builder, Closure
from treefold._blocks.run import row_type
from treefold._blocks.types import (
    PY,
    BroadcastSequenceType,
    Endless,
    SequenceType,
    TensorType,
    TupleType,
    is_finite,
)


class GetItem(Block):
    """Gives `x[key]` of a Python object, tuple or sequence.

    Args:
        key: An integer or slice, or for a Python object any key.

    Examples:
        >>> td.GetItem("word").eval({"word": "tree"})
        'tree'
    """

    def __init__(self, key: Any, name: str | None = None) -> None:
        self.key = key
        super().__init__(name=name)

    def _infer(self) -> None:
        found, is_slice = self.input_type, isinstance(self.key, slice)
        if found is None or found == PY:
            self._out.set(found)
        elif not (is_slice or hasattr(self.key, "__index__")):
            self._in.refuse(f"a Python object, to look up {self.key!r}")
        elif isinstance(found, TupleType):
            self._out.set(found[self.key])
        elif is_finite(found):
            self._out.set(found if is_slice else found.element_type)
        else:
            self._in.refuse("a Python object, a tuple or a sequence with an end")

    def _compile(self, program: Builder) -> Closure:
        key = self.key
        return lambda _, x: x[key]

    def _title(self) -> str:
        return self.name or f"GetItem({self.key!r})"


def Slice(
    *,
    start: int | None = None,
    stop: int | None = None,
    step: int | None = None,
    name: str | None = None,
) -> Block:
    """Take a slice of a Python object, tuple or sequence.

    Args:
        start: The first position.
        stop: The position to stop before.
        step: The distance between positions.

    Returns:
        A block that gives `x[start:stop:step]`.

    Examples:
        >>> (td.Map(td.Scalar()) >> td.Slice(step=-1)).eval([1, 2, 3], tolist=True)
        [3.0, 2.0, 1.0]
    """
    return GetItem(slice(start, stop, step), name)


class Nth(Block):
    """Takes a sequence and a Python integer, and gives the element at that position.

    Examples:
        >>> block = (td.Map(td.Scalar()), td.Identity()) >> td.Nth()
        >>> block.eval(([5, 6, 7], 1), tolist=True)
        6.0
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name)

    def _infer(self) -> None:
        if self.input_type:
            sequence, index = self._in.items(2)
            if not isinstance(sequence, SequenceType) or not is_finite(sequence) or index != PY:
                self._in.refuse("a sequence with an end, and a Python integer")
            self._out.set(sequence.element_type)

    def _compile(self, program: Builder) -> Closure:
        return lambda _, pair: operator.getitem(*pair)


class Length(Block):
    """Gives the length of a Python object, tuple or sequence, as a scalar.

    Args:
        dtype: The scalar's dtype.

    Examples:
        >>> td.Length("int32").eval("tree", tolist=True)
        4
    """

    def __init__(self, dtype: Any = "float32", name: str | None = None) -> None:
        super().__init__((), None, TensorType((), dtype), name)

    def _infer(self) -> None:
        found = self.input_type
        if found and not (found == PY or isinstance(found, TupleType) or is_finite(found)):
            self._in.refuse("a Python object, a tuple or a sequence with an end")

    def _compile(self, program: Builder) -> Closure:
        type = row_type(self.output_type)
        return lambda run, x: run.constant(type, len(x))


class Broadcast(Block):
    """Gives its input repeated without end, to be zipped with a sequence.

    Examples:
        >>> block = (td.Scalar() >> td.Broadcast(), td.Map(td.Scalar())) >> td.Zip()
        >>> block.eval((9, [1, 2]), tolist=True)
        [(9.0, 1.0), (9.0, 2.0)]
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name)

    def _infer(self) -> None:
        if self.input_type:
            self._out.set(BroadcastSequenceType(self.input_type))
        elif self._out.type:
            self._in.set(self._out.element(endless=True))

    def _compile(self, program: Builder) -> Closure:
        return lambda _, x: Endless(x)


class Zip(Block):
    """Takes a tuple of sequences, and gives a sequence of tuples, as long as the shortest.

    Examples:
        >>> block = (td.Map(td.Scalar()), td.Map(td.Scalar())) >> td.Zip()
        >>> block.eval(([1, 2, 3], [4, 5]), tolist=True)
        [(1.0, 4.0), (2.0, 5.0)]
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name)

    def _infer(self) -> None:
        if not (found := self.input_type):
            return
        items = list(found) if isinstance(found, TupleType) else []
        if not items or not all(isinstance(x, SequenceType) or x == PY for x in items):
            self._in.refuse("a tuple of sequences, which are not all Python objects")
        endless = all(isinstance(x, BroadcastSequenceType) for x in items)
        element = TupleType([getattr(x, "element_type", PY) for x in items])
        self._out.set((BroadcastSequenceType if endless else SequenceType)(element))

    def _compile(self, program: Builder) -> Closure:
        def zipped(_: Any, sequences: tuple[Any, ...]) -> Any:
            if all(type(x) is Endless for x in sequences):
                return Endless(tuple(map(next, sequences)))
            return list(zip(*sequences, strict=False))

        return zipped


class NGrams(Block):
    """Takes a sequence, and gives a sequence of every window of `n` neighbours, as tuples.

    Args:
        n: The size of a window.

    Raises:
        ValueError: `n` is not positive.

    Examples:
        >>> (td.Map(td.Scalar()) >> td.NGrams(2)).eval([1, 2, 3], tolist=True)
        [(1.0, 2.0), (2.0, 3.0)]
    """

    def __init__(self, n: int, name: str | None = None) -> None:
        if n <= 0:
            raise ValueError(f"NGrams needs a positive n, not {n}")
        self.n = operator.index(n)
        super().__init__(name=name)

    def _infer(self) -> None:
        if found := self.input_type:
            if not isinstance(found, SequenceType):
                self._in.refuse("a sequence")
            self._out.set(type(found)(TupleType([found.element_type] * self.n)))

    def _compile(self, program: Builder) -> Closure:
        n = self.n
        if not is_finite(self.input_type):
            return lambda _, x: Endless((next(x),) * n)
        return lambda _, x: list(zip(*[x[start:] for start in range(n)], strict=False))
